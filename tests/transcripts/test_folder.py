"""The moment between looking at the recording's file and writing to it."""

import shutil

import pytest

from deepseek_det.transcripts.folder import RecordingFolder
from deepseek_det.transcripts.format import encode
from deepseek_det.transcripts.reading import read_transcript

from .conftest import FROZEN


@pytest.mark.parametrize(
    "take_away", [lambda path: path.unlink(), lambda path: path.write_text("")]
)
def test_lines_are_written_again_if_their_file_is_archived_meanwhile(tmp_path, take_away):
    _, header, (line, *_), *_ = read_transcript(FROZEN / "v2-recording.jsonl")
    folder = RecordingFolder(str(tmp_path))
    folder.append(header, [])

    def make_line(index):
        if not (tmp_path / "archive").exists():
            shutil.copy(tmp_path / "000001.jsonl", tmp_path / "archive")
            take_away(tmp_path / "000001.jsonl")
        return encode(line.replace(index=index))

    folder.append(header, [make_line])
    folder.close()
    assert read_transcript(tmp_path / "000002.jsonl").lines == [line]
