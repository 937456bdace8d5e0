import json
import re
import runpy
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmark.trainer import bench_passes, bench_updates, check_bits, common, shapes
from deepseek_det.models.families import parse_config
from deepseek_det_patches import DeepseekV41ForCausalLM  # noqa: F401, for the Auto classes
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


def benchmark(module, monkeypatch, folder, flags):
    monkeypatch.setattr(sys, "argv", ["", str(folder), "--device", "cpu", *flags.split()])
    return common.run(module.parse_args(), module.plan)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.slow
def test_the_benchmark_finds_equal_bits_and_outlives_a_failed_part(
    checkpoint, monkeypatch, capsys, load_format
):
    flags = "--backends fa3 torch_native --layers 2 --samples 9 --new-tokens 3 --length 16"
    flags += f" --load-format {load_format}"
    assert benchmark(check_bits, monkeypatch, checkpoint("v2-lite"), flags) == 1
    output = capsys.readouterr().out
    assert output.count(": 0 of 27 differ") == 8
    assert "torch_native" not in output.partition("FAILED")[2]


@pytest.mark.parametrize("name", ["v3-fp8", "v4-fp4", "v41-fp4"])
@pytest.mark.slow
def test_the_benchmarks_measure_a_quantized_checkpoint(checkpoint, monkeypatch, capsys, name):
    for module, flags in {
        check_bits: "--samples 3 --new-tokens 3 --length 16",
        bench_passes: "--batch 2 --length 16 --repeats 1 --memory-lengths 32 64",
        bench_updates: "--repeats 1 --bucket-megabytes 1",
    }.items():
        assert benchmark(module, monkeypatch, checkpoint(name), f"--experts eager {flags}") == 0
    output = capsys.readouterr().out
    assert output.count(": 0 of 9 differ") == 8 and output.count("of the copy bandwidth") == 2
    assert re.search(r"quantized\n  layers only: .* ms, .*x the", output)
    assert float(re.search(r"(\S+) KiB for each further token", output)[1]) > 0


@pytest.mark.parametrize("name", shapes.SHAPES)
@pytest.mark.slow
def test_the_benchmarks_shapes_fit_a_gpu_and_load_in_transformers(tmp_path, name):
    values = shapes.shape(name, 16, tmp_path)
    assert parse_config(values).is_fp8
    del values["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(values))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert 2e9 < model.num_parameters() < 5e9
