"""DSpark's drafts: what they are drawn from, how many are kept, and the flags that ask for them."""

import numpy as np
import pytest
import torch

from deepseek_det.errors import StartupError
from deepseek_det.layers.dspark import DsparkDecoder
from deepseek_det.runner import block_draws
from deepseek_det.speculation.dspark import StepCost, draft_counts

from ..engine.driver import Bench, run
from ..helpers import make_request, random_prompt, relative_error
from ..models.v4_shapes import V4_DSPARK
from .drafters import set_lengths
from .v4_references import ReferenceV4Dspark


def test_drafts_are_kept_while_they_pay_for_the_experts_that_they_read():
    confidences = np.array([[0.9, 0.8, 0.3, 0.9], [0.2, 0.9, 0.9, 0.9], [np.nan, 1, 1, 1]])
    room = np.array([4, 4, 4])
    costly = StepCost(fixed_bytes=10, expert_bytes=290, missed_share=63 / 64)
    assert draft_counts(confidences, room, costly).tolist() == [2, 0, 0]
    free = costly._replace(expert_bytes=0)
    assert draft_counts(confidences, room, free).tolist() == [4, 4, 0]
    assert draft_counts(confidences, np.array([1, 0, 4]), free).tolist() == [1, 0, 0]


def test_a_drafter_with_the_served_logits_is_always_right(checkpoint, device):
    """With heads of zeros both draw from the noise alone, so this checks every guess's noise."""
    bench = Bench(checkpoint("v41"), device, speculative_algorithm="DSPARK")
    bench.model.decoder.head.zero_()
    bench.model.draft.decoder.markov_head.zero_()
    requests = [
        make_request(seed, random_prompt(9 + 40 * seed), 20, temperature=1.0, seed=seed)
        for seed in range(3)
    ]
    core = bench.core()
    set_lengths(core, lambda: 5)
    core.pipeline.speculator.drafter._cost = StepCost(1, 0, 0.5)
    for number, outcome in run(core, requests).items():
        assert outcome == bench.alone(requests[number])
        assert outcome.accepted == outcome.proposed >= 12


@pytest.mark.parametrize(("name", "changes"), [("v41", {}), ("v4", V4_DSPARK)], ids=["v41", "v4"])
def test_a_block_does_not_depend_on_chunks_cones_or_earlier_drafts(checkpoint, name, changes):
    """Its keys are stored by the served model's steps, whichever tokens those hold."""
    bench = Bench(checkpoint(name, **changes), "cpu", speculative_algorithm="DSPARK")
    request = make_request(1, random_prompt(70), 5, temperature=1.0)
    answer = bench.alone(request).tokens

    def blocks(request, **flags):
        core = bench.core(**flags)
        set_lengths(core, lambda: 5)
        drafter = core.pipeline.speculator.drafter
        drafter._cost = StepCost(1, 0, 0.5)
        seen = {}

        def guess(draft, rows, room, original=drafter.guess):
            token_ids, confidences = original(draft, rows, room)
            seen[int(drafter.table.length[rows[0]])] = token_ids[0, 0], confidences[0, 0]
            return token_ids, confidences

        drafter.guess = guess
        run(core, [request])
        return seen

    scored = {"temperature": 1.0, "return_logprob": True, "logprob_start": 0}
    expected = blocks(make_request(2, request.prompt + answer[:1], 4, **scored))
    found = blocks(request, chunked_prefill_size=16)
    assert len(expected) >= 2 and expected.items() <= found.items()


def test_v4s_block_is_that_of_a_reference(checkpoint, tmp_path, monkeypatch):
    """The short prompt lies within the window, and the long one is cut and far past it."""
    folder = checkpoint("v4", **V4_DSPARK)
    reference = ReferenceV4Dspark(folder, tmp_path, V4_DSPARK["dspark_target_layer_ids"])
    core = Bench(folder, "cpu", dtype="float32", speculative_algorithm="DSPARK").core(
        chunked_prefill_size=16
    )
    set_lengths(core, lambda: 5)
    drafter = core.pipeline.speculator.drafter
    drawn_from = []
    lengths = []

    def draw(model, history, logits, columns, original=block_draws.plain_draw):
        drawn_from.append(logits.clone())
        return original(model, history, logits, columns)

    def guess(draft, rows, room, original=drafter.guess):
        token_ids, confidences = original(draft, rows, room)
        lengths.append(int(drafter.table.length[rows[0]]))
        expected = reference.block(drafter.table.tokens[rows[0], : lengths[-1]].tolist())
        assert token_ids[0].tolist() == expected.token_ids
        assert relative_error(torch.cat(drawn_from[-5:]), expected.logits) < 1e-4
        assert np.allclose(confidences[0], expected.confidences, atol=1e-4)
        return token_ids, confidences

    monkeypatch.setattr(block_draws, "plain_draw", draw)
    drafter.guess = guess
    for length in (4, 45):
        run(core, [make_request(length, random_prompt(length), 9)])
    assert min(lengths) < 11 and max(lengths) > 48


def test_the_confidence_head_reads_the_hidden_state_and_the_token_before(checkpoint):
    model = Bench(checkpoint("v41"), "cpu", dtype="float32", speculative_algorithm="DSPARK").model
    decoder = model.draft.decoder
    assert isinstance(decoder, DsparkDecoder)
    hidden = torch.randn(3, 96)
    token_ids = torch.tensor([4, 0, 4])
    on_hidden, on_token = decoder.confidence_head[0].split([96, 24])
    expected = (hidden @ on_hidden + decoder.markov_embedding[token_ids] @ on_token).sigmoid()
    assert torch.allclose(decoder.confidences(model.ops, hidden, token_ids), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("v41", {"speculative_algorithm": "EAGLE"}, "no MTP layer .* use DSPARK"),
        ("v4", {"speculative_algorithm": "DSPARK"}, "no DSpark layers"),
        ("v41", {"speculative_dspark_block_size": 3}, "needs --speculative-algorithm DSPARK"),
        (
            "v41",
            {"speculative_algorithm": "DSPARK", "speculative_dspark_block_size": 6},
            "guesses 5 tokens, and 6 were asked for",
        ),
    ],
)
def test_flags_that_do_not_suit_the_checkpoint_are_refused(checkpoint, name, flags, message):
    with pytest.raises(StartupError, match=message):
        Bench(checkpoint(name), "cpu", **flags)
