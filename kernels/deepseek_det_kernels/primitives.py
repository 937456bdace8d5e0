"""Device functions that several kernels share.

One definition each, so that fused and plain kernels agree.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import formats

LEAVES = tl.constexpr(formats.LEAVES)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # which has no assembly, nor libdevice


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait for the kernel before this one, and let the next one get ready.

    Only what was written before the forward pass may be read first.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def await_briefly(PDL: tl.constexpr) -> None:
    """As `await_inputs`, for a kernel too short for the next one to load its weights meanwhile.

    That one may start at once, and so run beside every kernel back to the last `await_inputs`.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_alone(PDL: tl.constexpr) -> None:
    """Wait, and let no later kernel start early. A kernel that writes weights must use this."""
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, length: int, LINES: tl.constexpr) -> None:
    """Ask L2 for the first LINES cache lines of rows of `length` elements.

    It reads no value, so it need not wait.
    """
    offsets = tl.minimum(
        tl.arange(0, LINES) * (1024 // starts.dtype.element_ty.primitive_bitwidth), length - 1
    )
    addresses = (starts[:, None] + offsets[None, :]).to(tl.int64)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """x, with its origin hidden from the compiler, which would lay a product out to suit that."""
    if x.dtype.primitive_bitwidth == 16 and not INTERPRETED:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)
    return x


@triton.jit
def tile_corner(
    index: tl.tensor, height: int, width: int, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row and column.

    Tiles go down bands of 8, so that neighbours share operands in L2.
    """
    band_size = 8 * tl.cdiv(width, BLOCK_N)
    top = index // band_size * 8
    band_height = tl.minimum(tl.cdiv(height, BLOCK_M) - top, 8)
    return (
        top + index % band_size % band_height
    ) * BLOCK_M, index % band_size // band_height * BLOCK_N


@triton.jit
def tree_sum(values: tl.tensor) -> tl.tensor:
    """Sum a vector by adding neighbours, level by level.

    The order of `tl.sum` follows the register layout, which follows warps and alignment.
    A sum of two has no order.
    """
    for _ in tl.static_range(16):
        if values.shape[0] > 2:
            values = tl.sum(tl.reshape(values, (values.shape[0] // 2, 2)), 1)
    return tl.sum(values, 0)


@triton.jit
def normalized(x: tl.tensor, weight: tl.tensor, width: tl.constexpr, eps: float) -> tl.tensor:
    """RMSNorm of one float32 row, padded with zeros beyond `width`."""
    return x * tl.rsqrt(tree_sum(x * x) * (1.0 / width) + eps) * weight.to(tl.float32)


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """An `Activation`, given as a plain tuple, in float32. Gate and up are already rounded."""
    LIMIT: tl.constexpr = ACTIVATION[0]
    SLOPE: tl.constexpr = ACTIVATION[1]
    UP_OFFSET: tl.constexpr = ACTIVATION[2]
    gate = gate.to(tl.float32)
    up = up.to(tl.float32)
    if LIMIT != 0:
        gate = tl.where(gate > LIMIT, LIMIT, gate)  # unlike a minimum, this keeps a NaN
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    if UP_OFFSET != 0:
        up += UP_OFFSET
    return gate / (1.0 + tl.exp(-gate if SLOPE == 1 else gate * -SLOPE)) * up


@triton.jit
def _leaf_of(ids: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    return tl.where(ids < EXPERTS, ids * LEAVES // EXPERTS, ids + LEAVES)


@triton.jit
def mixed(
    outputs_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    shared_ptr: tl.tensor,
    tokens: tl.tensor,
    is_token: tl.tensor,
    columns: tl.tensor,
    width: int,
    PICKS: tl.constexpr,
    EXPERTS: tl.constexpr,
    only_leaf: tl.tensor = None,
) -> tl.tensor:
    """The sum of a `Mixture`, in the order that `combine` states.

    `tokens` is one token, or a column of them. With `only_leaf`, no other leaf's output is read.
    """
    dtype: tl.constexpr = outputs_ptr.dtype.element_ty
    live = is_token & (columns < width)
    total = tl.zeros(live.shape, tl.float32)
    leaf_sum = total
    leaves = ()  # type: tuple
    for rank in tl.static_range(PICKS):
        pick = tokens * PICKS + rank
        is_read = is_token
        if ids_ptr is not None:
            leaves += (_leaf_of(tl.load(ids_ptr + pick, is_token, 0), EXPERTS),)
        if only_leaf is not None:
            is_read = leaves[rank] == only_leaf
        output = tl.load(outputs_ptr + pick * width + columns, live & is_read, 0.0)
        term = output.to(tl.float32) * tl.load(weights_ptr + pick, is_read, 0.0)
        if rank == 0:
            leaf_sum = term
        elif ids_ptr is None or only_leaf is not None:
            leaf_sum += term
        else:
            is_new = leaves[rank] != leaves[rank - 1]
            total = tl.where(is_new, total + _rounded_leaf(leaf_sum, dtype), total)
            leaf_sum = tl.where(is_new, term, leaf_sum + term)
    result = (total + _rounded_leaf(leaf_sum, dtype)).to(dtype)
    if shared_ptr is not None:
        shared = tl.load(shared_ptr + tokens * width + columns, live, 0.0)
        result = (result.to(tl.float32) + shared.to(tl.float32)).to(dtype)
    return result


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def _rounded_leaf(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x rounded to `dtype`, as float32. Converting a pair is much quicker than converting one."""
    if dtype == tl.bfloat16 and not INTERPRETED:  # beside a zero, the result is already widened
        PAIR: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        return tl.inline_asm_elementwise(PAIR, "=r,f", [x], tl.float32, True, 1)
    else:
        return x.to(dtype).to(tl.float32)
