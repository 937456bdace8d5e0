"""JSON that is read and written in portions is the JSON of one call."""

import asyncio
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import Request

from deepseek_det import RequestError
from deepseek_det.generation import limits
from deepseek_det.server.bodies import read_body
from deepseek_det.server.replies import to_json

TEXTS = st.text('[]{}"\\tn é🙂\n', max_size=12)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=20,
)


def read(raw):
    async def receive():
        return {"type": "http.request", "body": raw}

    return asyncio.run(read_body(Request({"type": "http", "headers": []}, receive)))


def children(value):
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def depth(value):
    return isinstance(value, dict | list) + max(map(depth, children(value)), default=0)


def other_than_numbers(value):
    keys = len(value) if isinstance(value, dict) else 0
    return (type(value) not in (int, float)) + keys + sum(map(other_than_numbers, children(value)))


@settings(max_examples=150)
@given(VALUES)
def test_an_iterator_is_written_as_a_list(value):
    written = to_json({"choices": iter([{"rows": iter([value, value])}]), "none": iter([])})
    assert json.loads(written) == {"choices": [{"rows": [value, value]}], "none": []}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-le"])
def test_a_body_may_be_in_any_of_jsons_encodings(encoding):
    body = {"text": "aé🙂" * 9}
    raw = json.dumps(body, ensure_ascii=False).encode(encoding)
    assert read(raw) == body
    with pytest.raises(RequestError, match="not valid JSON: 'utf-.* can't decode byte"):
        read(raw + b"\xe9")


def test_equal_ids_of_a_large_body_share_an_object():
    ids = read(json.dumps({"ids": [300, 301] * 2**17}).encode())["ids"]
    assert ids == [300, 301] * 2**17 and len(set(map(id, ids))) == 2


@settings(max_examples=100)
@given(VALUES)
def test_a_body_is_read_right_up_to_each_limit_on_its_shape(value):
    body = {"key": value}
    raw = json.dumps(body, ensure_ascii=False).encode()
    exact = {"NESTING": depth(body), "BODY_VALUES": other_than_numbers(body)}
    with mock.patch.multiple(limits, **exact):
        assert read(raw) == body
    for name, most in exact.items():
        refusal = pytest.raises(RequestError, match=f"at most {most - 1} ")
        with mock.patch.object(limits, name, most - 1), refusal:
            read(raw)


def test_brackets_in_a_long_text_and_long_runs_of_numbers_count_for_nothing():
    body = {"text": '[\\"{' * 200_000, "ids": [12345] * 30_000, "after": [[]]}
    with mock.patch.multiple(limits, NESTING=3, BODY_VALUES=8):
        assert read(json.dumps(body).encode()) == body
