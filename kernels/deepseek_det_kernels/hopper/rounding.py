"""From float32 to the model's dtype."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

TO_BFLOAT16 = gl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")
TO_FLOAT16 = gl.constexpr("cvt.rn.f16x2.f32 $0, $2, $1;")


@gluon.jit
def rounded(x: gl.tensor, kind: gl.constexpr) -> gl.tensor:
    """Two at a time, which takes a quarter of the time of one."""
    if kind == gl.bfloat16:
        return gl.inline_asm_elementwise(TO_BFLOAT16, "=r,f,f", [x], gl.bfloat16, True, 2)
    else:
        return gl.inline_asm_elementwise(TO_FLOAT16, "=r,f,f", [x], gl.float16, True, 2)
