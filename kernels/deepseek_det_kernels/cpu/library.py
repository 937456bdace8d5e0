"""Which library multiplies on this CPU.
The choice moves the bits, so it is part of the fingerprint.
"""

import functools
import os
from typing import Literal

import torch

Library = Literal["BLAS", "oneDNN", "oneDNN-bf16"]

FIRST_STEADY_TORCH = "2.13"  # the first whose oneDNN has passed the tests of bits
ONEDNN_CAPS = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")
# Variables that pick other code, with other bits.
SETTINGS = ("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_DEFAULT_FPMATH_MODE", *ONEDNN_CAPS)


def _has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


@functools.cache
def library() -> Library:
    """Choose this CPU's library. oneDNN's AVX2 and AVX-512 kernels cut K by its length alone.

    Its others, AMX's too, follow the whole shape. So does its AVX2 kernel in torch 2.11.
    """
    if torch.__version__ < FIRST_STEADY_TORCH:
        return "BLAS"
    cap = next(filter(None, map(os.environ.get, ONEDNN_CAPS)), "").upper()
    if not (torch.backends.mkldnn.is_available() and _has("avx2")) or cap in ("SSE41", "AVX"):
        return "BLAS"
    return "oneDNN-bf16" if _has("avx512_bf16") and not _has("amx_bf16") and not cap else "oneDNN"


def description() -> list[str]:
    settings = [f"{name}={value}" for name in SETTINGS if (value := os.environ.get(name))]
    return [torch.backends.cpu.get_cpu_capability(), library(), *settings]


def require_true_float32() -> None:
    """A trainer in this process may have let torch round the operands of float32 products."""
    precision = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
    if precision == "bf16" or (precision == "tf32" and _has("amx_fp16")):
        raise RuntimeError(
            f"float32 products on the CPU are set to {precision}, which changes their bits; "
            "call torch.set_float32_matmul_precision('highest')"
        )
