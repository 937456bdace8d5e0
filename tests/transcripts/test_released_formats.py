"""Transcripts that earlier releases wrote still open, whole."""

import base64
import json
import shutil
import struct

import pytest

from deepseek_det.transcripts.format import encode
from deepseek_det.transcripts.reading import read_transcript
from tests.tools.conftest import lines_of, write_rows

from .conftest import FROZEN

RELEASES = {
    "v1": "0.1.0",
    "v1-sentencepiece": "0.1.0",
    "v1-unset-fields": "0.1.0",  # with "stream_interval": 0, which later releases refuse
    "v2": "0.2.0",
    "v2-recording": "0.2.0",
}


def spelled_out(line):
    line.setdefault("prompt_ids", line["request"].get("input_ids"))
    for answer in line["answers"]:
        if "packed_logprobs" in answer:
            packed = base64.b64decode(answer.pop("packed_logprobs"))
            answer["logprobs"] = [value for (value,) in struct.iter_unpack("<f", packed)]
    return line


@pytest.mark.parametrize("name", RELEASES)
def test_every_key_of_every_line_is_read(name):
    header, *lines = lines_of(FROZEN / f"{name}.jsonl")
    transcript = read_transcript(FROZEN / f"{name}.jsonl")
    assert transcript.header.as_json() == {"release": RELEASES[name]} | header
    assert len(lines) > 2
    for found, expected in zip(transcript.lines, map(spelled_out, lines), strict=True):
        assert not found.other_keys
        found = json.loads(encode(found))
        assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize("name", RELEASES)
def test_verify_names_the_release_that_can_check_it(command, server, name):
    for place in ((), ("--url", server.url)):
        status, output = command("verify", FROZEN / f"{name}.jsonl", *place)
        assert status == 3 and f"Release {RELEASES[name]} of deepseek-det wrote it" in output
        assert "Loading" not in output


@pytest.mark.parametrize("name", RELEASES)
def test_diff_reads_it(command, tmp_path, name):
    path = FROZEN / f"{name}.jsonl"
    assert command("diff", path, path)[0] == 0
    lines = lines_of(path)
    lines[1]["answers"][0]["output_ids"][1] ^= 1
    status, output = command("diff", path, write_rows(tmp_path / "other", lines))
    assert status == 1 and "token 1 differs" in output


def test_an_old_file_is_compared_with_a_new_one_and_not_resumed(command, server, tmp_path):
    old = shutil.copy(FROZEN / "v2.jsonl", tmp_path)
    prompts = write_rows(
        tmp_path / "prompts", [line["request"] for line in lines_of(FROZEN / "v2.jsonl")[1:3]]
    )
    status, output = command("run", prompts, "-o", old, "--url", server.url)
    assert status == 2 and "is from release 0.2.0, which can finish it" in output
    assert (tmp_path / "v2.jsonl").read_bytes() == (FROZEN / "v2.jsonl").read_bytes()

    assert command("run", prompts, "-o", tmp_path / "new", "--url", server.url)[0] == 0
    status, output = command("diff", old, tmp_path / "new")
    assert status == 1 and "numerics_version: 1 in A" in output and "of 3 answers differ" in output
    # The digests of the weights and the tokenizer are defined once and for all.
    assert "different weights" not in output and "different tokenizer" not in output
