"""The indexer's choice of keys, and its LayerNorm."""

import pytest
import torch
import torch.nn.functional as F

from deepseek_det_kernels.compressed_format import (
    E2M1,
    PLACE_FIELDS,
    POSITION,
    TABLE_ROW,
    Entries,
    KeyRows,
    Places,
    Selection,
)
from deepseek_det_kernels.formats import IndexOperands

from ..helpers import assert_same_bits, relative_error
from .conftest import ACCELERATED, INTERPRETED, TOLERANCE

KEYS = 700 if INTERPRETED else 9000
TOP_K = 40 if INTERPRETED else 2048


class Case:
    def __init__(self, ops, device, dtype, lengths, heads=20, dim=24, rot_dim=8, integers=False):
        def random(*shape):
            x = torch.randn(shape, device=device)
            return (x.round() if integers else x).to(dtype)

        tokens = len(lengths)
        self.ops = ops
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.rows = torch.arange(tokens, dtype=torch.int32, device=device) % 2
        self.table = torch.randperm(2 * KEYS, device=device).int().view(2, KEYS)
        k_rot, k = random(2 * KEYS, 1, rot_dim + dim).split([rot_dim, dim], 2)
        queries = random(tokens, heads, dim), random(tokens, heads, rot_dim)
        self.index = IndexOperands(*queries, random(tokens, heads).float(), k, k_rot)

    def chosen(self, tokens=slice(None), width=KEYS):
        lengths = self.lengths[tokens]
        chosen = lengths.new_zeros(len(lengths), TOP_K)
        index = self.index.take(tokens)
        self.ops.choose_keys(index, self.table, self.rows[tokens], lengths, width, chosen)
        return [own[:length] for own, length in zip(chosen.tolist(), lengths.tolist(), strict=True)]

    def scores(self, token):
        """In float64, by slot, in the order of positions."""
        q, q_rot, weights, k, k_rot = (x.double() for x in self.index)
        slots = self.table[self.rows[token], : self.lengths[token]]
        products = k[slots, 0] @ q[token].T + k_rot[slots, 0] @ q_rot[token].T
        return dict(zip(slots.tolist(), (products.relu() @ weights[token]).tolist(), strict=True))


LENGTHS = [1, TOP_K, TOP_K + 1, KEYS, KEYS - 131, 3 * TOP_K]


def test_chosen_keys_are_close_to_float64s_best_and_in_order(ops, device, dtype):
    case = Case(ops, device, dtype, LENGTHS)
    for token, chosen in enumerate(case.chosen()):
        scores = case.scores(token)
        kept = set(chosen)
        assert len(kept) == min(TOP_K, LENGTHS[token])
        assert chosen == [slot for slot in scores if slot in kept]
        left = [score for slot, score in scores.items() if slot not in kept]
        assert min(map(scores.get, chosen)) > max(left, default=-1e9) - 1e-3


def test_close_scores_that_tie_go_to_the_earlier_position_and_nan_is_chosen(ops, device):
    case = Case(ops, device, torch.float32, LENGTHS, heads=1, dim=2, rot_dim=2, integers=True)
    for token, chosen in enumerate(case.chosen()):
        scores = case.scores(token)
        best = set(sorted(scores, key=scores.get, reverse=True)[:TOP_K])
        assert chosen == [slot for slot in scores if slot in best]
    spoilt = int(case.table[1, KEYS - 5])
    case.index.k_rot[spoilt] = torch.nan
    assert spoilt in case.chosen()[3]


