"""An answer's text, from updates that the tests make up."""

import base64
import math
from array import array

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from deepseek_det.frontend.detokenizer import MOST_OPEN, Detokenizer, whole_text
from deepseek_det.frontend.reasoning import split_reasoning, starts_in_reasoning
from deepseek_det.frontend.request_output import RequestOutput
from deepseek_det.frontend.tokenizer import Tokenizer
from deepseek_det.sampling.params import TokenLogprobs
from deepseek_det.scheduler.request import OutputDelta


def saved(folder, words, decoder):
    backend = tokenizers.Tokenizer(
        models.BPE({word: index for index, word in enumerate(["<s>", *words])}, [])
    )
    backend.decoder = decoder
    backend.add_special_tokens(["<s>"])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def straddling(tmp_path_factory):
    """Byte-level tokens that end one character and start the next: 中 is ä¸Ń in that alphabet."""
    words = ["ä", "¸Ńä", "¸Ń", "¸", "Ń", "a", "Ġb", "ÿ", "aä"]
    return saved(tmp_path_factory.mktemp("straddling"), words, decoders.ByteLevel())


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """As Llama 2's: it drops a leading space, and one bad byte spoils its whole run."""
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    words = ["<0xE4>", "<0xB8>", "<0xAD>", "<0x0A>", "<0xFF>", "▁", "▁b", "a", "c"]
    return saved(tmp_path_factory.mktemp("fallback"), words, decoders.Sequence(steps))


def streamed(tokenizer, tokens, skip=True):
    detokenizer = Detokenizer(tokenizer, (), skip, False)
    shown = ""
    for token in tokens:
        detokenizer.push(token)
        assert detokenizer.text(final=False).startswith(shown)
        shown = detokenizer.text(final=False)
    assert detokenizer.text(final=True).startswith(shown)
    return detokenizer.text(final=True)


RUNS = st.lists(
    st.tuples(st.integers(0, 10), st.sampled_from([1, 1, 1, 2, MOST_OPEN, 40])), max_size=10
).map(lambda runs: [token for token, count in runs for _ in range(count)])


@settings(max_examples=200)
@given(RUNS, st.booleans())
def test_streamed_text_only_grows_and_ends_as_the_whole_text(
    straddling, byte_fallback, tokens, skip
):
    assert streamed(straddling, tokens, skip) == straddling.decode(tokens, skip)
    for tokenizer in (straddling, byte_fallback):
        assert streamed(tokenizer, tokens, skip) == whole_text(tokenizer, tokens, skip)


def test_valid_text_is_streamed_as_the_tokenizer_decodes_it(byte_fallback):
    assert streamed(byte_fallback, [6, 0, 7, 1, 2, 0, 3, 4, 0, 7, 6, 6, 8]) == " b中\n b  a"


def test_a_token_is_placed_at_the_character_in_which_it_starts(straddling):
    detokenizer = Detokenizer(straddling, (), True, False)
    assert [detokenizer.place(token) for token in (6, 1, 2, 3, 1, 7)] == [0, 1, 1, 2, 3, 4]
    assert detokenizer.text(final=True) == "a中中\ufffd b"


def test_broken_bytes_cost_linear_work(straddling, monkeypatch):
    sizes = []
    decode = straddling.decode
    monkeypatch.setattr(
        straddling, "decode", lambda ids, skip: sizes.append(len(ids)) or decode(ids, skip)
    )
    assert streamed(straddling, [8] * 500 + [0] * 500) == "\ufffd" * 500
    assert max(sizes) <= 2 * MOST_OPEN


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


@pytest.mark.parametrize(
    ("text", "inside", "expected"),
    [
        ("plan</think>answer", True, ("plan", "answer")),
        ("\n<think>plan</think>a</think>b", False, ("plan", "a</think>b")),
        ("<think>cut off</thi", True, ("cut off</thi", "")),
        ("a <think>b</think>", False, ("", "a <think>b</think>")),
        ("<thi", False, ("", "<thi")),
    ],
)
def test_reasoning_is_what_comes_before_the_closing_tag(text, inside, expected):
    assert split_reasoning(text, inside, final=True) == expected


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "a", "\n"]), max_size=6).map(
        "".join
    ),
    st.booleans(),
)
def test_streamed_reasoning_and_content_are_never_taken_back(text, inside):
    states = [split_reasoning(text[:end], inside, final=False) for end in range(len(text) + 1)]
    states.append(split_reasoning(text, inside, final=True))
    for before, after in zip(states, states[1:], strict=False):
        assert after[0].startswith(before[0]) and after[1].startswith(before[1])


@pytest.mark.parametrize(
    ("parser", "prompt", "continued", "expected"),
    [
        ("deepseek-r1", "A:", False, True),
        ("deepseek-r1", "A:<think>\n</think>", False, False),
        ("deepseek-r1", "A:<think>so far", True, True),
        ("deepseek-r1", "A:The answer is", True, False),
        ("deepseek-v3", "A:<think>\n", False, True),
        ("deepseek-v3", "U: what is <think>? A:", False, False),
    ],
)
def test_the_prompt_tells_whether_an_answer_starts_as_reasoning(
    parser, prompt, continued, expected
):
    assert starts_in_reasoning(parser, prompt, continued) == expected
