"""Name the first token, layer and operation in which two servers differ.

Exits with 0 if nothing differs, 1 if something does, and 2 if they cannot be compared.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import InputError, RemoteError
from ..logs import one_line
from ..tracing.comparison import DEFAULT_PROMPT
from ..tracing.locating import locate
from ..tracing.records import MOST_TOKENS, Trace
from ..transcripts.format import Json
from ..transcripts.reading import read_transcript
from .arguments import positive
from .remote import Remote, base_url

T = TypeVar("T")

TRANSFORMERS = "transformers:"


class _Digests(msgspec.Struct):
    digests: dict[str, str]


class _Tokens(msgspec.Struct):
    tokens: list[int]


class RemoteSide:
    def __init__(self, address: str, key: str | None) -> None:
        self._remote = Remote(base_url(address), key)
        self._unsuited = RemoteError(
            f"{self._remote.url} cannot be traced; "
            "give the address of a deepseek-det server of this release, not of a router"
        )

    def _ask(self, route: str, body: Json, kind: type[T]) -> T:
        try:
            return msgspec.convert(self._remote.post(route, body), kind)
        except RemoteError as error:
            raise self._unsuited if error.status == 404 else error from None
        except msgspec.ValidationError:
            raise self._unsuited from None

    def tokenize(self, text: str) -> list[int]:
        return self._ask("/tokenize", {"prompt": text}, _Tokens).tokens

    def trace(
        self, input_ids: Sequence[int], positions: Sequence[int] = (), operation: str | None = None
    ) -> Trace:
        body = {"input_ids": input_ids, "positions": positions, "operation": operation}
        trace = self._ask("/trace", body, Trace)
        if {len(item.hashes) for item in trace.operations} != {4 * len(input_ids)}:
            raise self._unsuited
        return trace

    def weight_digests(self, names: Sequence[str]) -> dict[str, str]:
        return self._ask("/hash_weights", {"names": names}, _Digests).digests


def _load_with_transformers(path: str) -> Any:
    from transformers import AutoModelForCausalLM  # imports torch, which two servers do not need

    try:
        # Eager experts run at any size and on any device.
        return AutoModelForCausalLM.from_pretrained(
            path, dtype="float32", experts_implementation="eager", trust_remote_code=False
        )
    except ValueError as error:
        raise InputError(f"transformers cannot load {path}: {error}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="a server's URL")
    parser.add_argument(
        "second", metavar="B", help=f"another, or {TRANSFORMERS}MODEL to run that here in float32"
    )
    prompt = parser.add_mutually_exclusive_group()
    prompt.add_argument("--prompt", metavar="TEXT", help="which A tokenizes")
    prompt.add_argument("--transcript", metavar="FILE", type=Path, help="trace one of its answers")
    parser.add_argument("--line", type=positive, help="of the transcript, as verify and diff count")
    parser.add_argument("--sample", type=int, help="of that line's answers (default: 0)")
    parser.add_argument("--max-tokens", type=positive, help="trace only this many, from the first")
    parser.add_argument("--plot", metavar="FILE", type=Path, help="write the error by layer as SVG")
    parser.add_argument("--api-key", help="of both servers")
    parser.add_argument("--admin-api-key", help="of both servers, if they have one")


def _transcript_tokens(path: Path, number: int | None, sample: int) -> list[int]:
    """Return the prompt and the answer of a line, by default the first request's."""
    transcript = read_transcript(path)
    for record, line in zip(transcript.records, transcript.lines, strict=True):
        if number in (None, record.line):
            if not 0 <= sample < len(line.answers):
                raise record.error(f"it has no sample {sample}, of {len(line.answers)}")
            return [*(line.prompt_ids or ()), *line.answers[sample].output_ids]
    raise InputError(f"{transcript.path} has no request" + f" on line {number}" * bool(number))


def _input_ids(options: argparse.Namespace, server: RemoteSide) -> list[int]:
    if options.transcript:
        ids = _transcript_tokens(options.transcript, options.line, options.sample or 0)
    elif options.line is not None or options.sample is not None:
        raise InputError("--line and --sample need --transcript")
    elif options.prompt is not None:
        ids = server.tokenize(options.prompt)
    else:
        ids = list(DEFAULT_PROMPT)
    ids = ids[: options.max_tokens]
    if len(ids) > MOST_TOKENS:
        raise InputError(f"a trace may have {MOST_TOKENS} tokens, not {len(ids)}; see --max-tokens")
    return ids


def main(options: argparse.Namespace) -> int:
    plot = options.plot
    if plot and plot.suffix.lower() != ".svg":  # so it cannot be the transcript either
        raise InputError(f"--plot {plot}: the name must end in .svg")
    if options.first.startswith(TRANSFORMERS):
        raise InputError(f"A must be a server; give {TRANSFORMERS}MODEL as B")
    key = options.admin_api_key or options.api_key
    first = RemoteSide(options.first, key)
    input_ids = _input_ids(options, first)
    if options.second.startswith(TRANSFORMERS):
        second = _load_with_transformers(options.second.removeprefix(TRANSFORMERS))
    else:
        second = RemoteSide(options.second, key)
    found = locate(first, second, input_ids)
    for line in str(found).split("\n"):
        print(one_line(line))
    if plot:
        plot.write_text(found.plot([options.first, options.second]), "utf-8")
    return 0 if found.is_equal else 1
