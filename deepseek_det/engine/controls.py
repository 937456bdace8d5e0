"""The calls that change what the core serves with: pausing, new weights, and lending memory.

They take effect in the order of arrival, among requests too. Each is a generator. It yields None
while it waits for the requests before it, and those after it are held meanwhile.
"""

from collections.abc import Iterator
from typing import Any

import torch

from ..config.server_args import ResolvedArgs
from ..errors import RequestError
from ..runner.memory import return_memory
from ..runner.model_runner import ModelRunner
from ..runner.warmup import capture_graphs
from ..scheduler.request import OutputDelta
from .pipeline import Pipeline
from .weight_updates import WeightUpdater, listed

Waiting = Iterator[list[OutputDelta] | None]  # a list holds the requests that the control ended


class Controls:
    def __init__(self, args: ResolvedArgs, pipeline: Pipeline, weights: WeightUpdater) -> None:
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

    def _drain(self, abort: bool = False) -> Waiting:
        if abort:
            yield self.pipeline.finish_all("abort")
        while self.pipeline.working:
            yield None

    def _check_options(self, version: Any, **switches: Any) -> None:
        with self.parallel.unanimous():
            if not isinstance(version, str | None):
                raise RequestError(f"weight_version must be a string, not {type(version).__name__}")
            for name, value in switches.items():
                if not isinstance(value, bool):
                    raise RequestError(f"{name} must be true or false")

    def pause_generation(self) -> Waiting:
        yield from self._drain()
        self.paused = True

    def continue_generation(self) -> Waiting:
        if self.weights.missing:
            raise RequestError(
                "generation cannot continue: the weight update lacks "
                f"{listed(self.weights.missing)}"
            )
        self.paused = False
        yield from ()

    def update_weights_from_disk(
        self,
        model_path: str,
        load_format: str | None = None,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> Waiting:
        self._check_options(weight_version, abort_all_requests=abort_all_requests)
        checked = self.weights.from_disk(model_path, load_format)
        must_wait = self.pipeline.working
        yield from self._drain(abort_all_requests)
        if must_wait:  # the files may have changed meanwhile
            checked = self.weights.from_disk(model_path, load_format)
        self.pipeline.scheduler.cache.flush()
        self.weights.copy(checked, weight_version)
        self.weights.path = model_path

    def update_weights_from_tensor(
        self,
        named_tensors: Any,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        partial: bool = False,
    ) -> Waiting:
        self._check_options(weight_version, abort_all_requests=abort_all_requests, partial=partial)
        checked = self.weights.from_tensors(named_tensors)
        absent = self.weights.model.weights.placements.keys() - checked.names
        if absent and not (self.paused or partial):
            raise RequestError(
                f"the update lacks {listed(absent)}; "
                "send buckets between pause_generation and continue_generation, "
                "or pass partial=True to keep the other tensors as they are"
            )
        yield from self._drain(abort_all_requests)
        self.pipeline.scheduler.cache.flush()
        self.weights.copy(checked, weight_version, keep_others=partial)

    def release_memory_occupation(self) -> Waiting:
        yield from self._drain()
        self.pipeline.scheduler.cache.flush()
        self.pipeline.runner = None
        return_memory()
        self.parallel.barrier()  # reply only when every rank's memory is free

    def resume_memory_occupation(self) -> Waiting:
        if self.pipeline.runner is None:
            return_memory()
            try:
                self.pipeline.runner = self._new_runner()
            except RequestError as error:
                refusal = str(error)
            else:
                return
            return_memory()  # only now has the traceback let go of what was allocated
            raise RequestError(refusal)
        yield from ()

    def _new_runner(self) -> ModelRunner:
        too_little = "too little memory is free for the KV pool; free some and resume again"
        with self.parallel.unanimous():
            try:
                runner = ModelRunner(
                    self.weights.model, self.args, self.pipeline.scheduler.cache.capacity
                )
            except torch.OutOfMemoryError:
                raise RequestError(too_little) from None
        try:
            capture_graphs(runner)
        except torch.OutOfMemoryError:
            if self.parallel.shard.size > 1:  # the others may be waiting in a gather
                raise
            raise RequestError(too_little) from None
        return runner
