"""The emulation as an engine: any schedule, weights that stay on disk, and `verify`."""

import json
import subprocess
import sys

import pytest
import torch

from deepseek_det import StartupError
from deepseek_det.engine import startup
from deepseek_det.models.synthetic import PUBLISHED_HEADS, write_checkpoint
from deepseek_det.tools.cli import main
from tests.engine.driver import Bench, call
from tests.engine.test_schedules import check_random_schedules, mixed_requests
from tests.helpers import child_environment, make_request, random_prompt
from tests.models.shapes import V2_LITE, V3
from tests.tools.conftest import lines_of, write_rows

ROWS = [
    {"input_ids": random_prompt(length), "sampling_params": {"max_new_tokens": 4, "top_p": 0.9}}
    for length in (300, 7, 12, 3)
]


def emulated(folder, **flags):
    return Bench(folder, "cpu", emulate_hopper=True, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "length"),
    [
        ("v32-fp8", {}, 60),
        ("v41-fp4", {}, 100),
        ("gpt-oss-mxfp4", {}, 300),
        ("v2-lite", PUBLISHED_HEADS["v2-lite"] | {"num_hidden_layers": 1}, 140),
    ],
    ids=["v32", "v41", "gpt-oss", "fa3"],
)
def test_random_schedules_give_the_bits_of_lone_runs(checkpoint, name, changes, length):
    bench = emulated(checkpoint(name, **changes))
    check_random_schedules(bench, mixed_requests(length, False), 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v3-fp8", "v41-fp4"])
def test_a_model_that_is_too_large_reads_one_layer_at_a_time(checkpoint, name, monkeypatch):
    request = make_request(0, random_prompt(40), 2, return_logprob=True, logprob_start=0)
    whole = emulated(checkpoint(name))
    monkeypatch.setattr(startup, "MOST_HELD", 0)
    streamed = emulated(checkpoint(name))
    assert streamed.alone(request) == whole.alone(request)

    def held(bench):
        return sum(storage.nbytes() for storage in bench.model.weights.storages())

    decoder = streamed.model.decoder
    assert held(streamed) < decoder.embedding.nbytes + decoder.head.nbytes + 20_000 < held(whole)
    update = call(1, "update_weights_from_disk", {"model_path": str(checkpoint(name))})
    (reply,) = streamed.core().step([update])
    assert "read from disk at every step" in reply.refusal


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"deterministic": False}, "needs --enable-deterministic-inference"),
        ({"tp_size": 2}, "leave out --tp-size"),
        ({"load_format": "dummy"}, "a GPU draws other random weights"),
        ({"dtype": "float32"}, "in float32 is not emulated"),
    ],
)
def test_what_is_not_emulated_is_refused(checkpoint, flags, cause):
    with pytest.raises(StartupError, match=cause):
        emulated(checkpoint("v32"), **flags)


@pytest.fixture(scope="module")
def lines(checkpoint, tmp_path_factory):
    """A transcript's lines, with the header that an H100 writes."""
    prompts = write_rows(tmp_path_factory.mktemp("emulated") / "prompts.jsonl", ROWS)
    model = str(checkpoint("v3-fp8"))
    assert main(["run", str(prompts), "--model-path", model, "--emulate-hopper"]) == 0
    header, *others = lines_of(prompts.with_name("prompts.transcript.jsonl"))
    assert header["flags"].pop("emulate_hopper") and header["flags"]["device"] == "cpu"
    header["flags"]["device"] = "cuda"
    return json.dumps([header, *others])


@pytest.fixture
def verify(command, lines, tmp_path):
    def run(*flags, change=lambda lines: None):
        own = json.loads(lines)
        change(own)
        return command("verify", write_rows(tmp_path / "own.jsonl", own), "--device", "cpu", *flags)

    return run


def with_another_last_bit(lines):
    logprobs = lines[2]["answers"][0]["logprobs"]
    logprobs[1] = torch.nextafter(torch.tensor(logprobs[1]), torch.zeros(())).item()


def with_another_token(lines):
    lines[3]["answers"][0]["output_ids"][2] ^= 1


def test_verify_emulates_a_gpu_that_is_not_here(verify):
    status, output = verify()
    assert status == 0 and "Emulating the GPU" in output and "VERIFIED: 4 answers" in output


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (with_another_last_bit, "request 1: the log-prob of token 1 is altered"),
        (with_another_token, "request 2: token 2 is altered"),
    ],
)
def test_it_catches_a_change_in_the_requests_that_it_is_asked_about(verify, change, fault):
    status, output = verify("--requests", "1-2", change=change)
    assert status == 1 and fault in output
    status, output = verify("--requests", "3", change=change)
    assert status == 0 and "of 4: 3\nVERIFIED IN PART: 1 answers" in output


def test_a_sample_names_its_requests_and_a_wrong_number_is_refused(verify):
    status, output = verify("--sample", 2)
    assert status == 0 and "Requests checked, of 4: " in output and "IN PART: 2 answers" in output
    status, output = verify("--requests", "0,2-999999999")
    assert status == 2 and "has 4, numbered from 0" in output


@pytest.mark.slow
def test_a_cpu_without_vector_units_or_fused_products_agrees(lines, tmp_path):
    path = write_rows(tmp_path / "own.jsonl", json.loads(lines))
    plainest = {"NUMBA_CPU_NAME": "generic", "ATEN_CPU_CAPABILITY": "default"}
    argv = [sys.executable, "-m", "deepseek_det", "verify", path, "--device", "cpu"]
    assert subprocess.run(argv, env=child_environment() | plainest).returncode == 0


def test_other_libraries_bits_are_not_judged(verify):
    def change(lines):
        lines[0]["fingerprint_parts"]["libraries"]["triton"] = "3.7.0"

    status, output = verify(change=change)
    assert status == 3 and "Emulating" not in output


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "fa3"])
@pytest.mark.parametrize("shape", [V2_LITE, V3], ids=["v2-lite", "v3-fp8"])
def test_a_gpus_transcript_verifies_at_the_published_widths(command, tmp_path, shape, backend):
    small = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 16}
    small |= {"vocab_size": 5000, "num_nextn_predict_layers": 0}
    folder = write_checkpoint(tmp_path / "model", shape | small)
    longest = 2100 if backend == "fa3" else 300  # past a segment's edge
    rows = [ROWS[0] | {"input_ids": random_prompt(longest)}, *ROWS[1:]]
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)
    flags = "--attention-backend", backend, "--max-total-tokens", "8192"
    status, output = command("run", prompts, "--model-path", folder, *flags)
    assert status == 0, output
    status, output = command("verify", tmp_path / "prompts.transcript.jsonl", "--emulate-hopper")
    assert status == 0, output
