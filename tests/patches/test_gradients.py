import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from deepseek_det_patches import patch_model, token_logprobs
from deepseek_det_patches.trainer.backward import attention, experts
from tests.helpers import (
    ROOT,
    assert_same_bits,
    child_environment,
    random_prompt,
    relative_error,
    same_bits,
)

from .trainers import FAMILIES, gradients, load, made_up

ALIGNED = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}


def worst_error(found, expected):
    assert found.keys() == expected.keys()
    return max((relative_error(found[name], expected[name]), name) for name in expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_are_close_to_the_unpatched_models(checkpoint, name, device, monkeypatch):
    if device == "cuda" and name != "v3":
        pytest.skip("the backward pass is the same torch code on both devices")
    # Several slabs, each of a few sequences.
    monkeypatch.setattr(attention, "MOST_QUERIES", 32)
    monkeypatch.setattr(attention, "SLAB", 2**15)
    rollouts = made_up(20, 2, 75, 64, 33)
    model = load(checkpoint(name), device=device, pad_token_id=7).train()
    expected = gradients(model, rollouts)
    patch_model(model)
    for style in ("left", "packed"):
        assert worst_error(gradients(model, rollouts, style), expected)[0] < 1e-4


@pytest.mark.parametrize("lengths", [(300, 41, 270), (3,)], ids=["long", "idle experts"])
def test_bfloat16_gradients_are_close_and_repeat(checkpoint, device, lengths, monkeypatch):
    if device == "cpu":  # torch has a stand-in for the GPU's grouped product
        monkeypatch.setattr(experts, "has_grouped_kernel", lambda weight: True)
    folder = checkpoint("v2-lite", num_hidden_layers=2, **ALIGNED)
    rollouts = made_up(*lengths)
    expected = gradients(load(folder, device=device), rollouts)
    model = load(folder, torch.bfloat16, device)
    stock_error = worst_error(gradients(model, rollouts), expected)[0]
    patch_model(model)
    first = gradients(model, rollouts)
    second = gradients(model, rollouts)
    assert worst_error(first, expected)[0] < max(2 * stock_error, 0.1)
    for name in first:
        assert_same_bits(second[name], first[name])


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_bit(checkpoint, reentrant):
    rollouts = made_up(9, 30)
    model = load(checkpoint("v3"), torch.bfloat16).train()
    patch = patch_model(model)
    expected = gradients(model, rollouts, "left")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = gradients(model, rollouts, "left")
    assert patch._forwards.modules_run.names.count("model.layers.1") == 2
    for name in expected:
        assert_same_bits(found[name], expected[name])


def test_frozen_weights_leave_the_other_gradients_as_they_were(checkpoint):
    rollouts = made_up(12)
    model = load(checkpoint("v2-lite"))
    patch_model(model)
    expected = gradients(model, rollouts)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("q_proj" in name or "down_proj" in name)
    found = gradients(model, rollouts)
    assert 0 < len(found) < len(expected) and all(
        same_bits(found[name], expected[name]) for name in found
    )


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss"])
def test_the_balancing_loss_is_transformers_own(checkpoint, name):
    model = load(checkpoint(name), router_aux_loss_coef=1.0)
    ids = torch.tensor([random_prompt(24)])

    def router_gradient():
        router = next(
            value
            for name, value in model.named_parameters()
            if name.endswith(("gate.weight", "router.weight"))
        )
        return torch.autograd.grad(
            model(ids, labels=ids, output_router_logits=True).aux_loss, router
        )[0]

    expected = router_gradient()
    patch_model(model)
    assert relative_error(router_gradient(), expected) < 1e-4


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        self.size = max(
            [
                self.size,
                *(x.untyped_storage().nbytes() for x in tree_leaves(out) if torch.is_tensor(x)),
            ]
        )
        return out


def memory_growth(model):
    """How the largest tensor and the bytes kept for the backward pass grow with four times the
    length.
    """
    sizes = []
    for length in (400, 1600):
        kept = {}

        def keep(x, kept=kept):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with (
            LargestTensor() as largest,
            torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
        ):
            gradients(model, made_up(length, 5), "left")
        sizes.append((largest.size, sum(kept.values())))
    return [long / short for short, long in zip(*sizes, strict=True)]


def test_memory_is_linear_in_the_length(checkpoint):
    model = load(checkpoint("v2-lite", num_hidden_layers=1), attn_implementation="eager")
    assert min(memory_growth(model)) > 6
    patch_model(model)
    assert max(memory_growth(model)) < 4.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v3", "v4", "v41"])
def test_two_fsdp_ranks_have_one_processs_bits_and_its_gradients(checkpoint, tmp_path, name):
    command = [
        sys.executable,
        "-m",
        "tests.patches.fsdp_rank",
        checkpoint(name),
        tmp_path / "meeting",
    ]
    environment = child_environment() | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    options = {
        "cwd": ROOT,
        "env": environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    ranks = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        for rank in ranks:
            output = rank.communicate(timeout=300)[0]
            assert rank.returncode == 0 and "checked" in output, output
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3)])
def test_token_logprobs_and_their_gradient_are_close_to_float64(device, shape, temperature):
    torch.manual_seed(0)
    logits = (3 * torch.randn(*shape, 5000)).to(device).requires_grad_()
    ids = torch.randint(5000, shape).to(device)
    found = token_logprobs(logits, ids, temperature)
    weights = torch.randn(shape).to(device)
    expected = (logits.double() / temperature).log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    torch.testing.assert_close(found, expected.float())
    torch.testing.assert_close(
        *(torch.autograd.grad((x * weights).sum(), logits)[0] for x in (found, expected))
    )


@pytest.mark.parametrize(
    ("ids", "temperature", "cause"),
    [
        ([1, -100], 1, "from 0 to 8"),
        ([1, 9], 1, "from 0 to 8"),
        ([1], 1, "shape"),
        ([1.0, 2.0], 1, "int64"),
        ([1, 2], 0, "greedy"),
        ([1, 2], float("nan"), "temperature"),
    ],
)
def test_token_logprobs_names_what_it_refuses(ids, temperature, cause):
    with pytest.raises(ValueError, match=cause):
        token_logprobs(torch.zeros(2, 9), torch.tensor(ids), temperature)
