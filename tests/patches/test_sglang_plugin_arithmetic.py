"""The hooks, called as SGLang calls them."""

from types import SimpleNamespace

import pytest
import torch

from deepseek_det.layers.ops import pick_ops
from deepseek_det_patches.sglang_plugin.arithmetic import SLAB_ROWS, Arithmetic
from deepseek_det_patches.sglang_plugin.contexts import ContextHashes
from deepseek_det_patches.sglang_plugin.sampler import SamplerHooks, count_steadily

from ..helpers import assert_same_bits, relative_error

EVERY = 2**30  # SGLang's top-k when there is none
# temperature, top-k, top-p, min-p
SETTINGS = [
    (1, 1, 1, 0),
    (1, EVERY, 1, 0),
    (0.7, EVERY, 1, 0),
    (0.8, 5, 1, 0),
    (1.2, EVERY, 0.5, 0),
    (1, EVERY, 1, 0.3),
]


@pytest.fixture
def arithmetic(device):
    torch.manual_seed(0)
    return Arithmetic(pick_ops(device, deterministic=True))


def random(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def assert_steady_and_close(compute, reference, x, error=4e-3):
    whole = compute(x)
    assert_same_bits(compute(x[-1:]), whole[-1:])
    assert relative_error(whole, reference(x.double())) < error


def test_mm_takes_a_transposed_weight_a_bias_and_a_wider_result(arithmetic, device):
    x = random(device, 40, 256)
    weight = random(device, 64, 256)
    bias = random(device, 64)
    wide = weight.double().T
    assert_steady_and_close(
        lambda x: arithmetic.mm(None, x, weight.T, bias=bias), lambda x: x @ wide + bias, x
    )
    assert_steady_and_close(
        lambda x: arithmetic.mm_to_dtype(None, x, weight.T, torch.float32),
        lambda x: x @ wide,
        x,
        1e-5,
    )


def test_bmm_writes_through_the_views_of_the_absorb_products(arithmetic, device):
    q = random(device, 40, 4, 192)
    weights = random(device, 4, 64, 128).mT

    def absorb(q):
        out = q.new_empty(len(q), 4, 64)
        arithmetic.bmm(None, q[..., :128].transpose(0, 1), weights, out=out.transpose(0, 1))
        return out

    assert_steady_and_close(
        absorb, lambda q: torch.einsum("thd,hdc->thc", q[..., :128], weights.double()), q
    )


@pytest.mark.parametrize("dim", [-1, 1])
def test_log_softmax_covers_any_dimension_and_several_slabs(arithmetic, device, dim):
    x = random(device, SLAB_ROWS // 8, 9, 50).float()
    assert_steady_and_close(
        lambda x: arithmetic.log_softmax(None, x, dim), lambda x: x.log_softmax(dim), x, 1e-6
    )


def test_the_norm_with_a_residual_is_an_addition_and_then_the_plain_norm(arithmetic, device):
    x, residual, addend = (random(device, 5, 576)[:, :512] for _ in range(3))
    options = dict.fromkeys(
        ("cast_x_before_out_mul", "fp32_residual", "override_orig_dtype", "variance_size_override")
    )
    layer = SimpleNamespace(weight=random(device, 512), variance_epsilon=1e-6, **options)
    normed, total = arithmetic.layer_add_rms_norm(None, layer, x, residual, addend)
    assert_same_bits(total, x + (residual + addend))
    assert_same_bits(normed, arithmetic.rms_norm(None, total, layer.weight))
    assert (
        relative_error(normed, torch.rms_norm(total.double(), [512], layer.weight.double(), 1e-6))
        < 4e-3
    )
    layer.fp32_residual = True
    assert arithmetic.layer_add_rms_norm(lambda *_: "SGLang's", layer, x, residual) == "SGLang's"


def test_the_router_picks_the_likeliest_experts(arithmetic, device):
    logits = torch.randn(9, 64, device=device)
    weights, ids = arithmetic.softmax_router(
        None,
        gating_output=logits,
        topk=6,
        renormalize=False,
        num_expert_group=1,
        topk_group=1,
        num_fused_shared_experts=0,
        routed_scaling_factor=16.0,
        apply_routed_scaling_factor_on_output=False,
    )
    scores = logits.double().softmax(-1)
    expected = scores.topk(6).indices.sort(1).values
    assert torch.equal(ids, expected.int())
    assert relative_error(weights, scores.gather(1, expected)) < 1e-6


def joined(prompts, device, contexts=None):
    """The plugin's hashes once these prompts have joined a batch, and it is about to be sampled."""
    contexts = contexts or ContextHashes()
    batch = SimpleNamespace(
        reqs=[SimpleNamespace(origin_input_ids=ids[:3], output_ids=ids[3:]) for ids in prompts],
        req_to_token_pool=SimpleNamespace(req_to_token=torch.zeros(1001, 1, device=device)),
        req_pool_indices=1000 - torch.arange(len(prompts), device=device),
    )
    contexts.join(lambda batch: None, batch)
    contexts.sample(lambda *_: None, batch, None, batch)
    return contexts


def sample(logits, settings, seeds, top=0, ignores_temperature=False, contexts=None, position=7):
    """One step of 0.5.12's sampler: the tokens, and the record that takes the log-probs."""
    temperatures, top_ks, top_ps, min_ps = torch.tensor(settings, device=logits.device).float().T
    info = SimpleNamespace(
        temperatures=temperatures[:, None],
        top_ks=top_ks.int(),
        top_ps=top_ps,
        min_ps=min_ps,
        sampling_seed=torch.tensor(seeds, device=logits.device),
        is_all_greedy=all(top_ks == 1),
        need_top_k_sampling=any(top_ks != EVERY),
        need_top_p_sampling=any(top_ps < 1),
        need_min_p_sampling=any(min_ps),
    )
    sampler = SimpleNamespace(
        _preprocess_logits=lambda logits, _: logits,
        _sync_token_ids_across_tp=lambda *_: None,
        _attach_logprobs_to_output=lambda output, logprobs, *_: setattr(
            output, "logprobs", logprobs
        ),
    )
    output = SimpleNamespace(next_token_logits=logits)
    ops = pick_ops(logits.device.type, deterministic=True)
    forward = SamplerHooks(
        ops, contexts or joined([[1] * 8] * len(logits), logits.device), ignores_temperature
    ).forward_0_5
    positions = torch.full_like(info.sampling_seed, position)
    return forward(
        None, sampler, output, info, True, [top] * len(logits), [None] * len(logits), positions
    ), output


def test_a_row_gets_the_same_token_and_log_probs_whatever_its_neighbours_settings(device):
    torch.manual_seed(0)
    settings = SETTINGS * 4
    logits = random(device, len(settings), 520).float()
    seeds = list(range(len(settings)))
    tokens, together = sample(logits, settings, seeds, top=20)
    for row, own in enumerate(settings):
        token, alone = sample(logits[row, None], [own], [row], top=3)
        assert token == tokens[row]
        assert_same_bits(alone.logprobs[0], together.logprobs[row])
        assert torch.equal(
            alone.next_token_top_logprobs_idx[0], together.next_token_top_logprobs_idx[row][:3]
        )
        assert (
            relative_error(alone.logprobs[0], (logits[row].double() / own[0]).log_softmax(0)) < 1e-6
        )
    plain = sample(logits, settings, seeds, ignores_temperature=True)[1]
    assert relative_error(plain.logprobs, logits.double().log_softmax(1)) < 1e-6


@pytest.mark.parametrize(
    ("setting", "kept"),
    [((1, 1, 1, 0), 1), ((0.7, EVERY, 1, 0), 4), ((1, 3, 1, 0), 3), ((1, EVERY, 0.6, 0.1), 2)],
)
def test_draws_follow_the_filtered_distribution(device, setting, kept):
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1], device=device).log()
    count = 1000
    tokens, _ = sample(logits.repeat(count, 1), [setting] * count, list(range(count)))
    shares = tokens.bincount() / count
    assert (
        len(shares) == kept
        and (shares - (logits[:kept] / setting[0]).softmax(0)).abs().max() < 0.05
    )


