"""The emulation gives the digests that an H100 gave."""

import pytest
import torch

from deepseek_det.tools.digests import command as digests_command
from deepseek_det.tools.digests.measure import MODELS, measure
from deepseek_det_kernels.emulation import sampling

QUICK = ("v3-fp8", "v4-fp4")
CASES = [
    pytest.param(backend, name, marks=() if name in QUICK else pytest.mark.slow)
    for backend in ("triton", "fa3")
    for name in MODELS[backend]
]


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_a_cpu_has_the_h100s_fingerprint_and_answers(backend, name):
    assert (
        measure(backend, name, emulate_hopper=True) == digests_command.hopper_digests(backend)[name]
    )


@pytest.fixture
def digests(command, monkeypatch):
    """Run the command on a stand-in for a GPU: the emulation, with some functions replaced."""

    def run(**functions):
        def on_the_card(backend, name, **flags):
            with monkeypatch.context() as patch:
                for function, other in functions.items() if "device" in flags else ():
                    patch.setattr(sampling, function, other)
                return measure(backend, name, emulate_hopper=True)

        monkeypatch.setattr(digests_command, "measure", on_the_card)
        return command("digests", "--models", "v4-fp4")

    return run


@pytest.mark.slow
def test_the_command_tells_another_logarithm_from_the_h100s(digests):
    status, output = digests(log=torch.log)
    assert status == 1 and "v4-fp4          OTHER BITS" in output


@pytest.mark.slow
def test_it_passes_the_h100s_bits(digests):
    status, output = digests()
    assert status == 0 and "1 of 1 models give an H100's bits" in output


@pytest.mark.slow
def test_it_emulates_the_answers_where_the_weights_are_others(digests, monkeypatch):
    monkeypatch.setitem(MODELS["triton"], "v4-fp4", MODELS["triton"]["v2"])
    status, output = digests()
    assert status == 0 and "the H100's answers are emulated" in output
    assert digests(log=torch.log)[0] == 1


def test_the_command_names_the_models_that_it_has(command):
    status, output = command("digests", "--attention-backend", "fa3", "--models", "v2")
    assert status == 2 and "choose from v2-lite-heads, llama-heads" in output
