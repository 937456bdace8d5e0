"""Device functions that several kernels share. One definition each, so that fused and plain kernels agree."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait for the kernel before this one, and let the next one get ready. No memory access may come first."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def tree_sum(values: tl.tensor) -> tl.tensor:
    """Sum a vector by adding neighbours, level by level.

    The order of `tl.sum` follows the register layout, which follows warps and alignment. A sum of two has no order.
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
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """silu(gate) * up in float32, from factors already rounded to the model's dtype."""
    gate = gate.to(tl.float32)
    return gate / (1.0 + tl.exp(-gate)) * up.to(tl.float32)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")
