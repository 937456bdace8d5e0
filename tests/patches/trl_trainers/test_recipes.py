"""The training guide's Python blocks, run as they are written."""

import re
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig

from deepseek_det_patches import sequence_logprobs
from tests.helpers import ROOT, assert_same_bits, same_bits, small_engine

from ..trainers import batched, sample
from .trl_run import even_share, logged

pytestmark = pytest.mark.slow

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/train.md").read_text(), re.DOTALL)
TRL, OWN_LOOP, QUANTIZED, UPDATES = BLOCKS
# With these, kv_a_proj_with_mqa has the published 576 rows, which end in half a block of scales.
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
LIBRARIES = {"torch": torch, "AutoModelForCausalLM": AutoModelForCausalLM}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # or TRL sends telemetry


def model_folder(checkpoint, name):
    sizes = {"v3": MLA, "v32": MLA | {"index_head_dim": 128}}
    return str(checkpoint(name, **sizes.get(name.partition("-")[0], {})))


def rollouts_of(engine, device):
    rollouts = sample(engine, temperature=0.7, lengths=(3, 45))
    inputs, _ = batched([rollout.tokens for rollout in rollouts], "left", device)
    return inputs, torch.stack([rollout.logprobs for rollout in rollouts]).to(device)


def assert_no_gap(engine, model, device):
    inputs, sampled = rollouts_of(engine, device)
    assert_same_bits(sequence_logprobs(model, **inputs, temperature=0.7, last=6), sampled)
    return sampled


@pytest.mark.parametrize("name", ["v3", "v32", "v4", "v41"])
def test_trl(checkpoint, name):
    config = GRPOConfig(
        "output",
        max_steps=2,
        num_generations=4,
        max_completion_length=5,
        learning_rate=1e-3,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    prompts = Dataset.from_dict({"prompt": ["one two", "three four five"] * 2})
    names = {"path": model_folder(checkpoint, name), "config": config, "prompts": prompts}
    names["reward"] = even_share
    exec(TRL, names)
    names["engine"].shutdown()
    assert logged(names["trainer"], "sampling/gap") == [0, 0]
    assert all(logged(names["trainer"], "grad_norm"))


@pytest.mark.parametrize("name", ["v3", "v32", "v4", "v41"])
def test_your_own_loop_and_the_updates(checkpoint, device, name):
    path = model_folder(checkpoint, name)
    with small_engine(path, device) as engine:
        inputs, before = rollouts_of(engine, device)

        def step():
            names["logprobs"].mean().backward()
            torch.optim.SGD(names["model"].parameters(), lr=0.05).step()

        names = LIBRARIES | inputs | {"path": path, "device": device, "engine": engine}
        names |= {"answer_length": 6, "sampled_logprobs": before, "answer_mask": before < 0}
        names["optimizer"] = SimpleNamespace(step=step)
        exec(OWN_LOOP, names)
        assert not same_bits(assert_no_gap(engine, names["model"], device), before)

        names["model"].save_pretrained("checkpoints/step-13")
        exec(UPDATES, names)
        assert engine.get_server_info()["weight_version"] == "step-13"
        assert_no_gap(engine, names["model"], device)


@pytest.mark.parametrize("name", ["v3-fp8", "v32-fp8", "v4-fp4", "v41-fp4", "gpt-oss-mxfp4"])
def test_quantized_checkpoints(checkpoint, device, name):
    path = model_folder(checkpoint, name)
    with small_engine(path, device) as engine:
        _, published = rollouts_of(engine, device)
        names = LIBRARIES | {"path": path, "device": device, "engine": engine}
        exec(QUANTIZED, names)
        engine.reset_sample_counts()
        assert_same_bits(assert_no_gap(engine, names["model"], device), published)
