"""Without a GPU, stand-ins take the place of its clocks and counters; all else is real."""

import contextlib
import re
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.engine.startup import start_core
from deepseek_det_kernels.cpu.matmul import matmul
from tests.helpers import ROOT, make_request

SMALL = [
    "--enable-deterministic-inference",
    "--max-total-tokens",
    4096,
    "--mem-fraction-static",
    0.99,
]


def rows_of(table):
    return [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| ")]


def test_products_are_timed_at_every_size(run, monkeypatch, device):
    if device == "cpu":
        timing = SimpleNamespace(microseconds=lambda calls: 2.0, random=torch.randn)
        timing.cold_copies = lambda *shape: [torch.randn(shape)]
        monkeypatch.setitem(sys.modules, "timing", timing)
        monkeypatch.setitem(
            sys.modules, "deepseek_det_kernels.gemm.matmul", SimpleNamespace(matmul=matmul)
        )
        monkeypatch.setitem(
            sys.modules,
            "deepseek_det_kernels.launch",
            SimpleNamespace(compiled_ahead=contextlib.nullcontext),
        )
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a CPU")
    monkeypatch.setitem(sys.modules, "sglang", None)
    # So that it is restored.
    monkeypatch.setenv("SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM", "0")
    output = run("kernels/bench_products.py", "--rows", 1, 5)
    header, *rows = rows_of(output)
    assert "SGLang is left out" in output and header == [
        "product",
        "M",
        "ours",
        "cuBLAS",
        "ours / cuBLAS",
    ]
    assert [row[1] for row in rows] == ["1", "5"] * 3 and all(float(row[4]) > 0 for row in rows)


def test_memory_is_reported_for_each_case(run, checkpoint, monkeypatch, device):
    if device == "cpu":
        stand_ins = {
            "is_available": True,
            "reset_peak_memory_stats": None,
            "mem_get_info": (1e9, 4e9),
            "max_memory_reserved": 2e9,
            "max_memory_allocated": 1e9,
        }
        for name, value in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    flags = [
        "--model-path",
        checkpoint("v3-fp8"),
        "--device",
        device,
        *SMALL,
        "--scored-length",
        30,
    ]
    _, *rows = rows_of(run("bench_memory.py", *flags, "--prompt-length", 70))
    assert [row[0] for row in rows] == ["idle", "prompt of 70 tokens", "log-probs of 30 tokens"]
    assert all(
        float(card) > float(reserved) >= float(allocated) >= 0
        for _, reserved, allocated, card, _ in rows
    )
    with pytest.raises(SystemExit, match="room for a prompt of only 4080 tokens"):
        run("bench_memory.py", *flags)


def test_more_requests_pick_more_experts(run, checkpoint, device):
    flags = [
        "--device",
        device,
        *SMALL,
        "--batches",
        1,
        6,
        "--prompt-length",
        10,
        "--chunked-prefill-size",
        16,
    ]
    output = run("bench_bandwidth.py", "--model-path", checkpoint("v3-fp8"), *flags, "--steps", 3)
    alone, together = re.findall(r"by layer: (\S+)%, (\S+)%", output)
    assert alone == (f"{100 * (3 + 1) / (12 + 1):.1f}",) * 2 and min(map(float, together)) > 50
    assert "ms per step, 16 keys each" in output and output.count("% of 3.0 TB/s") == 2


def test_the_sweep_holds_each_random_step_against_a_larger_one(run, checkpoint):
    flags = "--device cpu --max-total-tokens 1024 --trials 3 --most-requests 4 --longest 40"
    output = run("bench_sweep.py", "--model-path", checkpoint("v3"), *flags.split(), "--steps", 2)
    ratios = re.findall(r"× \| (\S+)× \|", output)
    assert len(ratios) == 3 and f"The worst takes {max(ratios, key=float)}× a larger" in output


@pytest.mark.parametrize("name", ["v2-lite", "qwen3"])
def test_the_bytes_counted_are_the_checkpoints(checkpoint, name):
    bandwidth, memory = (
        runpy.run_path(str(ROOT / f"benchmark/bench_{part}.py")) for part in ("bandwidth", "memory")
    )
    folder = checkpoint(name)
    sizes = {key: tensor.nbytes for key, tensor in load_file(folder / "model.safetensors").items()}
    core, _ = start_core(ServerArgs(str(folder), device="cpu", max_total_tokens=64))
    assert memory["weight_bytes"](core) == sum(sizes.values())

    shares = bandwidth["picked_shares"](core, [make_request(0, [5, 6], 20)], 2)
    parts = bandwidth["bytes_read"](core.pipeline.runner.model, shares, [10])
    unpicked = sum(size for key, size in sizes.items() if ".experts." in key) * 9 / 12
    weights = sum(sizes.values()) - unpicked - sizes["model.embed_tokens.weight"] * 519 / 520
    assert parts.pop("KV") == 10 * 3 * 2 * {"v2-lite": 48 + 12, "qwen3": 2 * 4 * 24}[name]
    assert sum(parts.values()) == pytest.approx(weights)
