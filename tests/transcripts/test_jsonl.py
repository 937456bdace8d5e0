import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepseek_det.errors import InputError
from deepseek_det.transcripts.jsonl import read_records

ROWS = [
    {"text": "naïve 确定性 🙂"},
    {"text": "a\u2028b\x85c\r\n\ufeff, ]", "n": [1, {"x": None}]},
    {"text": ""},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
CLEAN = "\n".join(LINES) + "\n"
SAVED = {
    "clean": CLEAN.encode(),
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "blank lines": ("\n \t\n" + CLEAN.replace("\n", "  \n\n")).encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "array": json.dumps(ROWS).encode(),
    "indented array": json.dumps(ROWS, indent=2).encode("utf-16"),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "commas": CLEAN.replace("\n", ",\n").encode(),
    "joined files": b"".join((line + "\n").encode("utf-8-sig") for line in LINES),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("jsonl") / "rows.jsonl"

    def rows(data):
        path.write_bytes(data)
        return list(read_records(path))

    return rows


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert [row.value for row in read(SAVED[form])] == ROWS


def test_rows_know_the_line_that_an_editor_shows(read):
    assert [row.line for row in read(SAVED["blank lines"])] == [3, 5, 7]
    assert [row.line for row in read(SAVED["UTF-16"])] == [1, 2, 3]
    assert [row.line for row in read(b"[\n{},\n{\n},\n{}]")] == [2, 3, 5]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{}\r\n\r\n{"a": 1,\r\n{}\r\n', "line 3: not valid JSON: .* at line 4, column 1"),
        (b"{}\n{'a': 1}", "line 2: not valid JSON: .*double quotes at column 2"),
        (b'{}\n{"a": "cut', "line 2: not valid JSON: Unterminated string"),
        (b'{}\n"words"\n', "line 2: expected a JSON object"),
        (b"[{}, [{}]]", "line 1: expected a JSON object"),
        (b"\n[{},\n{}", "line 2: the array is never closed"),
        (b'{}\n{"a": 1, "a": 2}', "line 2: the key 'a' appears twice"),
        ('{}\r{"a": "naïve"}'.encode("cp1252"), "line 2: byte 0xef is not UTF-8"),
        (b'{"a":' * 100_000, "line 1: .*recursion"),
        (gzip.compress(b"{}")[:-5], "ended before"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_by_its_line(read, data, message):
    with pytest.raises(InputError, match=f"rows.jsonl.*{message}"):
        read(data)


@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.floats(allow_nan=False))),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_rows_come_back_unchanged(read, rows, ending):
    text = "".join(json.dumps(row, ensure_ascii=False) + ending for row in rows)
    for encoding in ("utf-8", "utf-16"):
        assert [row.value for row in read(text.encode(encoding))] == rows
