"""The tensors that a trainer sends to an engine, and the buckets in which they travel."""

from collections.abc import Iterable, Iterator
from itertools import starmap

import torch
from torch import Tensor, nn

from deepseek_det.weights.names import SCALES

from .adapters import AdaptedTensors, without_peft
from .sharding import gatherer

BUCKET_BYTES = 2**29

Pairs = list[tuple[str, Tensor]]


def merged_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The (name, tensor) pairs that a server needs to compute what the patched model does.

    They are those of `state_dict()`, one at a time: gathered if FSDP2 has sharded them, with active
    LoRA adapters merged in, and quantized if the patch quantizes them.
    """
    whole = gatherer(model)
    model = without_peft(model)
    patch = vars(model).get("_deepseek_det_patch")
    tensors = AdaptedTensors(model)
    for name, tensor in (tensors.parameters | tensors.buffers).items():
        with torch.no_grad():
            merged = tensors.merged(name, tensor, whole)
        yield from (patch._forwards.as_served(name, merged) if patch else {name: merged}).items()


def join_gathering(weights: Iterable[tuple[str, Tensor]]) -> None:
    """Do the part of a rank that sends nothing: all ranks must gather each sharded tensor."""
    for _ in weights:
        pass


class Bucketing:
    """Groups pairs in their order. An FP8 weight's scales stay in its bucket."""

    def __init__(self, most_bytes: int) -> None:
        self.bucket: Pairs = []
        self._size = 0
        self._most_bytes = most_bytes

    def add(self, name: str, tensor: Tensor) -> Pairs:
        """Return the previous bucket if this pair starts another, and otherwise no pairs."""
        full: Pairs = []
        if self._size + tensor.nbytes > self._most_bytes and not name.endswith(SCALES):
            full = self.bucket
            self.bucket = []
            self._size = 0
        self.bucket.append((name, tensor.detach()))
        self._size += tensor.nbytes
        return full


def buckets(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[Pairs]:
    bucketing = Bucketing(most_bytes)
    yield from filter(None, starmap(bucketing.add, tensors))
    yield bucketing.bucket