@pytest.mark.slow
@pytest.mark.parametrize("device", [ACCELERATED])
@pytest.mark.parametrize("levels", [1, 3, 500, 2**32 - 1])
def test_close_and_tied_ranks_are_chosen_as_by_a_stable_sort(device, monkeypatch, levels):
    from deepseek_det_kernels.attention import choice

    if INTERPRETED:  # so that a row has many blocks
        monkeypatch.setattr(choice, "FEWEST_LANES", 32)
    width = choice.aligned_width(KEYS if INTERPRETED else 70001)
    for top_k in (TOP_K, TOP_K // 4):
        for tokens in (1, 5 if INTERPRETED else 300):
            ranks = 2**32 - 1 - torch.randint(levels, (tokens, width), device=device)
            ranks[1:2] = ranks[1:2].sort().values  # the best lie together
            lengths = torch.randint(top_k + 1, width, (tokens,), device=device).int()
            is_key = torch.arange(width, device=device) < lengths[:, None]
            best = (ranks * is_key).sort(descending=True, stable=True).indices[:, :top_k]
            chosen = lengths.new_zeros(tokens, top_k)
            choice.choose_best(ranks.int(), None, lengths, lengths, chosen)
            assert torch.equal(chosen, best.sort().values.int())


def test_a_token_chooses_the_same_keys_alone_and_in_a_batch(ops, device, dtype):
    case = Case(ops, device, dtype, LENGTHS * 3, heads=64, dim=64, rot_dim=64)
    alone = [case.chosen(slice(at, at + 1), width)[0] for at, width in enumerate(LENGTHS * 3)]
    assert alone == case.chosen()


@pytest.mark.slow
@pytest.mark.parametrize("device", [ACCELERATED])
def test_tokens_that_share_a_program_choose_among_close_scores_as_alone(ops, device, monkeypatch):
    """A large step's runs start anywhere, and its programs take up to four tokens of one."""
    from deepseek_det_kernels.attention import indexer
    from deepseek_det_kernels.compressed import indexer as entry_indexer

    lengths = [*LENGTHS, *LENGTHS[:0:-1]]
    case = Case(ops, device, torch.float16, lengths, heads=64, dim=64, rot_dim=64)
    case.rows = case.rows.new_tensor([0, 1, 0, 0, 0, 0, 0, 0, 0, 1, 1])
    places = case.rows.new_zeros(len(lengths), PLACE_FIELDS)
    places[:, TABLE_ROW] = case.rows
    places[:, POSITION] = case.lengths - 1
    codes = torch.randint(256, (2 * KEYS, 32), dtype=torch.uint8, device=device)
    keys = KeyRows(codes, None, codes[:, :2] % 4 + 125, E2M1)
    arguments = case.index.q, case.index.weights, Entries(1, keys, keys), Selection(TOP_K, 8, 6)

    def choices():
        found = ops.choose_entries(*arguments, Places(places, case.table, KEYS, True))
        entries = [own[:length].tolist() for own, length in zip(found.chosen, lengths, strict=True)]
        return case.chosen(), entries, found.candidates[case.lengths > 2 * TOP_K].tolist()

    alone = choices()
    for module in (indexer, entry_indexer):
        monkeypatch.setattr(module, "tokens_per_program", lambda *_: 4)
    assert choices() == alone


def rounded_by_definition(x, dtype):
    """Sylvester's matrix in float64, and torch's own e4m3."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < x.shape[2]:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]).double() / 2**0.5, matrix)
    turned = (x.cpu().double() @ matrix).to(dtype).float()
    scales = (turned.abs().amax(2, keepdim=True) / 448).log2().ceil().exp2()
    return (turned / scales).to(torch.float8_e4m3fn).float() * scales, turned


def test_rounding_is_close_to_its_definition_and_the_same_in_any_batch(ops, device, dtype):
    def whole(index, slots):
        keys = torch.cat([index.k_rot, index.k], 2)
        return torch.cat([torch.cat([index.q_rot, index.q], 2), keys[slots]], 1)

    index = Case(ops, device, dtype, [1] * 5, heads=11, dim=96, rot_dim=32).index
    slots = torch.tensor([9, 3, 4, 70, 1], dtype=torch.int32, device=device)
    k_rot, k = torch.cat([index.k_rot, index.k], 2).split([32, 96], 2)
    last = IndexOperands(index.q[4:].clone(), index.q_rot[4:].clone(), index.weights[4:], k, k_rot)
    expected, unrounded = rounded_by_definition(whole(index, slots), dtype)
    ops.round_index(index, slots)
    ops.round_index(last, slots[4:].clone())
    found = whole(index, slots)
    assert (found.cpu().float() == expected).float().mean() > 0.999
    assert relative_error(found.cpu(), unrounded) > 1e-2
    assert_same_bits(whole(last, slots[4:]), found[4:])
    assert_same_bits(index.k[10:70], k[10:70])


@pytest.mark.parametrize("width", [28, 128])
def test_layer_norm_is_close_to_float64_and_the_same_in_any_batch(ops, device, dtype, width):
    x = (torch.randn(37, width, device=device) + 2).to(dtype)
    weight, bias = torch.randn(2, width, device=device)
    found = ops.layer_norm(x, weight, bias, 1e-6)
    expected = F.layer_norm(x.double(), [width], weight.double(), bias.double(), 1e-6)
    assert relative_error(found, expected) < TOLERANCE[dtype]
    assert_same_bits(ops.layer_norm(x[5:6], weight, bias, 1e-6), found[5:6])
