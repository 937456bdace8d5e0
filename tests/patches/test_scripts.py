import re
import runpy
import sys

import pytest

from tests.helpers import ROOT


def run(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    return runpy.run_path(str(ROOT / script))["main"]()


@pytest.mark.slow
def test_the_rl_example_learns_with_no_gap(monkeypatch, capsys, device):
    run("examples/on_policy_rl.py", monkeypatch, "--device", device)
    steps = re.findall(r"reward (\S+), largest sampler-trainer gap (\S+)", capsys.readouterr().out)
    assert [gap for _, gap in steps] == ["0"] * 8
    assert float(steps[-1][0]) > float(steps[0][0]) + 0.1


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.slow
def test_the_benchmark_finds_equal_bits_and_outlives_a_failed_part(
    checkpoint, monkeypatch, capsys, load_format
):
    flags = (
        "--device cpu --backends torch_native fa3 --layers 2 --samples 9 --new-tokens 3 "
        "--batch 2 --length 16"
    )
    flags += f" --repeats 1 --load-format {load_format}"
    assert (
        run("benchmark/bench_trainer.py", monkeypatch, checkpoint("v2-lite"), *flags.split()) == 1
    )
    output = capsys.readouterr().out
    assert output.count(": 0 of 27 differ") == 8 and "x the unpatched model" in output
    assert "torch_native" not in output.partition("FAILED")[2]
