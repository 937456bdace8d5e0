from collections import Counter

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from deepseek_det_kernels.context_hash import context_hash
from deepseek_det_kernels.cpu.sampling.filters import cutoffs
from deepseek_det_kernels.cpu.sampling.gumbel import gumbel, philox
from deepseek_det_kernels.formats import (
    IN_FLIGHT,
    Contexts,
    Cutoffs,
    DrawSettings,
    Filters,
    History,
    Penalties,
    StepTokens,
)
from deepseek_det_kernels.sampling import gumbel as kernel

from ..helpers import reference_context_hash
from .conftest import ACCELERATED, INTERPRETED

EXTREME_BITS = np.array(
    [0, 1, 255, 2**27 - 1, 2**27 + 999, 2**31, 2**32 - 2**12, 2**32 - 1], np.uint32
)


def draws(rows, device, seed=7, scale=1.0, greedy=0, index=0):
    def column(value, dtype):
        return torch.full((rows,), value, dtype=dtype, device=device)

    hashes = torch.arange(rows, device=device) - (5 << 32)
    return DrawSettings(
        column(scale, torch.float32),
        column(greedy, torch.int32),
        column(seed, torch.int64),
        hashes,
        column(index, torch.int32),
    )


def test_philox_gives_its_published_answers():
    # The known-answer vectors of Random123, by the generator's authors.
    assert philox(0, np.array([0]), 0, 0).tolist() == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]
    words = philox(0x299F31D0A4093822, np.array([0x243F6A88]), 0x85A308D3, 0x13198A2E, 0x03707344)
    assert words.tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]


@pytest.mark.parametrize("seed", [0, -5, 2**63 - 1])
def test_draws_are_close_enough_to_float64_to_pick_the_same_tokens(ops, device, seed):
    logits = torch.randn(12, 5003)
    uniforms = (
        np.stack(
            [philox(seed, np.arange(1251), row, 3, 2**32 - 5)[:5003] + 0.5 for row in range(12)]
        )
        / 2**32
    )
    expected = (logits.double().numpy() * 0.5 - np.log(-np.log(1 - uniforms))).argmax(1)
    assert (
        ops.draw(logits.to(device), draws(12, device, seed, 0.5, index=3)).tolist()
        == expected.tolist()
    )


@pytest.mark.parametrize("lead", [0, 1])
def test_a_context_has_a_close_hash_however_much_of_it_the_host_knows(ops, device, lead):
    tokens = torch.randint(160000, (300,), dtype=torch.int32)
    table = torch.randperm(600, dtype=torch.int32).view(2, 300)
    by_slot = torch.zeros(600, dtype=torch.int32)
    by_slot[table[1, : 300 - lead]] = tokens[lead:]
    known = [1, 171, 172, 299, 300]
    hashes = torch.tensor([context_hash(tokens[:length].numpy()) for length in known])
    ones = torch.ones(len(known), dtype=torch.int32)
    contexts = hashes, ones * torch.tensor(known).int(), ones * 300, ones
    found = ops.hash_contexts(
        Contexts(*(column.to(device) for column in contexts)),
        History(table.to(device), by_slot.to(device), None, lead),
    )
    assert {value % 2**64 for value in found.tolist()} == {reference_context_hash(tokens.tolist())}


@pytest.mark.parametrize("lead", [0, 1])
def test_entered_tokens_are_close_to_what_was_known_or_drawn(ops, device, lead):
    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    drawn = integers([0, 0, 0], [10, 11, 12], [20, 21, 22])
    history = History(drawn.new_zeros(3, 16), drawn.new_zeros(9), drawn, lead)
    columns = (IN_FLIGHT, 7, IN_FLIGHT), (4, 8, 9), (3, 8, 5), (1, 2, 2)
    tokens = StepTokens(*(integers(*column) for column in columns))
    ops.enter_tokens(tokens, history)
    expected = [11 + lead, 7, 20 + lead]
    assert tokens.ids.tolist() == expected
    assert history.tokens_at(tokens.table_rows, tokens.positions + lead).tolist() == expected


@pytest.mark.parametrize("lead", [0, 1])
def test_penalties_are_close_to_the_formula_to_the_bit_alone_and_in_a_batch(ops, device, lead):
    """The outputs are empty, short, and longer than two of the kernel's blocks."""
    length = 4500
    tokens = torch.randint(900, (2, length), dtype=torch.int32)
    table = torch.randperm(2 * length, dtype=torch.int32).view(2, length)
    by_slot = torch.zeros(2 * length, dtype=torch.int32)
    by_slot[table[:, : length - lead]] = tokens[:, lead:]
    history = History(table.to(device), by_slot.to(device), None, lead)
    rows = [
        (1, 9, 0, 1.0, 1.0, 2.0),
        (0, 5, 6, 0.7, -0.3, 1.3),
        (1, 3, length, 0.11, 0.4, 0.77),
        (1, 40, 2088, -0.2, 0.0, 1.0),
    ]
    logits = torch.randn(len(rows), 1003)
    expected = logits.numpy().copy()
    for own, (table_row, start, stop, *settings) in zip(expected, rows, strict=True):
        frequency, presence, repetition = np.float32(settings)
        for token, count in Counter(tokens[table_row, start:stop].tolist()).items():
            lowered = own[token] - frequency * np.float32(count) - presence
            own[token] = lowered / repetition if lowered > 0 else lowered * repetition
    columns = [torch.tensor(column, device=device) for column in zip(*rows, strict=True)]
    columns[:3] = [column.int() for column in columns[:3]]
    for which in (slice(None), slice(2, 3)):
        found = logits[which].to(device, copy=True)
        ops.penalize(found, Penalties(*(column[which] for column in columns)), history)
        assert found.cpu().numpy().tobytes() == expected[which].tobytes()


