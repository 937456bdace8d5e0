"""The calls that change what the core serves with: pausing, new weights, and lending the KV pool's memory.

They take effect in the order of arrival, among requests too. Each is a generator that yields while it waits for the
requests before it; those after it are held meanwhile.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..errors import RequestError
from .memory import new_runner, return_memory
from .runner import Runner
from .updates import Weights, listed
from .warmup import capture_graphs

if TYPE_CHECKING:
    from .core import Core

Waiting = Iterator[None]


class Controls:
    def __init__(self, core: "Core", weights: Weights) -> None:
        self.core, self.weights = core, weights
        self.paused = False

    @property
    def admitting(self) -> bool:
        return not (self.paused or self.core.runner is None or self.weights.missing)

    @property
    def fault(self) -> str | None:
        """Why requests must fail instead of waiting: nobody has promised to resume."""
        if self.weights.missing and not self.paused:
            return "a weight update failed while copying, and nothing is served until one succeeds"
        return None

    def _drain(self, abort: bool = False) -> Waiting:
        if abort:
            self.core.finish_all("abort")
        while self.core.working:
            yield

    def _check_options(self, version: Any, **switches: Any) -> None:
        with self.core.ranks.unanimous():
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
            raise RequestError(f"generation cannot continue: the weight update lacks {listed(self.weights.missing)}")
        self.paused = False
        yield from ()

    def update_weights_from_disk(
        self, model_path: str, load_format: str | None = None, weight_version: str | None = None,
        abort_all_requests: bool = False,
    ) -> Waiting:  # fmt: skip
        self._check_options(weight_version, abort_all_requests=abort_all_requests)
        checked = self.weights.from_disk(model_path, load_format)
        must_wait = self.core.working
        yield from self._drain(abort_all_requests)
        if must_wait:  # the files may have changed meanwhile
            checked = self.weights.from_disk(model_path, load_format)
        self.core.scheduler.cache.flush()
        self.weights.copy(checked, weight_version)
        self.weights.path = model_path

    def update_weights_from_tensor(
        self, named_tensors: Any, weight_version: str | None = None, abort_all_requests: bool = False,
        partial: bool = False,
    ) -> Waiting:  # fmt: skip
        self._check_options(weight_version, abort_all_requests=abort_all_requests, partial=partial)
        checked = self.weights.from_tensors(named_tensors)
        if not (self.paused or partial) and (absent := self.weights.model.weights.placements.keys() - checked.names):
            raise RequestError(
                f"the update lacks {listed(absent)}; send buckets between pause_generation and continue_generation, "
                "or pass partial=True to keep the other tensors as they are"
            )
        yield from self._drain(abort_all_requests)
        self.core.scheduler.cache.flush()
        self.weights.copy(checked, weight_version, keep_others=partial)

    def release_memory_occupation(self) -> Waiting:
        yield from self._drain()
        self.core.scheduler.cache.flush()
        self.core.runner = None
        return_memory()
        self.core.ranks.exchange(None)  # reply only when every rank's memory is free

    def resume_memory_occupation(self) -> Waiting:
        if self.core.runner is None:
            return_memory()
            try:
                self.core.runner = self._new_runner()
            except RequestError as error:
                refusal = str(error)
            else:
                return
            return_memory()  # only now has the traceback let go of what was allocated
            raise RequestError(refusal)
        yield from ()

    def _new_runner(self) -> Runner:
        core, ranks = self.core, self.core.ranks
        too_little = "too little memory is free for the KV pool; free some and resume again"
        with ranks.unanimous():
            try:
                runner = new_runner(self.weights.model, core.args, core.scheduler.cache.capacity)
            except torch.OutOfMemoryError:
                raise RequestError(too_little) from None
        try:
            capture_graphs(runner)
        except torch.OutOfMemoryError:
            if ranks.shard.size > 1:  # the others may be waiting in a gather
                raise
            raise RequestError(too_little) from None
        return runner
