import pytest
import torch
import torch.nn.functional as F

from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.formats import LEAVES, SWIGLU, Mixture, Routing
from deepseek_det_kernels.gemm import tiles
from deepseek_det_kernels.launch import chip_of

from ..helpers import assert_same_bits, relative_error
from .conftest import ACCELERATED, TOLERANCE

ROUTERS = {
    "greedy": (64, Routing(6, shared=2)),
    "group_limited_greedy": (160, Routing(6, groups=8, kept_groups=3, scale=16.0, shared=2)),
    "noaux_tc": (60, Routing(8, "sigmoid", 6, 4, 2, normalize=True, scale=2.5, shared=1)),
}


def route_one(logits, bias, routing):
    scores = (
        logits.double().softmax(0) if routing.scoring == "softmax" else logits.double().sigmoid()
    ).tolist()
    choice = [score + shift for score, shift in zip(scores, bias.tolist(), strict=True)]
    size = len(scores) // routing.groups
    groups = [range(start, start + size) for start in range(0, len(scores), size)]
    groups.sort(
        key=lambda group: (
            -sum(sorted(choice[expert] for expert in group)[-routing.group_scored_by :])
        )
    )
    ids = sorted(
        sorted(expert for group in groups[: routing.kept_groups] for expert in group),
        key=lambda e: -choice[e],
    )
    ranked = ids[: routing.top_k]
    ids = sorted(ranked)
    total = sum(scores[expert] for expert in ids) if routing.normalize else 1
    weights = [scores[expert] / total * routing.scale for expert in ids]
    shared = list(range(len(scores), len(scores) + routing.shared))
    return weights + [1] * routing.shared, ids + shared, ranked


@pytest.mark.parametrize("name", ROUTERS)
def test_routing_is_close_to_float64_and_ties_go_to_lower_ids(ops, device, name):
    experts, routing = ROUTERS[name]
    logits = torch.randn(9, experts, device=device)
    bias = torch.zeros(experts, device=device)
    logits[1] = logits[1].round()
    logits[0] = 0
    logits[2, :2] = torch.tensor([9.0, 9.001])  # one number in bfloat16
    if name == "noaux_tc":
        bias = torch.randint(-1, 1, (experts,), device=device) * 0.37
    weights, ids, ranked = ops.route(logits, bias if name == "noaux_tc" else None, routing)
    expected_weights, expected_ids, expected_ranked = zip(
        *(route_one(row, bias, routing) for row in logits), strict=True
    )
    assert ids.tolist() == list(expected_ids)
    assert ranked.tolist() == list(expected_ranked)
    assert relative_error(weights, torch.tensor(expected_weights)) < 1e-6
    assert_same_bits(
        ops.route(logits[5:6], bias if name == "noaux_tc" else None, routing)[0], weights[5:6]
    )


@pytest.mark.parametrize("name", ROUTERS)
def test_nan_logits_still_close_on_distinct_valid_experts(ops, device, name):
    experts, routing = ROUTERS[name]
    (ids,) = ops.route(torch.full((1, experts), torch.nan, device=device), None, routing)[
        1
    ].tolist()
    assert len(set(ids)) == len(ids) and set(ids) <= set(range(experts + routing.shared))


class Experts:
    def __init__(self, tokens, hidden, width, dtype, device):
        self.x = torch.randn(tokens, hidden, device=device).to(dtype)
        self.gate_up = (torch.randn(7, 2 * width, hidden, device=device) * hidden**-0.5).to(dtype)
        self.down = (torch.randn(7, hidden, width, device=device) * width**-0.5).to(dtype)
        # Expert 6 gets no token.
        self.ids = torch.rand(tokens, 6, device=device).argsort(1)[:, :3].int()
        self.weights = torch.rand(tokens, 3, device=device)

    def run(self, ops, tokens, **options):
        groups = ops.group(self.ids[-tokens:].clone(), 7)
        inner = ops.expert_linear(self.x[-tokens:], self.gate_up, groups, SWIGLU, **options)
        outputs = ops.expert_linear(inner, self.down, groups, **options)
        return ops.combine(Mixture(outputs, self.weights[-tokens:].clone())), inner

    def expected(self):
        gate, up = torch.einsum(
            "td,tkwd->tkw", self.x.double(), self.gate_up.double()[self.ids]
        ).chunk(2, 2)
        outputs = torch.einsum("tkw,tkdw->tkd", F.silu(gate) * up, self.down.double()[self.ids])
        return (outputs * self.weights[..., None]).sum(1)


@pytest.mark.parametrize("tokens", [1, 45])
def test_experts_are_close_to_float64(ops, device, dtype, tokens):
    case = Experts(tokens, 72, 40, dtype, device)
    assert relative_error(case.run(ops, tokens)[0], case.expected()) < TOLERANCE[dtype]


