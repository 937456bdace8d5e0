"""Check a source against a weight table, then copy it in place, one tensor at a time."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import torch
from tqdm import tqdm

from ..errors import StartupError
from .formats import Placement
from .sources import Source
from .table import WeightTable
from .tensor_source import TensorSource


def check_weights(table: WeightTable, source: Source, names: Iterable[str] | None = None) -> None:
    """Refuse a source that lacks a tensor or has it in another shape. Unused tensors are fine."""
    firsts = (table.placements[name][0] for name in (table.placements if names is None else names))
    problems = list(filter(None, (item.format.problem(source, item.piece) for item in firsts)))
    if problems:
        more = f" (and {len(problems) - 1} more tensors have problems)" if len(problems) > 1 else ""
        raise StartupError(f"tensor {problems[0]}{more}")


def is_loaded(table: WeightTable, source: Source, name: str) -> bool:
    """Whether loading this unquantized tensor would change nothing on this rank."""
    return all(
        torch.equal(target, piece.read(source).to(target))
        for piece, _, target in table.placements[name]
    )


def load_weights(
    table: WeightTable, source: Source, names: Iterable[str] | None = None, progress: bool = True
) -> None:
    """Fill the table's tensors from a source that `check_weights` has passed."""
    named = (table.placements[name] for name in (table.placements if names is None else names))
    # Reading the files is the slow part of filling a GPU. A CPU's copies already use every core.
    reads_files = table.device.type == "cuda" and not isinstance(source, TensorSource)
    fill(chain(*named), source, 8 if reads_files else 1, progress)


def fill(
    placements: Iterable[Placement], source: Source, threads: int = 1, progress: bool = False
) -> None:
    held = [placement for placement in placements if placement.target is not None]

    def fill_one(placement: Placement) -> None:
        placement.format.fill(placement.target, source, placement.piece)

    with torch.no_grad(), ThreadPoolExecutor(threads, "", torch.set_grad_enabled, (False,)) as pool:
        filled: Iterable[None] = pool.map(fill_one, held) if threads > 1 else map(fill_one, held)
        if progress:
            filled = tqdm(filled, "Loading weights", len(held), unit="tensor", mininterval=1)
        for _ in filled:
            pass
