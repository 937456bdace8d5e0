"""Engram, V4.1's memory of n-grams: rows are looked up by hashes, and gated into the residual.

Reduction order: a lookup sums nothing. A gate's three sums over the hidden columns are `tree_sum`s
in float32, by one program for each token and copy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..formats import History, NgramTable, StepTokens
from ..launch import ceil_div, launch, power_of_two
from ..primitives import await_inputs, tree_sum
from ..weight_formats import MX_RUN
from .rows import from_fp8, powers

RUN = tl.constexpr(MX_RUN)
RUNS_PER_PROGRAM = 32
COLUMNS_PER_WARP = 1024


@triton.jit(do_not_specialize=["table_stride", "first_run"])
def _look_up_kernel(
    out_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    table_rows_ptr: tl.tensor,
    table_ptr: tl.tensor,
    token_ids_ptr: tl.tensor,
    classes_ptr: tl.tensor,
    multipliers_ptr: tl.tensor,
    primes_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    values_ptr: tl.tensor,  # it and the next lie in pinned host memory
    scales_ptr: tl.tensor,
    table_stride: int,
    first_run: int,
    RUNS: tl.constexpr,
    DIM: tl.constexpr,
    LONGEST: tl.constexpr,
    HEADS: tl.constexpr,
    PAD_ID: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    own_runs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    runs = first_run + tl.minimum(own_runs, RUNS - 1)
    heads = runs // (DIM // RUN)
    position = tl.load(positions_ptr + token)
    slots_ptr = table_ptr + tl.load(table_rows_ptr + token).to(tl.int64) * table_stride
    hashes = tl.zeros((BLOCK,), tl.int64)
    for back in tl.static_range(LONGEST):
        earlier = tl.load(token_ids_ptr + tl.load(slots_ptr + tl.maximum(position - back, 0)))
        token_class = tl.load(classes_ptr + tl.where(position >= back, earlier, PAD_ID))
        term = token_class.to(tl.int64) * tl.load(multipliers_ptr + back)
        hashes ^= tl.where(heads // HEADS + 1 >= back, term, 0)
    rows = tl.load(offsets_ptr + heads) + hashes % tl.load(primes_ptr + heads)
    stored_runs = rows * (DIM // RUN) + runs % (DIM // RUN)
    columns = tl.arange(0, RUN)[None, :]
    values = tl.load(values_ptr + stored_runs[:, None] * RUN + columns)
    if scales_ptr is not None:
        scales = tl.load(scales_ptr + stored_runs)
        values = from_fp8(values, False) * powers(scales)[:, None]
    targets = out_ptr + (token * RUNS + own_runs[:, None]) * RUN + columns
    tl.store(targets, values, own_runs[:, None] < RUNS)


def look_up_ngrams(
    table: NgramTable,
    classes: Tensor,
    tokens: StepTokens,
    history: History,
    runs: range,
    dtype: torch.dtype,
) -> Tensor:
    """These runs of 32 columns, of each token's rows side by side.

    `classes` maps a token id to the id that is hashed. The tokens must be in the history.
    """
    count = len(tokens.positions)
    out = torch.empty(count, len(runs) * MX_RUN, dtype=dtype, device=classes.device)
    longest = len(table.multipliers)
    launch(
        _look_up_kernel,
        (count, ceil_div(len(runs), RUNS_PER_PROGRAM)),
        *(out, tokens.positions, tokens.table_rows, history.table, history.token_ids, classes),
        *(table.multipliers, table.primes, table.offsets, table.values, table.scales),
        *(history.table.stride(0), runs.start, len(runs), table.values.shape[1], longest),
        *(len(table.primes) // (longest - 1), table.pad_id),
        RUNS_PER_PROGRAM,
        num_warps=2,
    )
    return out


@triton.jit
def _add_memory_kernel(
    copies_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    k_weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    COPIES: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    live = columns < HIDDEN
    own = tl.program_id(1) * HIDDEN + columns
    weights = tl.load(q_weight_ptr + own, live, 0.0).to(tl.float32)
    weights *= tl.load(k_weight_ptr + own, live, 0.0).to(tl.float32)
    await_inputs(PDL)
    projected_ptr += token * (COPIES + 1) * HIDDEN
    x = tl.load(copies_ptr + token * COPIES * HIDDEN + own, live, 0.0).to(tl.float32)
    key = tl.load(projected_ptr + own, live, 0.0).to(tl.float32)
    value = tl.load(projected_ptr + COPIES * HIDDEN + columns, live, 0.0).to(tl.float32)
    factor = tl.rsqrt(tree_sum(x * x) * (1.0 / HIDDEN) + eps)
    factor *= tl.rsqrt(tree_sum(key * key) * (1.0 / HIDDEN) + eps)
    score = tree_sum(x * weights * key) * factor * HIDDEN**-0.5
    root = tl.sqrt_rn(tl.maximum(tl.abs(score), 1e-6))
    gate = tl.div_rn(1.0, 1.0 + tl.exp(tl.where(score < 0, root, -root)))
    tl.store(out_ptr + token * COPIES * HIDDEN + own, x + gate * value, live)


def add_memory(
    copies: Tensor, projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
) -> Tensor:
    """Add a value to each copy, as far as the copy matches its key.

    `projected` has a key for each copy, and then the value.
    """
    tokens, count, hidden = copies.shape
    out = torch.empty_like(copies)
    block = power_of_two(hidden, 2)
    launch(
        _add_memory_kernel,
        (tokens, count),
        *(copies, projected.contiguous(), q_weight, k_weight, out, eps, count, hidden, block),
        num_warps=min(max(block // COLUMNS_PER_WARP, 1), 16),
    )
    return out
