"""An answer's text, from updates that the tests make up. `test_laws.py` has its properties."""

import base64
import math
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepseek_det.generation.request_output import RequestOutput
from deepseek_det.sampling.params import TokenLogprobs
from deepseek_det.scheduler.request import OutputDelta


@pytest.fixture(scope="module")
def answering(make_parser):
    def make(sampling, **fields):
        parser = make_parser(enable_return_routed_experts=True)
        (request,), *_ = parser.parse(
            {"input_ids": [2, 3, 4], "sampling_params": sampling, **fields}
        )
        return RequestOutput(request, 0, parser.ready, parser.tokenizer)

    return make


WORDS = st.text("ab中🙂", min_size=1, max_size=3)


@settings(max_examples=200)
@given(
    st.text("ab中🙂", min_size=1, max_size=12),
    st.lists(WORDS, min_size=1, max_size=3),
    st.booleans(),
    st.integers(1, 9),
)
def test_an_answer_ends_at_its_first_stop_string_however_updates_are_grouped(
    answering, tokenizer, text, stops, keep, group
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
    result = answer.as_dict()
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


def test_log_prob_lists_have_sglangs_shape(answering):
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
        for key, value in answer.as_dict()["meta_info"].items()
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


def test_routed_experts_leave_out_what_the_core_computed_past_a_stop_string(answering):
    answer = answering({"stop": "w301"}, return_routed_experts=True, routed_experts_start_len=1)
    answer.apply(OutputDelta(0, [300, 301, 302], routed_experts=list(range(5 * 6))))
    assert array(
        "i", base64.b64decode(answer.as_dict()["meta_info"]["routed_experts"])
    ).tolist() == list(range(6, 24))


def test_a_snapshot_stays_as_it_was_and_the_prompts_table_is_built_once(answering):
    answer = answering({"stop": "never"}, stream=True, return_logprob=True, logprob_start_len=1)
    scores = [TokenLogprobs(-1.0, token, [], []) for token in (4, 300, 301)]
    answer.apply(OutputDelta(0, [300], scores[1:2], scores[:1]))
    snapshot = answer.snapshot()
    before = snapshot.as_dict()
    answer.apply(OutputDelta(0, [301], scores[2:], finish="length"))
    after = answer.as_dict()
    assert snapshot.as_dict() == before
    assert (before["text"], after["text"]) == (" w300", " w300 w301")
    assert after["meta_info"]["input_token_logprobs"] is before["meta_info"]["input_token_logprobs"]
