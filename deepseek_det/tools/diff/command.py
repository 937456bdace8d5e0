"""Show what differs between two transcripts: their setups, and each answer's first other token.

Exits with 0 if nothing differs, 1 if something does, and 2 if a file cannot be read.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from ...errors import InputError
from ...logs import one_line
from ...transcripts.format import private
from ...transcripts.reading import read_transcript
from .comparison import Comparison, compare
from .page import as_page


def _lines(comparison: Comparison) -> Iterator[str]:
    yield from comparison.names
    yield from comparison.setup or ["Nothing differs in the setups."]
    for item in comparison.differences:
        yield ""
        yield item.title
        yield f"  prompt {item.prompt!r}"
        if item.branches:
            yield f"  after  {item.shared!r}"
        for side, branch in zip("AB", item.branches, strict=False):
            yield f"  {side}      {branch.text!r}  {branch.token}"
        yield from (f"  {note}" for note in item.notes)
    yield ""
    yield from comparison.summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", type=Path, help="a transcript")
    parser.add_argument("second", metavar="B", type=Path, help="another")
    parser.add_argument("--html", metavar="FILE", type=Path, help="also write the report as a page")


def main(options: argparse.Namespace) -> int:
    transcripts = [read_transcript(options.first), read_transcript(options.second)]
    comparison = compare(*transcripts)
    if page := options.html:
        if page.exists() and any(page.samefile(item.path) for item in transcripts):
            raise InputError(f"--html {page} would overwrite a transcript")
        with open(page, "w", encoding="utf-8", opener=private) as file:
            file.write(as_page(comparison))
    for line in _lines(comparison):
        print(one_line(line))
    return 0 if comparison.is_equal else 1
