"""The files that `run` reads, and the transcripts of earlier releases."""

import json
import shutil
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from deepseek_det.tools.cli import main
from deepseek_det.tools.jsonl import InputError
from deepseek_det.tools.remote import Remote
from deepseek_det.tools.transcripts.format import read_transcript
from deepseek_det.tools.transcripts.prompts import read_prompts
from tests.tools.conftest import CHAT, TOOLS, lines_of, write_rows

HERE = Path(__file__).parent
# Frozen: every release must read them. Release 0.1.0 wrote the first.
SENTENCEPIECE = HERE / "transcript-v1-sentencepiece.jsonl"
VERSION_2 = HERE / "transcript-v2.jsonl"
RECORDING = HERE / "transcript-v2-recording.jsonl"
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


def with_sentencepiece(source, folder):
    """The model with a tokenizer like Llama 2's."""
    shutil.copytree(source, folder)
    named = json.loads((folder / "tokenizer_config.json").read_text())
    specials = [named["bos_token"], named["eos_token"]]
    words = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    words += [f"▁w{index}" for index in range(len(words), 520)]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(specials)
    backend.save(str(folder / "tokenizer.json"))
    return folder


def test_the_text_of_version_1_still_verifies(command, checkpoint, tmp_path):
    """Biases decide its tokens, and each has a log-prob of 0, so its answers hold on any CPU."""
    model = ("--model-path", with_sentencepiece(checkpoint("v3"), tmp_path / "model"), *SMALL)
    header, *lines = lines_of(SENTENCEPIECE)
    rows = [line["request"] for line in lines_of(SENTENCEPIECE)[1:]]
    for row in rows:
        del row["sampling_params"]["sampling_seed"]
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)
    assert command("run", prompts, "-o", tmp_path / "new", *model)[0] == 0
    new_header, *new_lines = lines_of(tmp_path / "new")
    assert [line["answers"][0]["text"] for line in (lines[0], new_lines[0])] == [
        "w300 w300 w300",
        " w300 w300 w300",
    ]
    header |= {key: new_header[key] for key in ("fingerprint", "fingerprint_parts", "weights")}
    old = tmp_path / "old"
    compact = [json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *lines)]
    old.write_text("".join(compact[:-1]))
    status, output = command("run", prompts, "-o", old, *model)
    assert status == 0 and old.read_text().startswith("".join(compact[:-1])), output
    assert command("verify", old, *model)[0] == 0

    lines[1]["answers"][0]["text"] += " "
    status, output = command("verify", write_rows(old, [header, *lines]), *model)
    assert status == 1 and f"{len(lines) - 1} of {len(lines)} answers are right" in output


@pytest.fixture(scope="module")
def chats(checkpoint, tmp_path_factory):
    prompts = write_rows(tmp_path_factory.mktemp("chats") / "prompts.jsonl", ROWS)
    flags = ("--model-path", checkpoint("v3"), "--tool-call-parser", "qwen", *SMALL)
    assert main(list(map(str, ["run", prompts, *flags]))) == 0
    return prompts.with_suffix(".transcript.jsonl")


def test_chats_and_batch_requests_get_the_servers_answers(chats, server):
    _, chat, tools, _, batch, completion, response, labelled = lines_of(chats)
    (served,) = Remote(server.url).post("/v1/chat/completions", CHAT)["choices"]
    assert chat["answers"][0]["message"] == served["message"]
    assert chat["answers"] == batch["answers"] == response["answers"]
    (served,) = Remote(server.url).post("/v1/completions", ROWS[4]["body"])["choices"]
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


@pytest.mark.parametrize("frozen", [VERSION_2, RECORDING], ids=["run", "recording"])
def test_format_version_2_is_still_read(command, chats, checkpoint, frozen):
    old = read_transcript(frozen)
    new = read_transcript(chats)
    assert (old.header.setup.chat, old.header.setup.tokenizer) == (
        new.header.setup.chat,
        new.header.setup.tokenizer,
    )
    assert old.header.requests_digest in (None, new.header.requests_digest)
    answers = [answer for record in old.records for answer in record.value["answers"]]
    assert len(answers) == 8 and -0.18388350307941437 in [item["logprobs"][0] for item in answers]
    # Its bits are one processor's and one torch's. Anywhere else, the verdict must say so.
    status, output = command("verify", frozen, "--model-path", checkpoint("v3"), *SMALL)
    assert status == (0 if old.header.setup == new.header.setup else 3), output


@pytest.mark.parametrize(("frozen", "release"), [(SENTENCEPIECE, "0.1.0"), (VERSION_2, "7.1")])
def test_another_numerics_version_names_its_release(command, tmp_path, frozen, release):
    header = lines_of(frozen)[0] | {"release": "7.1"}
    header["fingerprint_parts"]["numerics_version"] = 0
    status, output = command("verify", write_rows(tmp_path / "old", [header]))
    assert status == 3 and f"Release {release} of deepseek-det wrote it" in output


def test_every_kind_of_table_gives_the_same_prompts(tmp_path):
    def prompts(name):
        return [(row.body, row.labels) for row in read_prompts(tmp_path / name, "question")]

    write_rows(tmp_path / "set.jsonl", TABLE)
    text = 'question|answer\n"Zoë said ""1,\t2""\nand left"|3\n|\n007|\n\n'
    (tmp_path / "set.CSV").write_text(text.replace("|", ","), "utf-8-sig", newline="\r\n")
    (tmp_path / "set.tsv").write_text(text.replace("|", "\t"), "utf-8")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(TABLE), tmp_path / "set.parquet")
    assert all(prompts(f"set.{kind}") == prompts("set.jsonl") for kind in ("CSV", "tsv", "parquet"))
    table = pyarrow.Table.from_pylist([{"question": CHAT["messages"]}])
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    assert prompts("chats.parquet") == [({"messages": CHAT["messages"], "seed": 42}, {})]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", b"text\na\nb, c\n", "line 3: the row has 2 cells"),
        ("csv", b"text;id\na;1\n", "the row has \\['text;id'\\]"),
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
