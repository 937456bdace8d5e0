"""The files that `run` reads."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from deepseek_det.errors import InputError
from deepseek_det.tools.cli import main
from deepseek_det.tools.prompts import read_prompts
from deepseek_det.tools.remote import Remote
from tests.tools.conftest import CHAT, TOOLS, lines_of, write_rows

SMALL = ("--device", "cpu", "--max-total-tokens", 4096)
ROWS = [
    {"id": "chat", **CHAT},
    CHAT | TOOLS,
    {"messages": CHAT["messages"], "sampling_params": {"max_new_tokens": 3, "n": 2}},
    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT},
    {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "ab", "max_tokens": 3}},
    {"custom_id": "c", "url": "/v1/responses", "body": {"input": "Hi", "max_output_tokens": 6}},
    {"text": "a", "sample_index": 9, "messages": [], "sampling_params": {"regex": "yes|no"}},
]
TABLE = [{"question": 'Zoë said "1,\t2"\nand left', "answer": "3"}, {"question": "007"}]


@pytest.fixture(scope="module")
def chats(checkpoint, tmp_path_factory):
    prompts = write_rows(tmp_path_factory.mktemp("chats") / "prompts.jsonl", ROWS)
    flags = ("--model-path", checkpoint("v3"), "--tool-call-parser", "qwen", *SMALL)
    assert main(list(map(str, ["run", prompts, *flags]))) == 0
    return prompts.with_suffix(".transcript.jsonl")


@pytest.mark.slow
def test_chats_and_batch_requests_get_the_servers_answers(chats, server):
    _, chat, tools, _, batch, completion, response, labelled = lines_of(chats)
    remote = Remote(server.url)
    remote._fetch("/reset_sample_counts", {}, None)
    # These three rows repeat one request, so they get the samples that a server's repeats get.
    for line in (chat, batch, response):
        (served,) = remote.post("/v1/chat/completions", CHAT)["choices"]
        assert line["answers"][0]["message"] == served["message"]
    assert chat["answers"] != batch["answers"] != response["answers"]
    (served,) = remote.post("/v1/completions", ROWS[4]["body"])["choices"]
    assert completion["answers"][0]["text"] == served["text"]
    (call,) = tools["answers"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"utc": True}
    assert batch["labels"] == {"custom_id": "a"}
    assert labelled["labels"] == {"sample_index": 9, "messages": []}
    assert ["llguidance" in line for line in (chat, tools, labelled)] == [False, True, True]


def test_a_forged_call_fails_and_another_llguidance_is_named(command, chats, tmp_path):
    lines = lines_of(chats)
    lines[2]["answers"][0]["message"]["tool_calls"][0]["function"]["name"] = "then"
    lines[-1]["llguidance"] = "0.1"
    status, output = command("verify", write_rows(tmp_path / "forged", lines))
    assert status == 1 and "request 1: message is altered" in output
    assert "7 of 8 answers are right" in output and "by llguidance 0.1, and here by" in output


def test_a_chat_template_is_obeyed_or_refused(command, checkpoint, server, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }}!")
    rows = [{"text": "Hi", "sampling_params": {"max_new_tokens": 1}}]
    run = ("run", write_rows(tmp_path / "prompts", rows), "-o", tmp_path / "out", *SMALL)
    flags = ("--model-path", checkpoint("v3"), "--chat-template", template)
    status, output = command(*run, *flags)
    assert status == 2 and "--chat-template would have no effect" in output
    assert command(*run, *flags, "--apply-chat-template")[0] == 0
    assert len(lines_of(tmp_path / "out")[1]["prompt_ids"]) == len("Hi!")
    status, output = command("verify", tmp_path / "out", "--url", server.url)
    assert status == 3 and "different chat settings:\n  template:" in output


def test_every_kind_of_table_gives_the_same_prompts(tmp_path):
    def prompts(name):
        return [(row.body, row.labels) for row in read_prompts(tmp_path / name, "question")]

    write_rows(tmp_path / "set.jsonl", TABLE)
    text = 'question|answer\n"Zoë said ""1,\t2""\nand left"|3\n|\n007|\n\n'
    (tmp_path / "set.CSV").write_text(text.replace("|", ","), "utf-8-sig", newline="\r\n")
    (tmp_path / "set.tsv").write_text(text.replace("|", "\t").replace("question", "Question "))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(TABLE), tmp_path / "set.parquet")
    assert all(prompts(f"set.{kind}") == prompts("set.jsonl") for kind in ("CSV", "tsv", "parquet"))
    table = pyarrow.Table.from_pylist([{"question": CHAT["messages"]}])
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    assert prompts("chats.parquet") == [({"messages": CHAT["messages"]}, {})]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", b"text\na\nb, c\n", "line 3: the row has 2 cells"),
        ("csv", b"text;id\na;1\n", "the row has \\['text;id'\\]"),
        ("csv", b"id, text\n1, a\n", "the row has \\['id', ' text'\\]"),
        ("csv", b"text,text\na,b\n", "two columns are named 'text'"),
        ("csv", b'text\n"a\nb\n', "line 2: the quotes are not those of CSV"),
        ("csv", b"text,temperature\na,0\n", "'temperature' would have no effect"),
        ("tsv", "text\nZoë\n".encode("cp1252"), "byte 0xeb is not UTF-8"),
        ("parquet", b"text\n", "cannot be read as Parquet"),
        ("jsonl", b'{"url": "/v1/embeddings", "body": {}}', "url must be one of"),
        ("jsonl", b'{"messages": [], "n": 2, "sampling_params": {"n": 3}}', "n is set both"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, suffix, content, message):
    (path := tmp_path / f"set.{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_prompts(path)