@pytest.mark.parametrize("device", [ACCELERATED])
@pytest.mark.parametrize("tokens", [1, 2, 300])
def test_persistent_programs_are_close_to_float64(ops, device, tokens):
    """Widths that end inside a tile, and blocks that are full,
    nearly empty, and fewer than the programs.
    """
    case = Experts(tokens, 320, 192, torch.float16, device)
    tile = tiles.EXPERTS[-1][1]
    if device == "cuda":
        tile = tiles.fitted(tile, 2, chip_of(case.x.device))
    assert (
        relative_error(case.run(ops, tokens, tile=tile)[0], case.expected())
        < TOLERANCE[torch.float16]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("hidden, width", [(64, 64), (576, 192)])
def test_every_expert_tile_gives_the_same_bits(hidden, width):
    """So many tokens that a persistent program walks several tiles."""
    case = Experts(9000, hidden, width, torch.bfloat16, "cuda")
    ops = pick_ops("cuda", deterministic=True)
    first, *others = (
        case.run(ops, 9000, tile=tiles.fitted(t, 2, chip_of(case.x.device)))
        for _, t in tiles.EXPERTS
    )
    for result in others:
        assert_same_bits(
            torch.cat([part.flatten() for part in result]),
            torch.cat([part.flatten() for part in first]),
        )


def random_mixture(device, dtype, experts):
    """Five routed picks and two shared parts. The first token's routed picks are neighbours."""
    tokens, width = 4, 1100
    routed = torch.rand(tokens, experts).argsort(1)[:, :5].sort(1).values
    routed[0] = torch.arange(5)
    ids = torch.cat([routed, torch.arange(experts, experts + 2).expand(tokens, 2)], 1).int()
    weights = F.pad(torch.rand(tokens, 5), (0, 2), value=1.0)
    outputs = torch.randn(tokens, 7, width)
    outputs[..., 0] = -0.0
    outputs[..., 1] *= 1e-7  # so that products underflow in float16
    return Mixture(
        outputs.flatten(0, 1).to(device, dtype), weights.to(device), ids.to(device), experts
    )


@pytest.mark.parametrize("experts", [12, 64])
def test_a_sum_over_picks_rounds_each_leaf(ops, device, dtype, experts):
    mixture = random_mixture(device, dtype, experts)
    outputs = mixture.outputs.unflatten(0, mixture.ids.shape).float()
    expected = []
    for rows, weights, ids in zip(outputs, mixture.weights, mixture.ids.tolist(), strict=True):
        leaves = {}
        for row, weight, expert in zip(rows, weights, ids, strict=True):
            leaf = expert * LEAVES // experts if expert < experts else f"shared {expert}"
            leaves[leaf] = leaves.get(leaf, 0) + row * weight
        expected.append(sum(leaf.to(dtype).float() for leaf in leaves.values()).to(dtype))
    assert_same_bits(ops.combine(mixture), torch.stack(expected))
    assert not torch.equal(ops.combine(mixture._replace(ids=None)), torch.stack(expected))


@pytest.mark.parametrize(("experts", "groups"), [(12, 4), (64, 8)])
def test_expert_groups_sums_add_up_to_the_same_bits(ops, device, dtype, experts, groups):
    """A group's rows for the others' picks are unwritten, and may hold anything."""
    mixture = random_mixture(device, dtype, experts)
    tokens = len(mixture.ids)
    owners = mixture.ids.flatten() // (experts // groups)
    rows = []
    for group, leaves in enumerate(torch.arange(LEAVES).chunk(groups)):
        own = mixture.outputs.masked_fill(owners[:, None] != group, torch.nan)
        sums = ops.combine(mixture._replace(outputs=own), range(leaves[0], leaves[-1] + 1))
        rows.append(sums.unflatten(0, (tokens, -1)))
    rows.append(mixture.outputs.unflatten(0, (tokens, -1))[:, 5:])
    at_home = Mixture(
        torch.cat(rows, 1).flatten(0, 1), mixture.weights.new_ones(tokens, LEAVES + 2)
    )
    assert_same_bits(ops.combine(at_home), ops.combine(mixture))


@pytest.mark.parametrize("device", [ACCELERATED])
def test_a_sum_left_to_the_norm_closes_with_the_same_bits(ops, device, dtype):
    mixture = random_mixture(device, dtype, 12)
    residual = torch.randn_like(ops.combine(mixture))
    fused, apart = (
        ops.add_rms_norm(x, residual, residual[0], 1e-6) for x in (mixture, ops.combine(mixture))
    )
    assert_same_bits(torch.stack(fused), torch.stack(apart))


def test_a_token_has_the_same_bits_in_any_batch_and_as_in_a_dense_layer(ops, device, dtype):
    case = Experts(1500, 512, 176, dtype, device)
    whole, inner = case.run(ops, 1500)
    for tokens in (1, 2, 32, 33, 100, 200):
        assert_same_bits(case.run(ops, tokens)[0], whole[-tokens:])
    tokens, ranks = (case.ids == 2).nonzero().T
    assert_same_bits(
        ops.activate(ops.linear(case.x[tokens], case.gate_up[2])), inner[3 * tokens + ranks]
    )
