"""The tensors that a trainer sends to an engine, and the buckets in which they travel."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor, nn

from deepseek_det.weights.names import SCALES

from .adapters import AdaptedTensors, without_peft
from .quantized.quantizer import Allocate
from .sharding import gatherer

BUCKET_BYTES = 2**29

Pairs = list[tuple[str, Tensor]]


def merged_weights(
    model: nn.Module, allocate: Allocate | None = None
) -> Iterator[tuple[str, Tensor]]:
    """The (name, tensor) pairs that a server needs to compute what the patched model does.

    They are those of `state_dict()`, one at a time: gathered if FSDP2 has sharded them, with active
    LoRA adapters merged in, and quantized if the patch quantizes them. `allocate` gives the memory
    for the quantized ones, which saves a sender a copy.
    """
    whole = gatherer(model)
    model = without_peft(model)
    patch = vars(model).get("_deepseek_det_patch")
    tensors = AdaptedTensors(model)
    for name, tensor in (tensors.parameters | tensors.buffers).items():
        with torch.no_grad():
            merged = tensors.merged(name, tensor, whole)
        served = patch._forwards.as_served(name, merged, allocate) if patch else {name: merged}
        yield from served.items()


def join_gathering(weights: Iterable[tuple[str, Tensor]]) -> None:
    """Do the part of a rank that sends nothing: all ranks must gather each sharded tensor."""
    for _ in weights:
        pass


def starts_bucket(name: str, added: int, size: int, most_bytes: int) -> bool:
    """Tell whether a bucket of `size` bytes ends before `added` more. Scales never begin one."""
    return size > 0 and size + added > most_bytes and not name.endswith(SCALES)


def buckets(tensors: Iterable[tuple[str, Tensor]], most_bytes: int) -> Iterator[Pairs]:
    bucket: Pairs = []
    size = 0
    for name, tensor in tensors:
        if starts_bucket(name, tensor.nbytes, size, most_bytes):
            yield bucket
            bucket = []
            size = 0
        bucket.append((name, tensor.detach()))
        size += tensor.nbytes
    yield bucket


def load_overlapped(load: Callable[[Pairs], None], all_buckets: Iterable[Pairs]) -> None:
    """Make each bucket, and queue it, while an engine in this process loads the one before."""
    loads: list[Future[None]] = []
    with ThreadPoolExecutor(2) as pool:
        for bucket in all_buckets:
            loads.append(pool.submit(load, bucket))
            if len(loads) == 2:
                loads.pop(0).result()
    for last in loads:
        last.result()
