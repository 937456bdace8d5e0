"""TRL's trainers as two processes over Gloo. `ranks.py` has the checks."""

import subprocess
import sys

import pytest

from deepseek_det_patches import dequantize_checkpoint
from tests.helpers import ROOT, child_environment, free_port, running_server

pytestmark = pytest.mark.slow

DETERMINISTIC = "--enable-deterministic-inference"


def run_two_ranks(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += ["-m", "tests.patches.trl_trainers.ranks", *arguments]
    environment = child_environment() | {"CI": "1"}  # which turns TRL's telemetry off
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_ddp_shares_a_server_of_two_ranks(checkpoint, tmp_path):
    folder = checkpoint("v3", num_hidden_layers=2)
    with running_server(folder, DETERMINISTIC, "--tp-size", 2) as server:
        run_two_ranks("ddp", tmp_path, folder, server.url)


@pytest.mark.parametrize(("name", "layers"), [("v32-fp8", 2), ("v4-fp4", 3), ("v41-fp4", 6)])
def test_fsdp2_trains_and_resumes_a_sparse_quantized_model_with_no_gap(
    checkpoint, tmp_path, name, layers
):
    published = checkpoint(name, num_hidden_layers=layers, index_topk=4)
    masters = dequantize_checkpoint(published, tmp_path / "masters")
    with running_server(published, DETERMINISTIC) as server:
        run_two_ranks("fsdp_by_url", tmp_path / "output", masters, published, server.url)


@pytest.mark.parametrize(("name", "is_tied"), [("qwen3", True), ("v4", False), ("v41", False)])
def test_fsdp2_trains_lora_with_no_gap(checkpoint, tmp_path, name, is_tied):
    folder = checkpoint(name, num_hidden_layers=3, tie_word_embeddings=is_tied)
    run_two_ranks("fsdp_with_lora", tmp_path, folder)
