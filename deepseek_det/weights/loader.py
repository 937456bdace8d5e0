"""Check a source against a weight table, then copy it in place, one tensor at a time."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from tqdm import tqdm

from deepseek_det_kernels.formats import FP8_BLOCK, Fp8Weight

from ..errors import StartupError
from .names import SCALES
from .sources import Source
from .table import Piece, Placement, WeightTable


def scales_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // FP8_BLOCK) for size in shape)


def check_weights(table: WeightTable, source: Source, names: Iterable[str] | None = None) -> None:
    """Refuse a source that lacks a tensor or has it in another shape.

    What the model does not use is left alone.
    """
    problems = []
    for name in table.placements if names is None else names:
        piece, target = table.placements[name][0]
        if problem := source.problem(name, piece.shape):
            problems.append(f"{name} {problem}")
        elif source.is_fp8(name):
            if problem := source.problem(name + SCALES, scales_shape(piece.shape)):
                problems.append(f"{name}{SCALES} {problem}")
        elif isinstance(target, Fp8Weight):
            problems.append(f"{name} is not FP8, but the served one is")
    if problems:
        more = f" (and {len(problems) - 1} more tensors have problems)" if len(problems) > 1 else ""
        raise StartupError(f"tensor {problems[0]}{more}")


def is_loaded(table: WeightTable, source: Source, name: str) -> bool:
    """Whether loading this unquantized tensor would change nothing on this rank."""
    return all(
        isinstance(target, torch.Tensor) and torch.equal(target, _read(source, piece).to(target))
        for piece, target in table.placements[name]
    )


def _read(source: Source, piece: Piece) -> torch.Tensor:
    index = tuple(slice(part.start, part.stop) for part in piece.ranges)
    return source.read(piece.name, piece.shape, index)


def _fill(placement: Placement, source: Source) -> None:
    piece, target = placement
    values = _read(source, piece)
    if not source.is_fp8(piece.name):
        if isinstance(target, Fp8Weight):
            raise StartupError(f"tensor {piece.name} is not FP8, but the served one is")
        target.copy_(values)
        return
    scales = source.read(piece.name + SCALES, scales_shape(piece.shape), (slice(None),)).float()
    rows, columns = (torch.arange(part.start, part.stop) // FP8_BLOCK for part in piece.ranges)
    if isinstance(target, Fp8Weight):
        target.values.copy_(values)
        target.scales.copy_(scales[rows[:: target.block_rows]][:, columns[::FP8_BLOCK]])
    else:
        target.copy_(values.to(target.device).float() * scales.to(target.device)[rows][:, columns])


def load_weights(
    table: WeightTable, source: Source, names: Iterable[str] | None = None, progress: bool = True
) -> None:
    """Fill the table's tensors from a source that `check_weights` has passed."""
    placements = [
        item
        for name in (table.placements if names is None else names)
        for item in table.placements[name]
        if not item.is_elsewhere
    ]
    # Reading the files is the slow part of filling a GPU; a CPU's copies already use every core.
    with ThreadPoolExecutor(8 if table.device.type == "cuda" else 1) as pool:
        done = pool.map(torch.no_grad()(lambda placement: _fill(placement, source)), placements)
        for _ in tqdm(
            done,
            "Loading weights",
            len(placements),
            unit="tensor",
            disable=not progress,
            mininterval=1,
        ):
            pass
