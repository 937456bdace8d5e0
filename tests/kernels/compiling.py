"""Compile recorded launches for a chip that is not here."""

import re

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from deepseek_det_kernels.chips import ABILITIES, Chip

HOPPER = Chip(90, 132, ABILITIES[90].shared_memory)
each_chip = pytest.mark.parametrize(
    "chip",
    [
        pytest.param(
            Chip(capability, 132, abilities.shared_memory),
            id=f"sm{capability}",
            marks=() if capability == 90 else pytest.mark.slow,
        )
        for capability, abilities in ABILITIES.items()
    ],
    indirect=True,
)
FLOAT_ATOMIC = re.compile(r"\b(atom|red)\.[\w.:]*\.b?f(16|32|64)")


def compile_launches(launches, chip):
    """Yield each distinct kernel, specialised as a real launch would have it."""
    target = GPUTarget("cuda", chip.capability, 32)
    backend = make_backend(target)
    seen = set()
    for launch in launches:
        kernel = launch.kernel
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*launch.args, **launch.options)
        if (key := (kernel.cache_key, str(specialization), str(options))) not in seen:
            seen.add(key)
            options, *source = kernel._pack_args(
                backend, launch.options, bound, specialization, options
            )
            yield triton.compile(
                (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, *source),
                target=target,
                options=options.__dict__,
            )
