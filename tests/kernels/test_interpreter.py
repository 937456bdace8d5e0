import subprocess
import sys

import pytest

from ..helpers import ROOT, child_environment


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_triton_kernels_index_and_mask_correctly_without_a_gpu(marks):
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
        "close and not float16",
        "tests/kernels",
        "tests/attention/test_fa3_plan.py",
    ]
    environment = child_environment() | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]