def test_prompts_share_no_draws_and_a_cut_answer_goes_on_as_it_would_have(device):
    logits = torch.zeros(4, 5000, device=device)

    def continued(prompts, contexts, count):
        rows = [list(prompt) for prompt in prompts]
        joined(prompts, device, contexts)
        for _ in range(count):
            options = {"contexts": contexts, "position": len(rows[0]) - 1}
            tokens, _ = sample(logits, [SETTINGS[1]] * 4, [42] * 4, **options)
            rows = [[*row, token] for row, token in zip(rows, tokens.tolist(), strict=True)]
        return rows

    contexts = ContextHashes()
    whole = continued([[first, 5, 6, 7] for first in range(4)], contexts, 5)
    assert len({token for row in whole for token in row[4:]}) == 20
    assert continued([row[:6] for row in whole[::-1]], contexts, 3) == whole[::-1]


def test_a_row_of_nan_gets_a_valid_token_and_spoils_no_other(device):
    logits = torch.tensor([[torch.nan] * 4, [0.0, 1.0, 3.0, 2.0]], device=device)
    tokens, output = sample(logits, [SETTINGS[3], SETTINGS[0]], [0, 0])
    assert tokens.tolist() == [0, 2] and output.logprobs.isnan().all(1).tolist() == [True, False]


@pytest.mark.parametrize("delayed", [0, 1])
def test_penalties_count_the_same_tokens_however_late_they_reach_the_host(delayed):
    prompt = [1, 2, 3]
    output = [10, 11, 12, 13]
    counted = []
    for step in range(len(output)):
        request = SimpleNamespace(
            origin_input_ids=prompt,
            output_ids=output[: step + 1 - delayed],
            kv_committed_len=len(prompt) + step,
        )
        penalizers = SimpleNamespace(batch=SimpleNamespace(enable_overlap=True, reqs=[request]))
        newest = torch.tensor((prompt + request.output_ids)[-1:])
        count_steadily(lambda _, ids: counted.extend(ids.tolist()), penalizers, newest)
    assert counted == [3, 10, 11, 12]