def test_contexts_that_defeat_simple_hashes_have_hashes_of_their_own():
    thue_morse = np.array([bin(index).count("1") % 2 for index in range(2048)])
    contexts = [thue_morse, 1 - thue_morse, *(np.zeros(length, int) for length in range(1, 99))]
    contexts += [np.array([first, second]) for first in range(1, 99) for second in range(99)]
    assert len(set(map(context_hash, contexts))) == len(contexts)


@triton.jit
def _noise_kernel(bits_ptr, out_ptr):
    tl.store(
        out_ptr + tl.arange(0, 8), kernel.gumbel(tl.load(bits_ptr + tl.arange(0, 8)).to(tl.uint32))
    )


def test_noise_is_finite_and_close_at_the_extremes(ops, device):
    noise = gumbel(EXTREME_BITS).to(device)
    if ops.draw is kernel.draw:
        _noise_kernel[(1,)](torch.from_numpy(EXTREME_BITS.astype(np.int64)).to(device), noise)
    expected = -np.log(-np.log(1 - (EXTREME_BITS + 0.5) / 2**32))
    assert noise.isfinite().all()
    assert np.abs(noise.cpu().numpy() - expected)[:-1].max() < 1e-4
    assert noise[0] > 22  # 24 bits would stop at 17.3


def test_ties_cutoffs_and_broken_rows_close_as_documented(ops, device):
    logits = torch.zeros(5, 4500, device=device)
    logits[0, [4400, 70]] = 2
    logits[1, 3000] = torch.nan
    logits[2, 9] = torch.inf
    logits[3] = -torch.inf
    logits[4, :4499] = -torch.inf
    assert ops.draw(logits, draws(5, device, greedy=1)).tolist() == [70, -1, -1, -1, 4499]
    assert ops.draw(logits, draws(5, device)).tolist()[1:] == [-1, -1, -1, 4499]
    cutoffs = Cutoffs(
        torch.zeros(24, device=device), torch.ones(24, dtype=torch.int32, device=device)
    )
    assert set(
        ops.draw(logits[:1].repeat(24, 1), draws(24, device, scale=0.01), cutoffs).tolist()
    ) == {0, 1, 70, 4400}


def test_frequencies_match_probabilities_with_a_long_tail(ops, device):
    probabilities = torch.cat([torch.tensor([0.6, 0.25, 0.1]), torch.full((2000,), 0.05 / 2000)])
    tokens = ops.draw(probabilities.log().repeat(4000, 1).to(device), draws(4000, device))
    counts = tokens.clamp(max=3).bincount().cpu()
    expected = 4000 * torch.tensor([0.6, 0.25, 0.1, 0.05])
    # chi-squared, 3 degrees of freedom, p = 0.001.
    assert ((counts - expected) ** 2 / expected).sum() < 16.3
    assert len(tokens[tokens >= 3].unique()) > 150


@pytest.mark.parametrize("device", [ACCELERATED])
@pytest.mark.parametrize(
    "top_k, top_p, min_p",
    [(1, 1, 0), (5, 1, 0), (2**30, 0.6, 0), (2**30, 1e-9, 0), (2**30, 1, 0.3), (40, 0.9, 0.01)],
)
def test_redraws_close_on_the_tokens_that_a_sort_keeps(
    ops, device, monkeypatch, top_k, top_p, min_p
):
    if INTERPRETED:
        monkeypatch.setattr("deepseek_det_kernels.sampling.rejection.CHUNK", 128)
    rows, width = (12, 300) if INTERPRETED else (512, 102401)
    torch.manual_seed(1)  # with so few rows, some seeds give no draw that must be made again
    logits = 2 * torch.randn(rows, width, device=device)
    logits[::2] = logits[::2].round()  # ties, and both zeros
    logits[1, 3:] = -torch.inf
    settings = draws(rows, device, scale=1 / 0.7)
    ones = torch.ones(rows, device=device)
    filters = Filters((ones * top_k).int(), ones * top_p, ones * min_p)
    expected = ops.draw(logits, settings, cutoffs(logits, settings.scales, *filters))
    found = ops.draw(logits, settings)
    assert found.tolist() != expected.tolist()
    ops.redraw(logits, settings, filters, found)
    assert found.tolist() == expected.tolist()
