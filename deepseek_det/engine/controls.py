"""The calls that change what the core serves with: pausing, new weights, and lending memory.

They take effect in the order of arrival, among requests too. A call is checked when it arrives, and
gives a `Control`. Its work is done when the requests before it have finished, and those after it
are held meanwhile. A refusal, at either time, is a RequestError.

A trainer's group cannot wait its turn. It is joined, read and left when the call arrives.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..config.server_args import PauseMode, ResolvedArgs
from ..distributed.weight_group import Seat
from ..errors import RequestError
from ..scheduler.request import OutputDelta
from .lending import WEIGHTS, Lender
from .pipeline import Pipeline
from .weight_groups import WeightGroups
from .weight_updates import Checked, WeightUpdater, listed

logger = logging.getLogger(__name__)


class Control(NamedTuple):
    work: Callable[[], object]  # returns the reply's result
    drains: bool = True  # whether the earlier requests must finish first
    aborts: bool = False  # whether they are to end at once


class Controls:
    def __init__(
        self,
        args: ResolvedArgs,
        pipeline: Pipeline,
        weights: WeightUpdater,
        pending: Callable[[], list[str]],
        report: Callable[[Iterable[OutputDelta]], None],
    ) -> None:
        """`pending` names the controls that wait, and `report` sends deltas."""
        self._pending = pending
        self._report = report
        self.args = args
        self.pipeline = pipeline
        self.weights = weights
        self.parallel = weights.model.parallel
        self.lender = Lender(args, pipeline, weights.model)
        self.groups = WeightGroups(self.parallel, weights.model.device)
        self.paused = False
        self._updating_group: str | None = None  # that the latest weights came through

    @property
    def admitting(self) -> bool:
        return not (self.paused or self.pipeline.runner is None or self.weights.missing)

    def fault(self) -> str | None:
        """Why requests must fail instead of waiting: nobody has promised to resume."""
        self._fail_if_group_is_gone()
        if self.weights.failure and not self.paused:
            return f"{self.weights.failure}, and nothing is served until an update succeeds"
        return None

    def _check_options(self, version: Any, **switches: Any) -> None:
        with self.parallel.unanimous():
            if not isinstance(version, str | None):
                raise RequestError(f"weight_version must be a string, not {type(version).__name__}")
            for name, value in switches.items():
                if not isinstance(value, bool):
                    raise RequestError(f"{name} must be true or false")

    def pause_generation(self, mode: PauseMode | None = None) -> Control:
        mode = mode or self.args.default_pause_mode

        def pause() -> None:
            self.paused = True
            # Their keys stay in the radix tree, so a pause in place needs nothing more.
            # Their tokens go out now, under the version that drew them.
            self._report(self.pipeline.scheduler.retract_all())

        return Control(pause, drains=mode in ("drain", "abort"), aborts=mode == "abort")

    def continue_generation(self) -> Control:
        def go_on() -> None:
            self._fail_if_group_is_gone()
            if self.paused:
                self._end_group_update()
            if self.weights.missing:
                raise RequestError(
                    "generation cannot continue: the weight update lacks "
                    f"{listed(self.weights.missing)}"
                )
            self.paused = False

        return Control(go_on, drains=False)

    def _check_resident(self, on_arrival: bool = False) -> None:
        may_return = on_arrival and "resume_memory_occupation" in self._pending()
        if WEIGHTS in self.lender.lent and not may_return:
            raise RequestError(
                "the weights' memory is released; "
                'call resume_memory_occupation with tags ["weights"] first'
            )

    def _end_group_update(self) -> None:
        """SGLang's trainers leave out frozen tensors, and end an update by their next call."""
        if self._updating_group is not None:
            self.weights.end_as_partial()

    def _fail_if_group_is_gone(self) -> None:
        if self._updating_group is not None and self._updating_group not in self.groups:
            self._updating_group = None
            if self.weights.missing:
                self.weights.failure = "the trainer's group ended in the middle of a weight update"

    def _copy(self, checked: Checked, version: str | None, partial: bool = False) -> None:
        self._check_resident()
        self._updating_group = None
        self.pipeline.scheduler.cache.flush()
        self.pipeline.scheduler.restart_prefills()
        self.weights.copy(checked, version, partial)

    def update_weights_from_disk(
        self,
        model_path: str,
        load_format: str | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> Control:
        self._check_options(weight_version, abort_all_requests=abort_all_requests)
        self._check_resident(on_arrival=True)
        self.weights.from_disk(model_path, load_format)

        def update() -> str | None:
            # The files may have changed while it waited.
            self._copy(self.weights.from_disk(model_path, load_format), weight_version)
            return self.weights.origin.revision

        return Control(update, aborts=abort_all_requests)

    def update_weights_from_tensor(
        self,
        named_tensors: Any,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        partial: bool = False,
    ) -> Control:
        self._check_options(weight_version, abort_all_requests=abort_all_requests, partial=partial)
        self._check_resident(on_arrival=True)
        checked = self.weights.from_tensors(named_tensors)
        absent = self.weights.model.weights.required.difference(checked.names)

        def check_whole(paused: bool) -> None:
            if absent and not (paused or partial):
                raise RequestError(
                    f"the update lacks {listed(absent)}; "
                    "send buckets between pause_generation and continue_generation, "
                    "or pass partial=True to keep the other tensors as they are"
                )

        def update() -> None:
            check_whole(self.paused)
            self._copy(checked, weight_version, partial)

        check_whole(self.paused or "pause_generation" in self._pending())
        return Control(update, aborts=abort_all_requests)

    def init_weights_update_group(
        self,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str,
        backend: str,
    ) -> None:
        first = Seat(group_name, backend, rank_offset, world_size)
        self.groups.join(master_address, master_port, first)

    def destroy_weights_update_group(self, group_name: str) -> None:
        self.groups.leave(group_name)
        if self.paused and self._updating_group == group_name:
            self._end_group_update()

    def update_weights_from_distributed(
        self,
        names: list[str],
        dtypes: list[str],
        shapes: list[list[int]],
        group_name: str,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        partial: bool = False,
    ) -> Control:
        # Before any check, so that a refusal leaves the trainer and the group in step.
        tensors = self.groups.receive(group_name, dtypes, shapes)
        self._check_resident(on_arrival=True)
        pairs = list(zip(names, tensors, strict=True))
        checked = self.weights.from_tensors(pairs, on_every_rank=True)

        def update() -> None:
            was_whole = not self.weights.missing
            self._copy(checked, weight_version, partial)
            self._updating_group = group_name
            if partial:
                self._end_group_update()
            if was_whole and self.weights.missing and not self.paused:
                logger.warning(
                    "Requests wait until the update brings %s, or a bucket with partial=true",
                    listed(self.weights.missing),
                )

        return Control(update, aborts=abort_all_requests)

    def update_weight_version(self, new_version: str, abort_all_requests: bool = True) -> Control:
        def relabel() -> None:
            self._end_group_update()
            if self.weights.missing:
                raise RequestError(
                    f"the weights have no version yet: they lack {listed(self.weights.missing)}"
                )
            self.weights.relabel(new_version)

        return Control(relabel, aborts=abort_all_requests)

    def release_memory_occupation(self, tags: list[str] | None = None) -> Control:
        return Control(lambda: self.lender.release(tags))

    def resume_memory_occupation(self, tags: list[str] | None = None) -> Control:
        return Control(lambda: self.lender.resume(tags), drains=False)
