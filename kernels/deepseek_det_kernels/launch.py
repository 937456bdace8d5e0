"""The one place where Triton kernels are launched,
so that all share the options that protect the bits.
"""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import triton

from .chips import ABILITIES, Chip

GLUON_RELEASE = "3.6."  # of Triton: the one that `hopper/` is written for


@dataclass(frozen=True)
class Launch:
    kernel: Any
    args: tuple[Any, ...]
    options: dict[str, Any]


@dataclass(frozen=True)
class Recording:
    chip: Chip
    take: Callable[[Launch], object]


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


@functools.cache
def _read_chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter
        return Chip(80, 2, ABILITIES[90].shared_memory)
    card = torch.cuda.get_device_properties(device)
    room = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Chip(card.major * 10 + card.minor, card.multi_processor_count, room)


def chip_of(device: torch.device) -> Chip:
    recording = _recording.get()
    return recording.chip if recording else _read_chip(device)


def has_hopper_kernels(device: torch.device) -> bool:
    return chip_of(device).is_hopper and triton.__version__.startswith(GLUON_RELEASE)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Launch `kernel`, whose first argument is or describes a tensor,
    and which calls `await_inputs(PDL)`, `await_briefly(PDL)` or `await_alone(PDL)`.
    """
    if 0 in grid:
        return
    early_start = chip_of(getattr(args[0], "base", args[0]).device).abilities.starts_early
    # Left to itself, the compiler may fuse a product and a sum for one tile shape and not for
    # another.
    options.update(enable_fp_fusion=False, PDL=early_start, launch_pdl=early_start)
    if recording := _recording.get():
        recording.take(Launch(kernel, args, options))
    else:
        kernel[grid](*args, **options)


@contextmanager
def _diverted(recording: Recording) -> Iterator[None]:
    token = _recording.set(recording)
    try:
        yield
    finally:
        _recording.reset(token)


@contextmanager
def recorded(chip: Chip) -> Iterator[list[Launch]]:
    """Collect the launches that `chip` would get, without running them.

    Their outputs stay unwritten.
    """
    launches: list[Launch] = []
    with _diverted(Recording(chip, launches.append)):
        yield launches


@contextmanager
def compiled_ahead(device: torch.device) -> Iterator[set[object]]:
    """Compile, on all cores, every kernel that the block would launch, and collect them.

    None of them runs.
    """
    kernels: set[object] = set()
    start = Recording(
        _read_chip(device),
        lambda item: kernels.add(item.kernel.warmup(*item.args, grid=(1,), **item.options)),
    )
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool,
        triton.AsyncCompileMode(pool),
        _diverted(start),
    ):
        yield kernels


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


def power_of_two(size: int, at_least: int = 1) -> int:
    return max(at_least, 1 << (size - 1).bit_length())
