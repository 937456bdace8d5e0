"""The emulation gives the digests that an H100 gave."""

import subprocess
import sys

import pytest
import torch

from deepseek_det.tools.digests.command import hopper_digests
from deepseek_det.tools.digests.measure import MODELS, measure
from deepseek_det_kernels.emulation import sampling
from tests.helpers import child_environment

QUICK = ("v3-fp8", "v4-fp4", "gpt-oss-mxfp4")
CASES = [
    pytest.param(backend, name, marks=() if name in QUICK else pytest.mark.slow)
    for backend in ("triton", "fa3")
    for name in MODELS[backend]
]


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_a_cpu_has_the_h100s_fingerprint_and_answers(backend, name):
    assert measure(backend, name, emulate_hopper=True) == hopper_digests(backend)[name]


def test_the_command_tells_a_rounder_logarithm_from_the_h100s(command, monkeypatch):
    monkeypatch.setattr(sampling, "log", torch.log)
    status, output = command("digests", "--emulate-hopper", "--models", "v4-fp4")
    assert status == 1 and "v4-fp4          OTHER BITS" in output


@pytest.mark.slow
def test_the_command_passes_the_h100s_bits(command):
    status, output = command("digests", "--emulate-hopper", "--models", "v2")
    assert status == 0 and "1 of 1 models give an H100's bits" in output


def test_the_command_names_the_models_that_it_has(command):
    status, output = command("digests", "--attention-backend", "fa3", "--models", "v2")
    assert status == 2 and "choose from v2-lite-heads, llama-heads" in output


@pytest.mark.slow
def test_a_cpu_without_vector_units_or_fused_products_gives_them_too():
    plainest = {"NUMBA_CPU_NAME": "generic", "ATEN_CPU_CAPABILITY": "default"}
    argv = ["digests", "--emulate-hopper", "--models", "v3-fp8", "v4-fp4"]
    environment = child_environment() | plainest
    subprocess.run([sys.executable, "-m", "deepseek_det", *argv], env=environment, check=True)
