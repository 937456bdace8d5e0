"""Kernel tests run on the CPU mirrors, on the emulation and on a GPU;
with TRITON_INTERPRET=1, on Triton's interpreter instead.
"""

import os

import pytest
import torch

from deepseek_det.config.hardware import check_assembler
from deepseek_det.layers.ops import emulated_ops, pick_ops
from tests.helpers import python_with

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
ACCELERATED = (
    pytest.param("cpu", id="interpreter")
    if INTERPRETED
    else pytest.param("cuda", marks=pytest.mark.gpu)
)


class EmulatedCpu(str):
    """The device's name, for a test that is to get the emulation's ops."""


EMULATED = pytest.param(EmulatedCpu("cpu"), id="emulated", marks=pytest.mark.slow)

if INTERPRETED:
    from triton.runtime import interpreter

    # Triton 3.6 turns a loop bound into an integer in a way that numpy 2.4 refuses.
    def _patch_lang_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = _patch_lang_tensor


@pytest.fixture(params=[ACCELERATED] if INTERPRETED else ["cpu", EMULATED, ACCELERATED])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(device):
    if isinstance(device, EmulatedCpu):
        return emulated_ops()
    return pick_ops("cuda" if INTERPRETED else device, deterministic=True)


@pytest.fixture(
    params=[torch.float32, torch.float16] + [torch.bfloat16] * (not INTERPRETED), ids=str
)
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def cuda_13_ptxas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvcc")
    python_with(folder, ["--no-deps", "nvidia-cuda-nvcc==13.0.88"])
    return next(folder.glob("lib/*/site-packages/nvidia/cu13/bin/ptxas"))


@pytest.fixture
def chip(request, monkeypatch):
    """Of `each_chip`, with an assembler that knows it."""
    chip = request.param
    if chip.abilities.least_cuda:
        ptxas = request.getfixturevalue("cuda_13_ptxas")
        monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))
    check_assembler(chip.capability)
    return chip
