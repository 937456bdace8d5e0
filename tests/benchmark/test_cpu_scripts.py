import gc
import json

import httpx
import pytest

from deepseek_det.models.synthetic import CONFIGS
from tests.helpers import ROOT, child_environment, running_server


def test_the_scheduler_benchmark_keeps_its_batch_full(run, monkeypatch):
    for name in ("freeze", "set_threshold"):  # this process is not the script's own
        monkeypatch.setattr(gc, name, lambda *_: None)
    output = run(
        "bench_scheduler.py", "--running", 5, 20, "--waiting", 30, "--steps", 40, "--rounds", 3
    )
    assert "| 5 | 30 | 5 |" in output and "| 20 | 30 | 20 |" in output


@pytest.mark.slow
def test_the_cpu_benchmark_times_both_sides(run, checkpoint, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"])
    flags = "--dtypes float32 --requests 2 --input-len 3 --output-len 3 --threads 1"
    output = run("bench_cpu.py", "--model-path", checkpoint("llama"), *flags.split())
    assert "| float32 | ours |" in output and output.endswith("| 1.00× | 1.00× |\n")


def test_the_speculation_benchmarks_count_drafts(run, checkpoint, monkeypatch):
    for name in ("freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_: None)
    folder = checkpoint("llama", num_hidden_layers=1)
    flags = "--device cpu --enable-deterministic-inference --speculative-algorithm STANDALONE"
    flags = ["--model-path", folder, "--speculative-draft-model-path", folder, *flags.split()]
    output = run("bench_speculation.py", *flags, "--only", "single", "--scale", 0.05)
    assert "acceptance 0.85: " in output and "; 0 of " in output.splitlines()[-1]
    output = run("bench_drafters.py", *flags, "--always-draft", "--output-len", 9, "--only", "code")
    assert "| code | 0.0 | 9 | 6 of 6 |" in output


@pytest.mark.parametrize(
    ("layout", "collectives", "row_shares"),
    [
        # Of a token: the heads' outputs, two hidden states, and four picks' inner values.
        ("--tp 4", 4, 3 * (4 * 200 + 2 * 960 + 4 * 400)),
        # Of a token: its state to three ranks, those inner values, and its sum.
        ("--tp 4 --attn-dp-size 4", 3, 3 * (960 + 4 * 400 + 960 / 4)),
    ],
)
def test_the_rank_benchmark_counts_a_layers_traffic(run, tmp_path, layout, collectives, row_shares):
    widths = {"hidden_size": 960, "moe_intermediate_size": 400, "v_head_dim": 200}
    config = CONFIGS["v3"] | widths | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = f"--device cpu --prefill 32 --decodes 2 --context 8 {layout}".split()
    output = run("ranks/bench_rank.py", "--model-path", tmp_path, *flags)
    assert output.count(f" | {collectives}.0 | {row_shares * 2 / 1000:.0f} |") == 2


@pytest.mark.slow
def test_a_lone_rank_of_four_answers_over_http(checkpoint):
    program = [ROOT / "benchmark/ranks/serve_rank.py"]
    with running_server(checkpoint("v3"), "--tp", 4, program=program) as server:
        sampling = {"max_new_tokens": 3, "ignore_eos": True}
        body = {"input_ids": [5, 6, 7], "sampling_params": sampling}
        reply = httpx.post(f"{server.url}/generate", json=body, timeout=60, trust_env=False)
        assert len(reply.json()["output_ids"]) == 3
