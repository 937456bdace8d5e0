"""An answer's text, from updates that the tests make up. See also `test_laws.py`."""

import base64
import math
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepseek_det.generation.native_reply import as_plain, generate_answer
from deepseek_det.generation.native_request import generate_samples
from deepseek_det.generation.request_output import RequestOutput, Update
from deepseek_det.sampling.params import TokenLogprobs
from deepseek_det.scheduler.request import OutputDelta


@pytest.fixture(scope="module")
def answering(make_builder):
    def make(sampling, **fields):
        builder = make_builder(enable_return_routed_experts=True)
        body = {"input_ids": [2, 3, 4], "sampling_params": sampling, **fields}
        return RequestOutput(*generate_samples(builder, body), 0, builder.tokenizer)

    return make


@pytest.fixture(scope="module")
def as_dict(make_builder):
    ready = make_builder().ready
    return lambda output: as_plain(generate_answer(Update(output), ready))


WORDS = st.text("ab中🙂", min_size=1, max_size=3)


@settings(max_examples=200)
@given(
    st.text("ab中🙂", min_size=1, max_size=12),
    st.lists(WORDS, min_size=1, max_size=3),
    st.booleans(),
    st.integers(1, 9),
)
def test_an_answer_ends_at_its_first_stop_string_however_updates_are_grouped(
    answering, as_dict, tokenizer, text, stops, keep, group
):
    tokens = tokenizer.encode(text, False)
    answer = answering({"stop": stops, "no_stop_trim": keep}, return_logprob=True)
    seen = []
    for start in range(0, len(tokens), group):
        if not answer.finish_reason:
            some = tokens[start : start + group]
            finish = "length" if start + group >= len(tokens) else None
            answer.apply(
                OutputDelta(
                    0, some, [TokenLogprobs(-1.0, token, [], []) for token in some], finish=finish
                )
            )
            seen.append(answer.text)
    end = next((end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))), None)
    result = as_dict(answer)
    if end is None:
        assert (result["text"], answer.finish_reason) == (
            text,
            {"type": "length", "length": len(tokens)},
        )
    else:
        matched = max((stop for stop in stops if text[:end].endswith(stop)), key=len)
        assert result["text"] == text[: end if keep else end - len(matched)]
        assert answer.finish_reason == {"type": "stop", "matched": matched}
    assert result["output_ids"] == tokenizer.encode(text[:end], False)
    assert [entry[1] for entry in result["meta_info"]["output_token_logprobs"]] == result[
        "output_ids"
    ]
    assert all(result["text"].startswith(partial) for partial in seen)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("keep", "expected"), [(False, " w300"), (True, " w300 w301")])
def test_a_stop_token_is_in_the_ids_and_in_the_text_only_on_request(
    answering, stream, keep, expected
):
    answer = answering({"stop_token_ids": [301], "no_stop_trim": keep}, stream=stream)
    answer.apply(OutputDelta(0, [300, 301], finish="stop"))
    assert (answer.text, answer.token_ids, answer.finish_reason["matched"]) == (
        expected,
        [300, 301],
        301,
    )


def test_log_prob_lists_have_sglangs_shape(answering, as_dict):
    fields = {
        "logprob_start_len": 1,
        "top_logprobs_num": 1,
        "token_ids_logprob": [1],
        "return_text_in_logprobs": True,
    }
    answer = answering({}, return_logprob=True, **fields)
    output = TokenLogprobs(-1.0, 300, [(-0.5, 301)], [(-math.inf, 1)])
    prompt = TokenLogprobs(-2.0, 4, [(-0.25, 302)], [(-9.0, 1)])
    answer.apply(OutputDelta(0, [300], [output], [prompt], finish="length"))
    lists = {
        key: value
        for key, value in as_dict(answer)["meta_info"].items()
        if key.endswith("logprobs")
    }
    assert lists == {
        "input_token_logprobs": [[None, 3, '"'], [-2.0, 4, "#"]],
        "input_top_logprobs": [None, [[-0.25, 302, " w302"]]],
        "input_token_ids_logprobs": [None, [[-9.0, 1, "<eos>"]]],
        "output_token_logprobs": [[-1.0, 300, " w300"]],
        "output_top_logprobs": [[[-0.5, 301, " w301"]]],
        "output_token_ids_logprobs": [[[None, 1, "<eos>"]]],
    }


def test_routed_experts_leave_out_what_the_core_computed_past_a_stop_string(answering, as_dict):
    answer = answering({"stop": "w301"}, return_routed_experts=True, routed_experts_start_len=1)
    answer.apply(OutputDelta(0, [300, 301, 302], routed_experts=list(range(5 * 6))))
    assert array(
        "i", base64.b64decode(as_dict(answer)["meta_info"]["routed_experts"])
    ).tolist() == list(range(6, 24))


def test_a_snapshot_stays_as_it_was(answering, as_dict):
    answer = answering({"stop": "never"}, stream=True, return_logprob=True, logprob_start_len=1)
    scores = [TokenLogprobs(-1.0, token, [], []) for token in (4, 300, 301)]
    answer.apply(OutputDelta(0, [300], scores[1:2], scores[:1]))
    snapshot = answer.snapshot()
    before = as_dict(snapshot)
    answer.apply(OutputDelta(0, [301], scores[2:], finish="length"))
    after = as_dict(answer)
    assert as_dict(snapshot) == before
    assert (before["text"], after["text"]) == (" w300", " w300 w301")


@pytest.mark.parametrize(
    ("least", "tokens", "text"),
    [(0, 2, ""), (1, 2, ""), (2, 5, "abx"), (4, 5, "abx"), (5, 6, "abxabx")],
)
def test_no_stop_string_ends_within_min_new_tokens(answering, tokenizer, least, tokens, text):
    answer = answering({"stop": "ab", "min_new_tokens": least})
    answer.apply(OutputDelta(0, tokenizer.encode("abxabx", False), finish="length"))
    assert (len(answer.token_ids), answer.text) == (tokens, text)
