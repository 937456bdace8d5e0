"""Speculation as a user turns it on."""

import json
import re
import subprocess
import sys
import urllib.request

import pytest
import torch
from safetensors.torch import load_file

from deepseek_det import StartupError

from ..distributed.workload import ask, bits, unsharded
from ..helpers import child_environment, running_server, small_engine

# Random weights go round in circles under this bias, so n-grams predict them.
CIRCLING = {"temperature": 0, "max_new_tokens": 60, "logit_bias": {"7": 30, "8": 30}}


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("v3", num_hidden_layers=2, num_nextn_predict_layers=1)


@pytest.mark.slow
def test_two_ranks_draft_alike_and_give_the_plain_bits_and_fingerprint(folder):
    with small_engine(folder, tp_size=2, speculative_algorithm="NEXTN") as engine:
        results = ask(engine)
        assert (engine.fingerprint, bits(results)) == unsharded(folder)
        assert any(result["meta_info"]["spec_num_proposed_drafts"] for result in results)
        answer = engine.generate("a", {"regex": "[a-z]{12}"})
    with small_engine(folder) as engine:
        assert engine.generate("a", {"regex": "[a-z]{12}"})["text"] == answer["text"]


def test_the_mtp_layer_follows_a_weight_update(folder):
    with small_engine(folder, speculative_algorithm="EAGLE") as engine:
        settings = {"temperature": 0, "max_new_tokens": 40, "logit_bias": {"7": 30}}
        before = engine.generate("a", settings)
        name = "model.layers.2.shared_head.norm.weight"
        engine.update_weights_from_tensor([(name, torch.full([96], torch.nan))], partial=True)
        after = engine.generate("a", settings)
        # transformers drops the layer, so a trainer's whole update lacks it.
        tensors = load_file(folder / "model.safetensors").items()
        engine.update_weights_from_tensor([pair for pair in tensors if ".layers.2." not in pair[0]])
        assert engine.generate("a", settings)["output_ids"] == before["output_ids"]
    assert after["output_ids"] == before["output_ids"]
    assert before["meta_info"]["spec_accept_rate"] == 1
    assert after["meta_info"]["spec_num_correct_drafts"] == 0


def test_acceptance_is_reported_and_a_stop_string_cuts_inside_the_drafts(folder):
    flags = ["--speculative-algorithm", "NGRAM", "--enable-metrics", "--decode-log-interval", 2]
    with running_server(folder, "--enable-deterministic-inference", *flags) as server:

        def generate(**more):
            body = json.dumps({"text": "a", "sampling_params": CIRCLING | more}).encode()
            with urllib.request.urlopen(f"{server.url}/generate", body) as reply:
                return json.load(reply)

        whole = generate()
        meta = whole["meta_info"]
        accepted = meta["spec_num_correct_drafts"]
        assert 0 < accepted == 59 - meta["spec_verify_ct"]
        assert meta["spec_accept_rate"] == accepted / meta["spec_num_proposed_drafts"]
        assert meta["spec_accept_length"] == 60 / meta["spec_verify_ct"]
        with urllib.request.urlopen(f"{server.url}/metrics") as reply:
            rate = re.search(r"sglang:spec_accept_rate\{.*\} (.*)", reply.read().decode())
        assert float(rate[1]) == meta["spec_accept_rate"]
        assert re.search(r"accept len: \d\.\d\d, accept rate: ", server.log)
        assert generate(stop=whole["text"][:17])["output_ids"] == whole["output_ids"][:17]


@pytest.mark.slow
def test_a_transcript_is_byte_for_byte_the_plain_one(folder, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    rows = [{"text": text, "sampling_params": CIRCLING} for text in ("a", "b c")]
    prompts.write_text("\n".join(map(json.dumps, [*rows, {"text": "d"}])))

    def transcript(*flags):
        path = tmp_path / f"{len(flags) and flags[-1]}.jsonl"
        command = ["run", prompts, "--output", path, "--model-path", folder, *flags]
        subprocess.run(
            [sys.executable, "-m", "deepseek_det", *command], check=True, env=child_environment()
        )
        return path.read_bytes()

    plain = transcript()
    assert all(transcript("--speculative-algorithm", name) == plain for name in ("NGRAM", "EAGLE"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"speculative_algorithm": "EAGLE", "speculative_eagle_topk": 4}, "tree of drafts"),
        ({"speculative_algorithm": "EAGLE3"}, "must be one of NGRAM"),
        ({"speculative_num_steps": 2}, "needs --speculative-algorithm"),
        ({"speculative_algorithm": "EAGLE"}, "no MTP layer"),
        ({"speculative_algorithm": "STANDALONE"}, "needs --speculative-draft-model-path"),
        ({"speculative_algorithm": "NGRAM", "speculative_draft_model_path": "x"}, "STANDALONE"),
        (
            {
                "speculative_algorithm": "NEXTN",
                "json_model_override_args": '{"num_nextn_predict_layers": 1}',
            },
            "NEXTN needs the MTP layer: tensor model.layers.3.* is missing",
        ),
    ],
)
def test_flags_that_cannot_be_obeyed_are_refused(checkpoint, flags, message):
    with pytest.raises(StartupError, match=message):
        small_engine(checkpoint("v3"), **flags)


def test_a_draft_model_needs_the_same_vocabulary(checkpoint, folder):
    other = str(checkpoint("llama", vocab_size=528))
    with pytest.raises(StartupError, match="draft-model-path: it has 528 tokens"):
        small_engine(folder, speculative_algorithm="STANDALONE", speculative_draft_model_path=other)
