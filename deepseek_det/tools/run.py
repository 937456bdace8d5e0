"""Answer a file of prompts, and write a transcript. A run that was stopped resumes."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

from ..errors import InputError, StartupError
from ..transcripts.format import Json
from ..transcripts.run import run
from .answerers import add_model_flags, given_flags, with_answerer
from .prompts import read_prompts


def _json_object(text: str) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "prompts",
        metavar="FILE",
        type=Path,
        help="JSONL of prompts, chats or OpenAI batch requests; or a .csv, .tsv or .parquet file",
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="default: FILE, with the suffix .transcript.jsonl"
    )
    parser.add_argument(
        "--sampling-params", type=_json_object, help="a JSON object of defaults for every row"
    )
    parser.add_argument(
        "--prompt-key",
        help="the key or column of a row's prompt; default: text, prompt, input_ids or messages",
    )
    parser.add_argument(
        "--apply-chat-template", action="store_true", help="send each text as a user's message"
    )
    add_model_flags(parser)


def main(options: argparse.Namespace) -> int:
    if options.model_path is None and options.url is None:
        raise StartupError("give --model-path or --url")
    flags = given_flags(options)
    rows = read_prompts(
        options.prompts, options.prompt_key, options.sampling_params, options.apply_chat_template
    )
    if options.chat_template and not any(row.is_chat for row in rows):
        raise InputError(
            f"--chat-template would have no effect: {options.prompts} has no messages; "
            "--apply-chat-template sends each text as a user's message"
        )
    if odd := [row.record for row in rows if row.has_nonfinite_label]:
        print(
            f"JSON has no NaN or Infinity, so such labels become null, first on {odd[0].place}",
            file=sys.stderr,
        )
    output = options.output or options.prompts.with_suffix(".transcript.jsonl")
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise InputError(f"--output {output}: it must be a regular file in a folder that exists")
    kept, failed = with_answerer(options.url, flags, partial(run, rows=rows, path=output))
    resumed = f", of which {kept} were already there" if kept else ""
    print(f"Wrote {output}: {len(rows)} requests{resumed}")
    if failed:
        print(f"Answers that end in an abort, because the logits were not finite: {failed}")
    return 1 if failed else 0
