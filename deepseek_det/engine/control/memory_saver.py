"""Frees the KV pool and the weights for a trainer, and takes them back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...config.server_args import ResolvedArgs
from ...errors import RequestError
from ...runner.lockstep import make_runner
from ...runner.memory import return_memory
from ...runner.model_runner import ModelRunner
from ...runner.warmup import capture_graphs
from ...weights.offload import HostCopy
from ..pipeline import Pipeline
from .weight_updates import WeightUpdater

POOL = "kv_cache"
WEIGHTS = "weights"
# The graphs point into the pool, so the two come and go together.
PART_OF_TAG = {"kv_cache": POOL, "cuda_graph": POOL, "weights": WEIGHTS}


def is_out_of_memory(error: Exception) -> bool:
    """Recognize a failed allocation. On a CPU, torch raises a plain RuntimeError for one."""
    is_plain = "DefaultCPUAllocator" in str(error)
    return is_plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def _refusing_without_memory(refusal: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise RequestError(refusal) from None


def _too_little_for(what: str) -> str:
    return f"too little memory is free for {what}; free some and resume again"


class MemorySaver:
    """A runner exists only while nothing is released, as its graphs hold the weights' addresses."""

    def __init__(self, args: ResolvedArgs, pipeline: Pipeline, weights: WeightUpdater) -> None:
        self._args = args
        self._pipeline = pipeline
        self._weights = weights
        self._model = weights.model
        self._parallel = weights.parallel
        self._host_copy: HostCopy | None = None
        self.released: set[str] = set()

    def release(self, tags: list[str], discard_weights: bool) -> None:
        parts = {PART_OF_TAG[tag] for tag in tags}
        if not parts:
            parts = {POOL, WEIGHTS} if self._args.enable_memory_saver else {POOL}
        if self._model.weights.is_streamed:
            parts.discard(WEIGHTS)  # they are not held
        if WEIGHTS in parts - self.released:
            refusal = "the host has too little memory to keep the weights"
            with self._parallel.unanimous(), _refusing_without_memory(refusal):
                host_copy = HostCopy(
                    self._model.weights, self._parallel.note_progress, discard_weights
                )
            self._host_copy = host_copy
            if discard_weights:
                self._weights.discard()
        self.released |= parts
        self._pipeline.scheduler.cache.flush()
        self._pipeline.runner = None
        self._free()
        self._parallel.barrier()  # reply only when every rank's memory is free

    def _free(self) -> None:
        if self._host_copy:
            self._host_copy.free()
        return_memory()

    def resume(self, tags: list[str]) -> None:
        parts = self.released & {PART_OF_TAG[tag] for tag in tags or PART_OF_TAG}
        if not parts:
            return
        return_memory()
        try:
            self._take_back(parts)
        except RequestError as error:
            refusal = str(error)
        else:
            return
        self._free()  # only now has the traceback let go of what was allocated
        raise RequestError(refusal)

    def _take_back(self, parts: set[str]) -> None:
        if self._host_copy and WEIGHTS in parts:
            refusal = _too_little_for("the weights")
            with self._parallel.unanimous(), _refusing_without_memory(refusal):
                self._host_copy.restore()
        if parts == self.released:
            self._pipeline.runner = self._new_runner()
        if WEIGHTS in parts:
            self._host_copy = None
        self.released -= parts

    def _new_runner(self) -> ModelRunner:
        with self._parallel.unanimous(), _refusing_without_memory(_too_little_for("the KV pool")):
            capacity = self._pipeline.scheduler.cache.capacity
            runner = make_runner(self._model, self._args, capacity)
            if self._parallel.world.size == 1:
                capture_graphs(runner)
        if self._parallel.world.size > 1:  # a failure here is fatal: the others wait in a gather
            capture_graphs(runner)
        return runner
