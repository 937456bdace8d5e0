"""The controls, which change what the core serves with: pauses, new weights, and released memory.

They take effect in the order of arrival, among requests too. A control is checked when it arrives.
Its `Work` is done when the requests before it have finished, and those after it are held meanwhile.
A refusal, at either time, is a RequestError.

A trainer's group cannot wait its turn, so it is joined, read and left on arrival.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, assert_never

from ...config.server_args import ResolvedArgs
from ...errors import RequestError
from ...scheduler.request import OutputDelta
from ...tracing.records import Trace
from ...tracing.tracer import check_request
from .. import calls
from ..pipeline import Pipeline
from . import inspection
from .memory_saver import WEIGHTS, MemorySaver
from .weight_groups import WeightGroups
from .weight_updates import DISCARDED, Checked, WeightUpdater, listed

logger = logging.getLogger(__name__)


class Work(NamedTuple):
    run: Callable[[], Trace | None]
    drains: bool = True  # whether the earlier requests must finish first


def _has(waiting: Sequence[calls.Control], kind: type[calls.Control]) -> bool:
    return any(isinstance(control, kind) for control in waiting)


class Controls:
    def __init__(
        self,
        args: ResolvedArgs,
        pipeline: Pipeline,
        weights: WeightUpdater,
        report: Callable[[Iterable[OutputDelta]], None],
    ) -> None:
        self._args = args
        self._report = report
        self._pipeline = pipeline
        self._weights = weights
        self._updating_group: str | None = None  # that the latest weights came through
        self.memory = MemorySaver(args, pipeline, weights)
        self.groups = WeightGroups(weights.model.parallel, weights.model.device)
        self.paused = False

    @property
    def admitting(self) -> bool:
        return not (self.paused or self._pipeline.runner is None or self._weights.missing)

    def fault(self) -> str | None:
        """Say why requests must fail instead of waiting, if nobody has promised to resume."""
        self._fail_if_group_is_gone()
        awaits_weights = self._weights.failure == DISCARDED and self.memory.released
        if self._weights.failure and not (self.paused or awaits_weights):
            return f"{self._weights.failure}, and nothing is served until an update succeeds"
        return None

    def accept(self, control: calls.AnyControl, waiting: Sequence[calls.Control]) -> Work | None:
        """Check a control that arrives after those `waiting`. Returns what is left to do."""
        match control:
            case calls.PauseGeneration():
                return Work(self._pause, control.drains)
            case calls.ContinueGeneration():
                return Work(self._continue, drains=False)
            case calls.UpdateFromDisk():
                return self._from_disk(control, waiting)
            case calls.UpdateFromTensors():
                return self._from_tensors(control, waiting)
            case calls.UpdateFromGroup():
                return self._from_group(control, waiting)
            case calls.JoinGroup():
                self.groups.join(control)
            case calls.LeaveGroup():
                self._leave_group(control.group_name)
            case calls.SetWeightVersion():
                return Work(lambda: self._relabel(control.new_version))
            case calls.ReleaseMemory():
                return Work(lambda: self.memory.release(control.tags, control.discard_weights))
            case calls.ResumeMemory():
                return Work(lambda: self.memory.resume(control.tags), drains=False)
            case calls.TracePrompt():
                return self._trace(control)
            case _:
                assert_never(control)
        return None

    def _pause(self) -> None:
        self.paused = True
        # The running requests' keys stay in the radix tree, so a pause in place needs nothing more.
        # Their tokens go out now, under the version that drew them.
        self._report(self._pipeline.scheduler.retract_all())

    def _continue(self) -> None:
        self._fail_if_group_is_gone()
        if self.paused:
            self._end_group_update()
        if missing := self._weights.missing:
            raise RequestError(
                f"generation cannot continue: the weight update lacks {listed(missing)}"
            )
        self.paused = False

    def _relabel(self, version: str) -> None:
        self._end_group_update()
        if missing := self._weights.missing:
            raise RequestError(f"the weights have no version yet: they lack {listed(missing)}")
        self._weights.relabel(version)

    def _check_resident(self, waiting: Sequence[calls.Control] = ()) -> None:
        if self._weights.model.weights.is_streamed:
            raise RequestError(
                "the weights are read from disk at every step, and are not in memory"
            )
        if WEIGHTS in self.memory.released and not _has(waiting, calls.ResumeMemory):
            raise RequestError(
                "the weights' memory is released; "
                'call resume_memory_occupation with tags ["weights"] first'
            )

    def digests(self, names: list[str] | None) -> dict[str, str] | None:
        self._check_resident()
        if names is None:
            return inspection.all_digests(self._weights)
        return inspection.named_digests(self._weights.model, names)

    def _trace(self, asked: calls.TracePrompt) -> Work:
        model = self._weights.model
        longest = self._args.context_length
        check_request(asked.input_ids, asked.positions, model.config.vocab_size, longest)

        def run() -> Trace:
            self._check_resident()
            if missing := self._weights.missing:
                raise RequestError(f"nothing is traced: the weight update lacks {listed(missing)}")
            return inspection.trace(model, self._args, asked)

        return Work(run, drains=False)

    def _copy(self, checked: Checked, version: str | None, partial: bool = False) -> None:
        self._check_resident()
        self._updating_group = None
        self._pipeline.scheduler.cache.flush()
        self._pipeline.scheduler.restart_prefills()
        self._weights.copy(checked, version, partial)

    def _from_disk(self, update: calls.UpdateFromDisk, waiting: Sequence[calls.Control]) -> Work:
        def check() -> Checked:
            return self._weights.from_disk(update.model_path, update.load_format)

        self._check_resident(waiting)
        check()
        # The files are checked again, as they may have changed while the update waited.
        return Work(lambda: self._copy(check(), update.weight_version))

    def _from_tensors(
        self, update: calls.UpdateFromTensors, waiting: Sequence[calls.Control]
    ) -> Work:
        self._check_resident(waiting)
        checked = self._weights.from_tensors(update.named_tensors)

        def check_whole(paused: bool) -> None:
            if paused or update.partial:
                return
            if absent := self._weights.required.difference(checked.names):
                raise RequestError(
                    f"the update lacks {listed(absent)}; "
                    "send buckets between pause_generation and continue_generation, "
                    "or pass partial=True to keep the other tensors as they are"
                )

        def run() -> None:
            check_whole(self.paused)
            self._copy(checked, update.weight_version, update.partial)

        check_whole(self.paused or _has(waiting, calls.PauseGeneration))
        return Work(run)

    def _from_group(self, update: calls.UpdateFromGroup, waiting: Sequence[calls.Control]) -> Work:
        # The tensors are received before any check, so that a refusal leaves the group in step.
        tensors = self.groups.receive(update.group_name, update.dtypes, update.shapes)
        self._check_resident(waiting)
        pairs = list(zip(update.names, tensors, strict=True))
        checked = self._weights.from_tensors(pairs, on_every_rank=True)

        def run() -> None:
            was_whole = not self._weights.missing
            self._copy(checked, update.weight_version, update.partial)
            self._updating_group = update.group_name
            if update.partial:
                self._end_group_update()
            if was_whole and self._weights.missing and not self.paused:
                logger.warning(
                    "Requests wait until the update brings %s, or a bucket with partial=true",
                    listed(self._weights.missing),
                )

        return Work(run)

    def _leave_group(self, name: str) -> None:
        self.groups.leave(name)
        if self.paused and self._updating_group == name:
            self._end_group_update()

    def _end_group_update(self) -> None:
        """End an update that came through a group. SGLang's trainers never send frozen tensors."""
        if self._updating_group is not None:
            self._weights.end_as_partial()

    def _fail_if_group_is_gone(self) -> None:
        if self._updating_group is not None and self._updating_group not in self.groups:
            self._updating_group = None
            if self._weights.missing and self._weights.failure != DISCARDED:
                self._weights.failure = "the trainer's group ended in the middle of a weight update"
