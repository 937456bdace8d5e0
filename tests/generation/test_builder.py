import contextlib
import json
import math
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepseek_det import RequestError
from deepseek_det.engine.messages import decode, encode
from deepseek_det.generation import limits
from deepseek_det.generation.native_reply import GenerateRenderer
from deepseek_det.generation.native_request import KEYS, SAMPLING_KEYS, generate_samples
from deepseek_det.tokenizer.tokenizer import Tokenizer


@pytest.fixture
def parse(make_builder):
    return lambda body, **flags: [
        sample.request for sample in generate_samples(make_builder(**flags), body)
    ]


BAD_SAMPLING = {
    "max_new_tokens": [-1, 1.5, "8", True, 4096, 10**400],
    "min_new_tokens": [-1, 129],
    "temperature": [-0.1, math.nan, math.inf, "hot", True, [1], 10**400],
    "top_p": [0, 1.01, math.nan],
    "top_k": [-2, 2.5],
    "min_p": [-0.1, 1.1],
    "frequency_penalty": [2.1, -2.1],
    "presence_penalty": [2.1, math.nan],
    "repetition_penalty": [0, 2.1],
    "sampling_seed": [2**63, -(2**63) - 1, 2.0**53, 1.5, "7", True],
    "n": [0, limits.SAMPLES + 1],
    "stop": [
        "",
        [""],
        [None],
        5,
        ["\ud800"],
        ["x"] * (limits.STOP_STRINGS + 1),
        "x" * (limits.STOP_LENGTH + 1),
    ],
    "stop_token_ids": [[520], [-1], [None], 3, [2] * (limits.LISTED_IDS + 1)],
    "logit_bias": [{"520": 1}, {"-1": 1}, {"a": 1}, {"²": 1}, {"3": math.inf}, {"3": "1"}, [1]],
    "ignore_eos": [1, "true"],
    "regex": [5, "a" * (limits.GRAMMAR_LENGTH + 1)],
    "json_schema": [{"type": "object"}, "{", "[]", "false"],
    "structural_tag": ["[]", '{"format": {}}'],
    "stop_regex": [["a"]],
    "max_tokens": [8],
    "stream_interval": [0],
}
BAD_FIELDS = {
    "input_ids": [
        [],
        [[]],
        [520],
        [-1],
        [1.0],
        [True],
        [None],
        [[2], 3],
        "23",
        [2] * 4096,
        [[2]] * 16385,
    ],
    "text": ["", [], [""], 5, ["a", None], "a\udfff", "a" * 4096, "a" * 10**6],
    "sampling_params": [5, "x", [{}]],
    "rid": [5, "x" * (limits.RID_LENGTH + 1), "\ud800"],
    "stream": ["yes", [True]],
    "logprob_start_len": [-2, 3],
    "top_logprobs_num": [-1, 521],
    "token_ids_logprob": [[520], 5],
    "logprob_temperature": [0, math.nan],
    "return_routed_experts": [True],
    "routed_experts_start_len": [3],
    "lora_path": ["adapter"],
    "image_data": [["picture.png"]],
    "return_hidden_states": [True],
    "return_something_new": [True],
    "temperature": [0, 0.5],
    "seed": [0, 7],
    "max_tokens": [8],
    "do_sample": [False, 0, [False]],
    "add_special_tokens": [False],
    "max_thinking_tokens": [0],
    "logprobs": [0],
    "sampling_param": [{"temperature": 0}],
}


@pytest.mark.parametrize("field", [*BAD_SAMPLING, *(f"/{name}" for name in BAD_FIELDS)])
def test_a_bad_value_is_refused_by_name_in_one_short_line(parse, field):
    name = field.lstrip("/")
    for value in BAD_SAMPLING.get(field) or BAD_FIELDS[name]:
        body = {"sampling_params": {name: value}} if field == name else {name: value}
        with pytest.raises(RequestError, match=name) as refusal:
            parse(body if name == "text" else {"input_ids": [2, 3]} | body)
        assert (
            str(refusal.value).isascii()
            and str(refusal.value).isprintable()
            and len(str(refusal.value)) < 400
        )


