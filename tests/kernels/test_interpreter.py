import subprocess
import sys

import pytest

from ..helpers import ROOT, child_environment

# These are quick on a CPU's own ops, and take the interpreter long.
LONG = (
    "sparse-True or odd_shapes and (window or gqa) or mla-40-60 or biased_experts and 45 or dims0"
    " or persistent_programs and 300 or redraws and not 0.9 or mxfp8_products and 400"
)


@pytest.mark.parametrize(
    ("marks", "names"),
    [
        pytest.param("not slow", f"not ({LONG})", id="short"),
        pytest.param("not slow", LONG, id="long", marks=pytest.mark.slow),
        pytest.param("slow", "close", id="slow", marks=pytest.mark.slow),
    ],
)
def test_the_triton_kernels_index_and_mask_correctly_without_a_gpu(marks, names):
    """The interpreter is chosen at import, so it needs a process of its own.

    It says nothing about a GPU's bits.
    """
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        f"{marks} and not gpu",
        "-k",
        f"close and not float16 and ({names})",
        "tests/kernels",
        "tests/attention/test_fa3_plan.py",
    ]
    environment = child_environment() | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
