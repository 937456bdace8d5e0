"""The tensors that a trainer sends to an engine, and the buckets in which they travel."""

from collections.abc import Iterable, Iterator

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


def starts_bucket(name: str, tensor: Tensor, size: int, most_bytes: int) -> bool:
    """Tell whether a bucket of `size` bytes ends here. Scales stay with their weight."""
    return size > 0 and size + tensor.nbytes > most_bytes and not name.endswith(SCALES)


def buckets(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[Pairs]:
    bucket: Pairs = []
    size = 0
    for name, tensor in tensors:
        if starts_bucket(name, tensor, size, most_bytes):
            yield bucket
            bucket = []
            size = 0
        bucket.append((name, tensor.detach()))
        size += tensor.nbytes
    yield bucket