@pytest.mark.parametrize("body", [{}, {"text": "a", "input_ids": [2]}])
def test_a_request_has_one_kind_of_prompt(parse, body):
    with pytest.raises(RequestError, match="either text or input_ids"):
        parse(body)


def test_fields_that_clients_spell_out_unused_change_nothing(parse):
    unused = {
        "model": None,
        "log_metrics": True,
        "return_hidden_states": False,
        "background": False,
        "no_logs": False,
        "return_bytes": False,
        "return_entropy": False,
        "lora_path": [None],
        "image_data": None,
        "priority": 0,
        "return_something_new": [False],
        "logprob_start_len": -1,
        "top_logprobs_num": 0,
        "rid": None,
        "unheard_of": None,
        "routing_key": "a",
        "sampling_params": {
            "stop": [],
            "stop_token_ids": [],
            "stop_regex": [],
            "regex": None,
            "n": 1,
            "top_k": None,
        },
    }
    assert parse({"text": "hi"} | unused) == parse({"text": "hi"})


def test_a_request_too_long_says_which_limit_it_met(parse):
    body = {"input_ids": [2] * 90, "sampling_params": {"max_new_tokens": 10}}
    assert parse(body, pool=100) and parse(body, context_length=100)
    with pytest.raises(
        RequestError, match="90 tokens and max_new_tokens is 10, but the KV pool is 99"
    ):
        parse(body, pool=99)
    with pytest.raises(RequestError, match="the context length is 99"):
        parse(body, context_length=99)
    assert (
        parse(body | {"sampling_params": {"max_new_tokens": None}}, pool=99)[
            0
        ].params.max_new_tokens
        == 9
    )


@pytest.mark.parametrize(
    ("body", "what"),
    [
        ({"input_ids": [[2]] * 5, "sampling_params": {"n": 4096}}, "answers"),
        ({"text": ["a"] * 600, "sampling_params": {"stop": ["a" * 1024] * 256}}, "listed ids"),
        ({"input_ids": [[2] * 3000] * 4, "sampling_params": {"n": 4096}}, "prompt tokens"),
        (
            {
                "text": "a",
                "sampling_params": {"n": 4096},
                "return_logprob": True,
                "top_logprobs_num": 500,
            },
            "log-probs",
        ),
    ],
)
def test_fields_in_range_may_not_multiply_past_a_limit(parse, body, what):
    with pytest.raises(RequestError, match=f"n together .* {what}"):
        parse(body)


@pytest.fixture
def tokenized(tokenizer, monkeypatch):
    """The lengths of the texts that reach the library."""
    lengths = []
    encode = tokenizer._vocabulary.encode
    monkeypatch.setattr(
        tokenizer._vocabulary, "encode", lambda text: lengths.append(len(text)) or encode(text)
    )
    return lengths


def test_a_text_far_too_long_is_refused_for_the_work_of_one_that_fits(parse, tokenized):
    with pytest.raises(RequestError, match="text has more than 163840 tokens, but the context"):
        parse({"text": "ab " * 3_400_000}, context_length=163840)
    assert sum(tokenized) < 200_000 and max(tokenized) < 40_000


def test_a_long_text_that_just_fits_is_tokenized_whole(make_builder, smollm):
    tokenizer = Tokenizer(smollm)
    text = "International   understanding <|im_start|>" * 2000
    ids = tokenizer.encode(text)
    builder = make_builder(tokenizer, context_length=len(ids))
    assert len(text) > 4 * len(ids)  # so it is counted first
    builder.ready.vocab_size = 49152
    (sample,) = generate_samples(builder, {"text": text, "sampling_params": {"max_new_tokens": 0}})
    assert sample.request.prompt == ids


@pytest.mark.parametrize(
    "fields",
    [
        {"sampling_params": [{}, {"top_k": -2}]},
        {"text": ["a", "a" * 10**6]},
        {"text": ["a"] * 5, "sampling_params": {"n": 4096}},
        {"text": ["a"] * 16384, "sampling_params": {"stop_token_ids": [2] * 4096}},
    ],
)
def test_nothing_is_tokenized_for_a_batch_that_its_fields_rule_out(parse, tokenized, fields):
    with pytest.raises(RequestError):
        parse({"text": ["a", "b"]} | fields)
    assert tokenized == []


