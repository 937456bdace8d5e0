"""Hyper-connections: a block's output joins the residual's copies, and the next block reads them.

Reduction order, in float32: copies are added from the first to the last. The gates' logits, and
the copies' squares, are summed within segments of the hidden columns, and the segments by
`row_sums`. Within a segment the logits have one accumulator, and the squares are `row_sums` too.
Beside 16-bit copies a float32 weight is the sum of two 16-bit ones, each with its own product.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import formats
from .compressed.rows import rounded, row_sums
from .formats import HiddenState, HyperConnectionWeights, Mixture
from .gemm.tiles import ANY
from .launch import ceil_div, chip_of, launch, power_of_two
from .primitives import await_inputs, mixed, normalized, opaque

HC_COPIES = tl.constexpr(formats.HC_COPIES)
JOINING_GATES = tl.constexpr(formats.HC_COPIES * (1 + formats.HC_COPIES))
SEGMENT = tl.constexpr(128)  # part of the numerics
SUMS = tl.constexpr(32)  # of a segment: the logits, and in the last place the squares
# (most tokens, tokens to a program, warps). They move no bit.
JOIN_TILES = ((ANY, 16, 8),)
READ_COLUMNS_PER_WARP = 1024


@triton.jit(do_not_specialize=["tokens"])
def _join_kernel(
    copies_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    output_ptr: tl.tensor,
    mix_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    projection_ptr: tl.tensor,
    joined_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: int,
    HIDDEN: tl.constexpr,
    GATES: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    PICKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    dtype: tl.constexpr = copies_ptr.dtype.element_ty
    rows = (tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = tl.program_id(0) * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    is_token = rows < tokens
    live = is_token & (columns < HIDDEN)
    cells = rows * (HC_COPIES * HIDDEN) + columns
    gates = tl.arange(0, SUMS)[:, None]
    is_weight = (gates < GATES) & (columns < HIDDEN)
    all_weights = ()  # type: tuple
    for copy in tl.static_range(HC_COPIES if GATES else 0):  # they are at rest, and need no wait
        weight_ptrs = projection_ptr + (gates * HC_COPIES + copy) * HIDDEN + columns
        weights = tl.load(weight_ptrs, is_weight, 0.0)
        leading = weights.to(dtype)
        all_weights += ((opaque(leading), opaque((weights - leading.to(tl.float32)).to(dtype))),)
    await_inputs(PDL)
    # Every load comes before the first store, which none could pass.
    old = ()  # type: tuple
    for source in tl.static_range(HC_COPIES):
        old += (tl.load(copies_ptr + cells + source * HIDDEN, live, 0.0),)
    joining = ()  # type: tuple
    if output_ptr is not None:
        for gate in tl.static_range(JOINING_GATES):
            joining += (tl.load(gates_ptr + rows * GATES_STRIDE + gate, is_token, 0.0),)
    if mix_ptr is not None:
        output = mixed(
            output_ptr,
            mix_ptr,
            ids_ptr,
            shared_ptr,
            rows,
            is_token,
            columns,
            HIDDEN,
            PICKS,
            EXPERTS,
        ).to(tl.float32)
    elif output_ptr is not None:
        output = tl.load(output_ptr + rows * HIDDEN + columns, live, 0.0).to(tl.float32)
    logits = tl.zeros((BLOCK_M, SUMS), tl.float32)
    squares = tl.zeros((BLOCK_M, SEGMENT), tl.float32)
    for copy in tl.static_range(HC_COPIES):
        x = old[copy]
        if output_ptr is not None:
            total = tl.zeros((BLOCK_M, SEGMENT), tl.float32)
            for source in tl.static_range(HC_COPIES):
                total += old[source].to(tl.float32) * joining[(1 + source) * HC_COPIES + copy]
            x = (total + output * joining[copy]).to(dtype)
            tl.store(joined_ptr + cells + copy * HIDDEN, x, live)
        if GATES:
            leading, rest = all_weights[copy]
            squares += x.to(tl.float32) * x.to(tl.float32)
            x = opaque(x)
            logits = tl.dot(x, tl.trans(leading), logits, input_precision="ieee")
            if dtype != tl.float32:
                logits = tl.dot(x, tl.trans(rest), logits)
    if GATES:
        places = tl.arange(0, SUMS)[None, :]
        sums_ptr += (rows * tl.num_programs(0) + tl.program_id(0)) * SUMS
        tl.store(sums_ptr + places, logits, is_token & (places < SUMS - 1))
        tl.store(sums_ptr + SUMS - 1, row_sums(squares)[:, None], is_token)


@triton.jit
def _at(values: tl.tensor, index: tl.constexpr) -> tl.tensor:
    bits = tl.where(tl.arange(0, SUMS) == index, values.to(tl.int32, bitcast=True), 0)
    return tl.sum(bits, 0).to(tl.float32, bitcast=True)


@triton.jit
def _shares(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, eps: float) -> tl.tuple:
    factor = 1.0 / (a + b + (c + d) + eps)
    return a * factor, b * factor, c * factor, d * factor


@triton.jit
def _balanced_transpose(matrix: tl.tuple, eps: float) -> tl.tuple:
    """Each column of four rows of four numbers, divided by its sum, as a row."""
    rows = ()  # type: tuple
    for j in tl.static_range(HC_COPIES):
        rows += (_shares(matrix[0][j], matrix[1][j], matrix[2][j], matrix[3][j], eps),)
    return rows


@triton.jit
def _store_flows(flows_ptr: tl.tensor, logits: tl.tensor, eps: float, iterations: int) -> None:
    """Sinkhorn's balancing. Every thread has the whole matrix, so none waits for another."""
    matrix = ()  # type: tuple
    for source in tl.static_range(HC_COPIES):
        own = ()  # type: tuple
        for target in tl.static_range(HC_COPIES):
            own += (_at(logits, (2 + source) * HC_COPIES + target),)
        peak = tl.maximum(tl.maximum(own[0], own[1]), tl.maximum(own[2], own[3]))
        a, b, c, d = [tl.exp(logit - peak) for logit in own]
        a, b, c, d = _shares(a, b, c, d, 0.0)
        matrix += ((a + eps, b + eps, c + eps, d + eps),)
    matrix = _balanced_transpose(matrix, eps)
    for _ in range(1, iterations):
        matrix = _balanced_transpose(_balanced_transpose(matrix, eps), eps)
    for source in tl.static_range(HC_COPIES):
        for target in tl.static_range(HC_COPIES):
            tl.store(flows_ptr + source * HC_COPIES + target, matrix[target][source])


