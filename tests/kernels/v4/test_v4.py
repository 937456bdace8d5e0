"""DeepSeek-V4's kernels: close to float64, and with the same bits in any step."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from deepseek_det.attention.places import token_places
from deepseek_det.cache.pool import LayerCache
from deepseek_det.config.model_config import CompressedAttentionConfig
from deepseek_det.layers.compressed_attention import CompressedAttention, Compressor
from deepseek_det.layers.key_formats import KeyFormats
from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.compressed_format import SHORT_RUN, Places, Pooling, Selection
from deepseek_det_kernels.formats import (
    Activation,
    HashRouting,
    HiddenState,
    HyperConnectionWeights,
    Mixture,
    Rotary,
    Routing,
)
from deepseek_det_kernels.transfer import Uploader
from deepseek_det_kernels.weight_formats import Fp4Weight

from ...helpers import assert_same_bits, relative_error
from ...models.reference import dequantize_mxfp4
from ...models.v4_reference import attention_by_definition
from ..conftest import INTERPRETED, TOLERANCE

SMALL = CompressedAttentionConfig(
    heads=3,
    head_dim=88,
    rope_dim=12,
    q_lora_rank=0,
    output_groups=1,
    output_rank=0,
    window=5,
    ratios=(4, 6),
    indexed=(True, False),
    index_heads=20,
    index_head_dim=32,
    index_top_k=3,
    rounds_keys=True,
)
FLASH = replace(
    SMALL,
    heads=64,
    head_dim=512,
    rope_dim=64,
    window=128,
    ratios=(4, 128),
    index_heads=64,
    index_head_dim=128,
    index_top_k=512,
)
CLAMPED = Activation(limit=0.5)
KINDS = {"window": None, "sparse": 0, "heavy": 1}


class Case:
    """One layer's cache, and random inputs for one sequence. It stands in for a step too."""

    def __init__(self, ops, device, dtype, shape, kind, tokens):
        def random(*size, dtype=dtype):
            return torch.randn(size).to(device, dtype)

        def pooling(dim):
            bias = random(self.ratio, dim * (1 + is_indexed), dtype=torch.float32)
            return Pooling(bias, 1 + random(dim) / 10)

        self.shape = shape
        self.kernels = ops
        self.ratio = 0 if KINDS[kind] is None else shape.ratios[KINDS[kind]]
        is_indexed = kind == "sparse"
        compressor = None
        width = 1
        if self.ratio:
            index = pooling(shape.index_head_dim) if is_indexed else None
            compressor = Compressor(keys=pooling(shape.head_dim), indexer=index)
            width = compressor.kept_inputs(self.ratio).width + shape.index_heads * is_indexed
        self.layer = CompressedAttention(
            **dict.fromkeys(("down", "q_norm", "q_up", "head_groups", "group_output", "output")),
            shape=shape,
            formats=KeyFormats.of(shape),
            ratio=self.ratio,
            compressor_projection=None,
            selection=Selection(shape.index_top_k) if is_indexed else None,
            key_norm=1 + random(shape.head_dim) / 10,
            sinks=random(shape.heads, dtype=torch.float32),
            compressor=compressor,
            norm_eps=1e-6,
        )
        self.q = random(tokens, shape.heads, shape.head_dim)
        self.key = random(tokens, shape.head_dim)
        self.inputs = random(tokens, width, dtype=torch.float32)
        self.index_q = random(tokens, shape.index_heads * shape.index_head_dim)
        angles = torch.rand(tokens, shape.rope_dim) * 7
        self.rotary = Rotary(torch.cat([angles.cos(), angles.sin()], 1).to(device), True)
        pages = torch.randperm(-(-tokens // shape.page))
        slots = (pages[:, None] * shape.page + torch.arange(shape.page) + 1).flatten()
        self.table = torch.stack([slots * 0, slots]).to(device, torch.int32)

    def run(self, cuts=(), heads=slice(None), **kernels):
        """A step starts at each cut. One before the last cut takes tokens back."""
        device = self.q.device
        spec = self.layer.cache_spec(self.q.dtype)
        self.cache = LayerCache(spec, self.table.shape[1], device, requests=1)
        for buffer in self.cache.buffers.values():
            buffer.fill_(torch.nan if buffer.is_floating_point() else 0x7F)
        ops = replace(self.kernels, **kernels)
        out = torch.empty_like(self.q[:, heads])
        for start, stop in itertools.pairwise([0, *cuts, len(self.q)]):
            own = slice(start, stop)
            if start >= stop:
                continue
            (tokens,) = Uploader(device)(
                token_places(Spans.single(start, stop, 1), None, spec.page)
            )
            places = Places(tokens, self.table, stop, stop - start > SHORT_RUN)
            layer = self.layer._operands(self, self.inputs[own].clone())
            layer = layer._replace(sinks=layer.sinks[heads])
            ops.store_keys(self.key[own], layer, places)
            if layer.compression:
                ops.compress(layer, places, None)
                ops.keep_inputs(layer, places)
            index_q = self.index_q[own].unflatten(1, (self.shape.index_heads, -1))
            index_q = index_q if self.layer.selection else None
            q, index_q = ops.rotate_queries(self.q[own, heads].contiguous(), index_q, layer, places)
            if selection := self.layer.selection:
                weights = layer.compression.inputs[:, -self.shape.index_heads :]
                entries = ops.choose_entries(index_q, weights, layer.entries, selection, places)
                layer = layer._replace(entries=entries)
            out[own] = ops.attend_compressed(q, layer, places)
        return out


def token_errors(found, expected):
    difference = found.cpu().double() - expected
    return difference.flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


SLOW_IF_INTERPRETED = [pytest.mark.slow] * INTERPRETED


@pytest.mark.parametrize(
    ("kind", "rounds"),
    [
        pytest.param(*case, marks=[] if case == ("sparse", True) else SLOW_IF_INTERPRETED)
        for case in itertools.product(KINDS, (True, False))
    ],
)
def test_attention_is_close_to_its_definition(ops, device, dtype, kind, rounds):
    """In 16 bits a few values round to other codes, and a few tokens choose other entries."""
    tokens = 24 if INTERPRETED else 150
    case = Case(ops, device, dtype, replace(SMALL, rounds_keys=rounds), kind, tokens)
    errors = token_errors(case.run(cuts=[18, 22, 21]), attention_by_definition(case))
    if dtype == torch.float32:
        assert errors.max() < 1e-5
    else:
        assert errors.median() < TOLERANCE[dtype] * (8 if rounds else 1.5)


def test_the_definition_sees_the_rounding(ops, device):
    case = Case(ops, device, torch.float32, SMALL, "sparse", 30)
    found = case.run()
    case.shape = replace(SMALL, rounds_keys=False)
    assert token_errors(found, attention_by_definition(case)).min() > 1e-2


@pytest.mark.parametrize("kind", KINDS)
def test_attention_has_the_same_bits_in_any_steps_and_for_any_heads(ops, device, dtype, kind):
    case = Case(ops, device, dtype, SMALL, kind, 100)
    whole = case.run()
    for cuts in ([1, 2, 3, 4, 5, 23, 24, 25, 70], [50, 35, 51, 36, 37, 90, 75], range(7, 100, 7)):
        assert_same_bits(case.run(cuts), whole)
    assert_same_bits(case.run(heads=slice(1, 2)), whole[:, 1:2])


def test_a_long_run_cannot_be_taken_back(ops, device):
    """So the test above can fail, and the scheduler must keep drafts short."""
    case = Case(ops, device, torch.float32, SMALL, "heavy", 100)
    with pytest.raises(AssertionError, match="values differ"):
        assert_same_bits(case.run([90, 40]), case.run())


def split_or_not(case, **options):
    return [
        case.run(
            attend_compressed=functools.partial(case.kernels.attend_compressed, split=split),
            **options,
        )
        for split in (False, True)
    ]


@pytest.mark.slow
def test_whole_and_split_attention_are_close_over_several_blocks(ops, device):
    if device == "cpu" and not INTERPRETED:
        pytest.skip("a CPU has one form")
    case = Case(ops, device, torch.float32, replace(SMALL, window=17), "heavy", 22)
    whole, split = split_or_not(case)
    assert token_errors(whole, attention_by_definition(case)).max() < 1e-5
    assert relative_error(split, whole) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_published_shape_is_near_its_definition_and_keeps_its_bits(kind):
    from deepseek_det.layers.ops import pick_ops

    torch.manual_seed(0)
    case = Case(pick_ops("cuda", True), "cuda", torch.bfloat16, FLASH, kind, 2700)
    whole, split = split_or_not(case)
    assert_same_bits(split, whole)
    assert_same_bits(case.run([1, 130, 2301, 2302, 2318, 2305, 2559, 2560, 2561]), whole)
    assert_same_bits(case.run([2690], heads=slice(8, 16)), whole[:, 8:16])
    assert token_errors(whole, attention_by_definition(case)).quantile(0.9) < 0.1


def random_state(device, dtype, tokens, hidden, gates=24):
    def random(*size, dtype=torch.float32):
        return torch.randn(size).to(device, dtype)

    gate = HyperConnectionWeights(
        projection=random(gates, 4 * hidden) * hidden**-0.5,
        bias=random(gates),
        scales=1 + random(3 if gates > 4 else 1) / 4,
        norm=random(hidden, dtype=dtype),
        norm_eps=1e-2,
        eps=1e-3,
        iterations=4,
    )
    outputs = random(tokens * 3, hidden, dtype=dtype)
    ids = random(tokens, 16).argsort(1)[:, :3].sort(1).values.int()
    mixture = Mixture(outputs, random(tokens, 3), ids, 16, random(tokens, hidden, dtype=dtype))
    return HiddenState(random(tokens, 4, hidden, dtype=dtype), mixture, random(tokens, 20)), gate


@pytest.mark.parametrize("gates", [24, 4])
def test_hyper_connections_are_close_to_float64(ops, device, dtype, gates):
    state, gate = random_state(device, dtype, 3, 300, gates)
    x, (joined, _, next_gates, *_) = ops.hyper_connect(state, gate)

    outputs, weights, _, shared = (item.double() for item in state.pending.operands())
    output = torch.einsum("tkh,tk->th", outputs.unflatten(0, (3, 3)), weights) + shared
    adding, flows = state.gates.double().split([4, 16], 1)
    expected = (
        flows.view(3, 4, 4).mT @ state.residual.double() + adding[..., None] * output[:, None]
    )
    assert relative_error(joined, expected) < TOLERANCE[dtype]

    flat = F.rms_norm(joined.double().flatten(1), (1200,), eps=gate.norm_eps)
    scales = gate.scales[[0] * 4 + [1, 1, 1, 1, *[2] * 16] * (gates > 4)]
    logits = flat @ gate.projection.double().T * scales + gate.bias
    read = torch.einsum("ts,tsh->th", logits[:, :4].sigmoid() + gate.eps, joined.double())
    assert relative_error(x, F.rms_norm(read, (300,), gate.norm.double(), 1e-2)) < TOLERANCE[dtype]
    if gates > 4:
        flows = logits[:, 8:].view(3, 4, 4).softmax(2) + gate.eps
        for axis in [1, *[2, 1] * (gate.iterations - 1)]:
            flows = flows / (flows.sum(axis, keepdim=True) + gate.eps)
        expected = torch.cat([2 * logits[:, 4:8].sigmoid(), flows.flatten(1)], 1)
        assert relative_error(next_gates, expected) < 3e-5


def test_a_tokens_hyper_connections_have_the_same_bits_alone_and_from_a_summed_mixture(
    ops, device, dtype
):
    state, gate = random_state(device, dtype, 300, 4096 if device == "cuda" else 300)
    x, after = ops.hyper_connect(state, gate)
    summed = state._replace(pending=ops.combine(state.pending))
    for rows in (slice(299, None), slice(5, 45)):
        own_x, own = ops.hyper_connect(
            HiddenState(*(item[rows].clone() for item in summed[:3])), gate
        )
        for found, expected in (
            (own_x, x),
            (own.residual, after.residual),
            (own.gates, after.gates),
        ):
            assert_same_bits(found, expected[rows])


def random_experts(device, dtype, tokens):
    blocks = torch.randint(256, (5, 2 * 40, 16, 16), dtype=torch.uint8, device=device)
    scales = torch.randint(119, 124, (5, 2 * 40, 16), dtype=torch.uint8, device=device)
    ids = torch.rand(tokens, 5).argsort()[:, :2].to(device, torch.int32)
    weight = Fp4Weight(Fp4Weight.laid_out(blocks), scales)
    return torch.randn(tokens, 512).to(device, dtype), weight, ids, dequantize_mxfp4(blocks, scales)


def test_fp4_experts_and_the_clamped_gate_are_close_to_float64(ops, device, dtype):
    x, weight, ids, exact = random_experts(device, dtype, 7)
    groups = ops.group(ids, 5)
    matrices = exact[ids.long()]
    expected = torch.einsum("tkwd,td->tkw", matrices, x.double()).flatten(0, 1)
    products = ops.expert_linear(x, weight, groups, None)
    assert relative_error(products, expected) < TOLERANCE[dtype]
    gate, up = products.double().chunk(2, 1)
    assert gate.max() > 0.5 > -0.5 > up.min()
    fused = ops.expert_linear(x, weight, groups, CLAMPED)
    expected = F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)
    assert relative_error(fused, expected) < TOLERANCE[dtype]
    assert relative_error(ops.activate(products, CLAMPED), expected) < TOLERANCE[dtype]


def test_an_fp4_expert_has_the_same_bits_for_any_number_of_tokens(ops, device, dtype):
    x, weight, ids, _ = random_experts(device, dtype, 400)
    whole = ops.expert_linear(x, weight, ops.group(ids, 5), CLAMPED)
    for tokens in (1, 9, 40, 90):
        found = ops.expert_linear(x[:tokens], weight, ops.group(ids[:tokens], 5), CLAMPED)
        assert_same_bits(found, whole[: 2 * tokens])


def test_the_routers_weights_are_close_for_chosen_and_for_hashed_experts(ops, device):
    logits = torch.randn(4, 10, device=device) * 3 + torch.tensor([[0], [-15], [-40], [30]]).to(
        device
    )
    routing = Routing(3, "sqrtsoftplus", normalize=True, scale=1.5)
    scores = F.softplus(logits.double()).sqrt()
    bias = torch.randn(10, device=device)
    table = torch.tensor([[7, 2, 4], [3, 3, 9], [0, 0, 0]], dtype=torch.int32, device=device)
    token_ids = torch.tensor([1, 0, 0, 2], dtype=torch.int32, device=device)
    for (weights, ids, _), picks in (
        (ops.route(logits, bias, routing), (scores + bias).topk(3).indices),
        (
            ops.route(logits, None, routing, HashRouting(table, token_ids)),
            table[token_ids].long(),
        ),
    ):
        own = scores.gather(1, picks)
        expected = torch.zeros_like(scores).scatter_add(1, picks, 1.5 * own / own.sum(1, True))
        found = torch.zeros_like(logits).scatter(1, ids.long(), weights)
        assert np.allclose(found.cpu(), expected.cpu(), rtol=1e-5, atol=0)
        assert all(len(set(row)) == 3 for row in ids.tolist())
