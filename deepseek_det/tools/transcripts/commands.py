"""`deepseek-det run` and `deepseek-det verify`."""

import argparse
import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from ...config.hardware import detect_hardware
from ...config.server_args import ServerArgs, add_arguments, from_namespace
from ...errors import StartupError
from ...frontend.client import Client
from ...logs import one_line
from ..jsonl import InputError
from .batches import started
from .format import MODEL_FLAGS, Header, Json, Setup, read_transcript
from .prompts import read_prompts
from .run import run
from .setup import served_setup
from .verify import verify

T = TypeVar("T")

USAGE = "%(prog)s FILE [options]"
# Exit statuses; 2 is for bad input.
WRONG = 1
OTHER_SETUP = 3


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A transcript's flags become defaults, so a message may quote the file."""
        super().error(one_line(message))


def _add_engine_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    add_arguments(parser, required)
    parser.set_defaults(enable_deterministic_inference=True, log_level="warning")


def _json_object(text: str) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _with_engine(args: ServerArgs, work: Callable[[Client, Setup], Awaitable[T]]) -> T:
    async def start_and_work() -> T:
        async with started(args) as client:
            return await work(client, served_setup(client))

    if args.fresh_seeds:
        raise StartupError(
            "--fresh-seeds: a transcript must be repeatable; give each row its own sampling_seed"
        )
    print(f"Loading {args.model_path!r}", file=sys.stderr)
    return asyncio.run(start_and_work())


def run_command(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog, USAGE, "Answer a file of prompts, and write a transcript. A stopped run resumes."
    )
    parser.add_argument(
        "prompts", metavar="FILE", type=Path, help="JSONL: text or input_ids, and sampling_params"
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="default: FILE, with the suffix .transcript.jsonl"
    )
    parser.add_argument(
        "--sampling-params", type=_json_object, help="a JSON object of defaults for every row"
    )
    parser.add_argument(
        "--prompt-key", help="the key that holds a row's prompt; default: text, prompt or input_ids"
    )
    _add_engine_flags(parser, required=True)
    options = parser.parse_args(argv)
    prompts = read_prompts(options.prompts, options.prompt_key, options.sampling_params)
    if lines := [prompt.record.line for prompt in prompts if prompt.has_nonfinite_label]:
        print(
            f"JSON has no NaN or Infinity, so such labels become null, first on line {lines[0]}",
            file=sys.stderr,
        )
    output = options.output or options.prompts.with_suffix(".transcript.jsonl")
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise InputError(f"--output {output}: it must be a regular file in a folder that exists")
    kept, failed = _with_engine(from_namespace(options), partial(run, prompts=prompts, path=output))
    print(
        f"Wrote {output}: {len(prompts)} requests"
        + f", of which {kept} were already there" * bool(kept)
    )
    if failed:
        print(f"Answers that end in an abort, because the logits were not finite: {failed}")
    return WRONG if failed else 0


def _recorded_flags(header: Header, options: argparse.Namespace) -> Json:
    """Defaults that bring this machine as near to the transcript's setup as it can come."""
    flags = header.flags
    names = ["skip_tokenizer_init", "dtype"]
    # Whoever names a model means that model:
    # a transcript must not be able to swap its weights or config.
    if options.model_path is None:
        names += [*MODEL_FLAGS, "context_length"]
    if flags.get("device") == "cpu":
        names.append("device")
    else:
        here = detect_hardware(options.device)
        is_same_gpu = header.setup.fingerprint_parts.get("processor") == f"sm{here.capability}"
        if is_same_gpu and flags.get("attention_backend") in list(here.libraries):
            names.append("attention_backend")
    return {name: flags[name] for name in names if name in flags}


def verify_command(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = _Parser(
        prog,
        USAGE,
        "Check a transcript. The model and its flags default to those that the transcript names.",
    )
    parser.epilog = (
        "Exit status: 0 verified, 1 altered, 2 bad input, 3 another fingerprint, "
        "weights or tokenizer."
    )
    parser.add_argument("transcript", metavar="FILE", type=Path, help="written by run")
    _add_engine_flags(parser, required=False)
    options = parser.parse_args(argv)
    header, records = read_transcript(options.transcript)
    parser.set_defaults(**_recorded_flags(header, options))
    verdict = _with_engine(
        from_namespace(parser.parse_args(argv)), partial(verify, header=header, records=records)
    )
    for line in verdict.mismatches + verdict.faults:
        print(one_line(line))
    if verdict.mismatches:
        print(
            "NOT CHECKED: the transcript comes from another setup, "
            "so its answers are neither right nor wrong here."
        )
        return OTHER_SETUP
    print(f"Fingerprint {verdict.setup.fingerprint}, weights {verdict.setup.weights}")
    if verdict.unchecked:
        print(f"Not checked: {', '.join(map(ascii, verdict.unchecked))}")
    if verdict.faults:
        print(
            f"FAILED: {verdict.answers} of "
            f"{sum(len(record.value['answers']) for record in records)} "
            "answers are right."
        )
        return WRONG
    print(f"VERIFIED: {verdict.answers} answers, {verdict.tokens} tokens.")
    return 0