@triton.jit
def _gate_logits(
    sums_ptr: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    norm_eps: float,
    HIDDEN: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A token's logits, and their sigmoids."""
    SEGMENTS: tl.constexpr = (HIDDEN + SEGMENT - 1) // SEGMENT
    segments = tl.arange(0, BLOCK_S)[None, :]
    starts = (tl.program_id(0).to(tl.int64) * SEGMENTS + segments) * SUMS
    sums = tl.load(sums_ptr + starts + tl.arange(0, SUMS)[:, None], segments < SEGMENTS, 0.0)
    sums = row_sums(sums)
    factor = tl.rsqrt(_at(sums, SUMS - 1) * (1.0 / (HC_COPIES * HIDDEN)) + norm_eps)
    logits = sums * factor * scales + bias
    return logits, tl.div_rn(1.0, 1.0 + tl.exp(-logits))


@triton.jit
def _read_kernel(
    copies_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    earlier_gates_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    norm_eps: float,
    eps: float,
    ITERATIONS: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATES: tl.constexpr,
    HANDS_ON: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    GATES_STRIDE: tl.constexpr = JOINING_GATES + (HC_COPIES if HANDS_ON else 0)
    token = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, SUMS)
    if GATES:
        scales = tl.load(scales_ptr + tl.minimum(places // HC_COPIES, 2), places < GATES, 0.0)
        bias = tl.load(bias_ptr + places, places < GATES, 0.0)
    await_inputs(PDL)
    if tl.program_id(1) == 0:
        if not HANDS_ON:
            reading = _gate_logits(sums_ptr, scales, bias, norm_eps, HIDDEN, BLOCK_S)[1] + eps
        columns = tl.arange(0, BLOCK)
        live = columns < HIDDEN
        x = tl.zeros((BLOCK,), tl.float32)
        for copy in tl.static_range(HC_COPIES):
            own = tl.load(copies_ptr + (token * HC_COPIES + copy) * HIDDEN + columns, live, 0.0)
            if not HANDS_ON:
                x += own.to(tl.float32) * _at(reading, copy)
            elif earlier_gates_ptr is not None:
                gate = tl.load(earlier_gates_ptr + token * GATES_STRIDE + JOINING_GATES + copy)
                x += own.to(tl.float32) * gate
            elif copy == 0:  # the first block reads the first copy
                x += own.to(tl.float32)
        x = rounded(x, out_ptr.dtype.element_ty)
        if norm_ptr is not None:
            x = normalized(x, tl.load(norm_ptr + columns, live, 0.0), HIDDEN, norm_eps)
        tl.store(out_ptr + token * HIDDEN + columns, x, live)
    elif gates_ptr is not None:
        logits, sigmoids = _gate_logits(sums_ptr, scales, bias, norm_eps, HIDDEN, BLOCK_S)
        own_gates = gates_ptr + token * GATES_STRIDE
        tl.store(own_gates + places - HC_COPIES, 2 * sigmoids, places // HC_COPIES == 1)
        if HANDS_ON:
            tl.store(own_gates + JOINING_GATES + places, sigmoids + eps, places < HC_COPIES)
        _store_flows(own_gates + HC_COPIES, logits, eps, ITERATIONS)


def _join(state: HiddenState, projection: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The joined copies and, with a projection, their sums in each segment."""
    values = state.residual
    tokens, _, hidden = values.shape
    segments = ceil_div(hidden, SEGMENT.value)
    pending = state.pending
    if pending is None and projection is None:
        return values, None
    if isinstance(pending, Mixture):
        operands = pending.operands()
        sizes = pending.weights.shape[1], pending.experts
    else:
        operands = None if pending is None else pending.contiguous(), None, None, None
        sizes = 0, 0
    joined = values if pending is None else torch.empty_like(values)
    sums = None
    if projection is not None:
        sums = values.new_empty(tokens, segments, SUMS.value, dtype=torch.float32)
    is_tuned = chip_of(values.device).is_hopper and values.itemsize == 2
    _, rows, warps = next(tile for tile in JOIN_TILES if tokens * is_tuned <= tile[0])
    launch(
        _join_kernel,
        (segments, ceil_div(tokens, rows)),
        values,
        state.gates,
        *operands,
        *(projection, joined, sums, tokens, hidden),
        0 if projection is None else len(projection),
        0 if state.gates is None else state.gates.shape[1],
        *sizes,
        rows,
        num_warps=warps,
    )
    return joined, sums


def join_copies(state: HiddenState) -> Tensor:
    """The residual's copies, once the waiting output has joined them."""
    return _join(state, None)[0]


def hyper_connect(
    state: HiddenState, weights: HyperConnectionWeights
) -> tuple[Tensor, HiddenState]:
    """Let the waiting output join the copies. Return a block's normalized input, and the copies
    with the gates through which that block's output will join them.
    """
    joined, sums = _join(state, weights.projection)
    tokens, _, hidden = joined.shape
    gate_count = 0 if weights.projection is None else len(weights.projection)
    x = joined.new_empty(tokens, hidden)
    gates = None
    if gate_count > HC_COPIES.value:
        width = JOINING_GATES.value + HC_COPIES.value * weights.hands_on
        gates = joined.new_empty(tokens, width, dtype=torch.float32)
    block = power_of_two(hidden, 2)
    launch(
        _read_kernel,
        (tokens, 1 if gates is None else 2),
        *(joined, sums, weights.bias, weights.scales, weights.norm, x),
        *(state.gates if weights.hands_on else None, gates),
        *(weights.norm_eps, weights.eps, weights.iterations, hidden, gate_count, weights.hands_on),
        *(power_of_two(ceil_div(hidden, SEGMENT.value), 2), block),
        num_warps=min(max(block // READ_COLUMNS_PER_WARP, 1), 16),
    )
    return x, state._replace(residual=joined, pending=None, gates=gates)