@pytest.mark.parametrize("bad", [-1, True, 1.0, 520])
def test_a_long_list_of_ids_is_checked_to_its_end(parse, bad):
    ids = [2, 3] * 20_000
    assert parse({"input_ids": ids}, context_length=10**5)[0].prompt == ids
    with pytest.raises(RequestError, match=r"input_ids\[40000\]"):
        parse({"input_ids": [*ids, bad]}, context_length=10**5)


def test_a_batch_takes_a_value_for_all_or_one_for_each(make_builder):
    body = {
        "text": ["a", "bb"],
        "sampling_params": [{"n": 2, "top_k": 3}, None],
        "rid": "job",
        "return_logprob": True,
        "top_logprobs_num": [1, 2],
        "token_ids_logprob": [None, [5]],
    }
    found = [
        (
            rid,
            r.params.sample_index,
            r.params.top_k,
            r.params.top_logprobs,
            r.params.chosen_token_ids,
        )
        for r, _, rid, *_ in generate_samples(make_builder(), body)
    ]
    assert found == [
        ("job_0_0", 0, 3, 1, []),
        ("job_0_1", 1, 3, 1, []),
        ("job_1", 0, -1, 2, [5]),
    ]
    with pytest.raises(
        RequestError, match="top_logprobs_num must have one entry for each of the 2"
    ):
        generate_samples(make_builder(), body | {"top_logprobs_num": [1]})
    with pytest.raises(RequestError, match="prompt 1: sampling_params.top_k"):
        generate_samples(make_builder(), body | {"sampling_params": [{}, {"top_k": -2}]})


def test_only_a_batch_or_several_samples_make_a_list(make_builder):
    bodies = [{"text": "a"}, {"input_ids": [2]}, {"text": ["a"]}, {"input_ids": [[2]]}]
    bodies.append({"text": "a", "sampling_params": {"n": 2}})
    assert [GenerateRenderer(make_builder(), body).is_list for body in bodies] == [
        False,
        False,
        True,
        True,
        True,
    ]


def test_without_a_tokenizer_only_ids_are_taken(parse):
    assert parse({"input_ids": [2]}, tokenizer=None)
    for body in ({"text": "a"}, {"input_ids": [2], "sampling_params": {"stop": "a"}}):
        with pytest.raises(RequestError, match="--skip-tokenizer-init"):
            parse(body, tokenizer=None)


def test_numpy_numbers_become_plain_ones(parse):
    body = {"input_ids": list(np.array([2, 3])), "sampling_params": {"sampling_seed": np.int64(5)}}
    assert encode(parse(body)) == encode(
        parse({"input_ids": [2, 3], "sampling_params": {"sampling_seed": 5}})
    )


def test_a_whole_number_may_be_written_with_a_point(parse):
    whole = {"max_new_tokens": 8, "n": 2, "sampling_seed": 7}
    bodies = [
        {"text": "a", "sampling_params": {key: kind(whole[key]) for key in whole}}
        for kind in (int, float)
    ]
    assert encode(parse(bodies[0])) == encode(parse(bodies[1]))


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers()
    | st.floats()
    | st.text(max_size=3)
)
JSON = st.recursive(
    SCALARS,
    lambda x: st.lists(x, max_size=3) | st.dictionaries(st.text("12a", max_size=2), x),
    max_leaves=5,
)


@settings(max_examples=150)
@given(
    st.sampled_from([{"text": "a"}, {"input_ids": [[2], [3]]}, {}]),
    st.dictionaries(st.sampled_from(sorted(KEYS)), JSON, max_size=1),
    st.dictionaries(st.sampled_from(sorted(SAMPLING_KEYS)), JSON, max_size=2),
)
def test_any_json_is_refused_or_makes_requests_that_can_be_sent(
    make_builder, prompt, fields, sampling
):
    with contextlib.suppress(RequestError):
        requests = generate_samples(make_builder(), prompt | {"sampling_params": sampling} | fields)
        line = encode([sample.request for sample in requests])
        received = [replace(request, prompt=list(request.prompt)) for request in decode(line)]
        assert received == [sample.request for sample in requests]
        json.dumps([asdict(sample.request) for sample in requests], allow_nan=False)
