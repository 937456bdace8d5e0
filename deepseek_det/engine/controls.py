"""The calls that change what the core serves with: pausing, new weights, and lending memory.

They take effect in the order of arrival, among requests too. A call is checked when it arrives, and
gives a `Control`. Its work is done when the requests before it have finished, and those after it
are held meanwhile. A refusal, at either time, is a RequestError.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..config.server_args import ResolvedArgs
from ..errors import RequestError
from ..runner.memory import return_memory
from ..runner.model_runner import ModelRunner
from ..runner.warmup import capture_graphs
from .pipeline import Pipeline
from .weight_updates import WeightUpdater, listed


class Control(NamedTuple):
    work: Callable[[], None]
    drains: bool = True  # whether the earlier requests must finish first
    aborts: bool = False  # whether they are to end at once


class Controls:
    def __init__(
        self,
        args: ResolvedArgs,
        pipeline: Pipeline,
        weights: WeightUpdater,
        pending: Callable[[], list[str]],
    ) -> None:
        """`pending` names the controls that wait."""
        self._pending = pending
        self.args = args
        self.pipeline = pipeline
        self.weights = weights
        self.parallel = weights.model.parallel
        self.paused = False

    @property
    def admitting(self) -> bool:
        return not (self.paused or self.pipeline.runner is None or self.weights.missing)

    @property
    def fault(self) -> str | None:
        """Why requests must fail instead of waiting: nobody has promised to resume."""
        if self.weights.missing and not self.paused:
            return "a weight update failed while copying, and nothing is served until one succeeds"
        return None

    def _check_options(self, version: Any, **switches: Any) -> None:
        with self.parallel.unanimous():
            if not isinstance(version, str | None):
                raise RequestError(f"weight_version must be a string, not {type(version).__name__}")
            for name, value in switches.items():
                if not isinstance(value, bool):
                    raise RequestError(f"{name} must be true or false")

    def pause_generation(self) -> Control:
        def pause() -> None:
            self.paused = True

        return Control(pause)

    def continue_generation(self) -> Control:
        def go_on() -> None:
            if self.weights.missing:
                raise RequestError(
                    "generation cannot continue: the weight update lacks "
                    f"{listed(self.weights.missing)}"
                )
            self.paused = False

        return Control(go_on, drains=False)

    def update_weights_from_disk(
        self,
        model_path: str,
        load_format: str | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> Control:
        self._check_options(weight_version, abort_all_requests=abort_all_requests)
        self.weights.from_disk(model_path, load_format)

        def update() -> None:
            # The files may have changed while it waited.
            checked = self.weights.from_disk(model_path, load_format)
            self.pipeline.scheduler.cache.flush()
            self.weights.copy(checked, weight_version)

        return Control(update, aborts=abort_all_requests)

    def update_weights_from_tensor(
        self,
        named_tensors: Any,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        partial: bool = False,
    ) -> Control:
        self._check_options(weight_version, abort_all_requests=abort_all_requests, partial=partial)
        checked = self.weights.from_tensors(named_tensors)
        absent = self.weights.model.weights.placements.keys() - checked.names

        def check_whole(paused: bool) -> None:
            if absent and not (paused or partial):
                raise RequestError(
                    f"the update lacks {listed(absent)}; "
                    "send buckets between pause_generation and continue_generation, "
                    "or pass partial=True to keep the other tensors as they are"
                )

        def update() -> None:
            check_whole(self.paused)
            self.pipeline.scheduler.cache.flush()
            self.weights.copy(checked, weight_version, keep_others=partial)

        check_whole(self.paused or "pause_generation" in self._pending())
        return Control(update, aborts=abort_all_requests)

    def release_memory_occupation(self) -> Control:
        def release() -> None:
            self.pipeline.scheduler.cache.flush()
            self.pipeline.runner = None
            return_memory()
            self.parallel.barrier()  # reply only when every rank's memory is free

        return Control(release)

    def resume_memory_occupation(self) -> Control:
        return Control(self._resume, drains=False)

    def _resume(self) -> None:
        if self.pipeline.runner is not None:
            return
        return_memory()
        try:
            self.pipeline.runner = self._new_runner()
        except RequestError as error:
            refusal = str(error)
        else:
            return
        return_memory()  # only now has the traceback let go of what was allocated
        raise RequestError(refusal)

    def _new_runner(self) -> ModelRunner:
        with self.parallel.unanimous(), _refusing_without_memory():
            capacity = self.pipeline.scheduler.cache.capacity
            runner = ModelRunner(self.weights.model, self.args, capacity)
            if self.parallel.shard.size == 1:
                capture_graphs(runner)
        if self.parallel.shard.size > 1:  # a failure here is fatal: the others wait in a gather
            capture_graphs(runner)
        return runner


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    is_plain = "DefaultCPUAllocator" in str(error)
    return is_plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def _refusing_without_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RequestError(
            "too little memory is free for the KV pool; free some and resume again"
        ) from None
