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
from ...config.server_args import ServerArgs, add_arguments, from_namespace, option
from ...errors import StartupError
from ...logs import one_line
from ...server.transcripts.header import MODEL_FLAGS, Header, Json
from ...version import NUMERICS_VERSION
from ..jsonl import InputError
from ..remote import Remote, base_url
from .format import Transcript, read_transcript
from .models import Model, served, started
from .prompts import read_prompts
from .run import run
from .verify import Verdict, numerics_advice, verify

T = TypeVar("T")

USAGE = "%(prog)s FILE [options]"
# Exit statuses; 2 is for bad input.
WRONG = 1
OTHER_SETUP = 3


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A transcript's flags become defaults, so a message may quote the file."""
        super().error(one_line(message))


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="ask this deepseek-det server, and load no model")
    add_arguments(parser, required=False)
    parser.set_defaults(enable_deterministic_inference=True, log_level="warning")


def _check_model_flags(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.url is not None:
        for name in ServerArgs.model_fields:
            if name != "api_key" and getattr(options, name) != parser.get_default(name):
                raise StartupError(f"{option(name)} cannot go with --url: it is the server's flag")
    if options.fresh_seeds:
        raise StartupError(
            "--fresh-seeds: a transcript must be repeatable; give each row its own sampling_seed, "
            "or use --independent-samples"
        )
    if options.transcript_dir is not None:
        raise StartupError("--transcript-dir: only the server records its answers")


def _json_object(text: str) -> Json:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _with_model(options: argparse.Namespace, work: Callable[[Model], Awaitable[T]]) -> T:
    async def start_and_work() -> T:
        if options.url is not None:
            return await work(await served(Remote(base_url(options.url), options.api_key)))
        args = from_namespace(options)
        print(f"Loading {args.model_path!r}", file=sys.stderr)
        async with started(args) as (_, model):
            return await work(model)

    return asyncio.run(start_and_work())


def run_command(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog, USAGE, "Answer a file of prompts, and write a transcript. A stopped run resumes."
    )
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
    _add_model_flags(parser)
    options = parser.parse_args(argv)
    if options.model_path is None and options.url is None:
        parser.error("give --model-path or --url")
    _check_model_flags(parser, options)
    prompts = read_prompts(
        options.prompts, options.prompt_key, options.sampling_params, options.apply_chat_template
    )
    if options.chat_template and not any(prompt.is_chat for prompt in prompts):
        raise InputError(
            f"--chat-template would have no effect: {options.prompts} has no messages; "
            "--apply-chat-template sends each text as a user's message"
        )
    if odd := [prompt.record for prompt in prompts if prompt.has_nonfinite_label]:
        print(
            f"JSON has no NaN or Infinity, so such labels become null, first on {odd[0].place}",
            file=sys.stderr,
        )
    output = options.output or options.prompts.with_suffix(".transcript.jsonl")
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise InputError(f"--output {output}: it must be a regular file in a folder that exists")
    kept, failed = _with_model(options, partial(run, prompts=prompts, path=output))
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
    names = ["skip_tokenizer_init", "dtype", "reasoning_parser", "tool_call_parser"]
    names.append("sampling_defaults")
    # Whoever names a model means that model:
    # a transcript must not be able to swap its weights, config or template.
    if options.model_path is None:
        names += [*MODEL_FLAGS, "context_length", "chat_template"]
    if flags.get("device") == "cpu":
        names.append("device")
    else:
        here = detect_hardware(options.device)
        is_same_gpu = header.setup.fingerprint_parts.get("processor") == f"sm{here.capability}"
        if is_same_gpu and flags.get("attention_backend") in list(here.libraries):
            names.append("attention_backend")
    return {name: flags[name] for name in names if name in flags}


def _report_other_setup(lines: list[str]) -> int:
    for line in lines:
        print(one_line(line))
    print(
        "NOT CHECKED: the transcript comes from another setup, "
        "so its answers are neither right nor wrong here."
    )
    return OTHER_SETUP


def _report(verdict: Verdict, transcript: Transcript) -> int:
    if verdict.mismatches:
        return _report_other_setup(verdict.mismatches)
    setup = transcript.header.setup
    for line in verdict.faults + verdict.doubts + verdict.notes:
        print(one_line(line))
    print(one_line(f"Fingerprint {setup.fingerprint}, weights {setup.weights}"))
    if verdict.unchecked:
        print(f"Not checked: {', '.join(map(ascii, verdict.unchecked))}")
    total = sum(len(record.value["answers"]) for record in transcript.records)
    if verdict.faults:
        print(f"FAILED: {verdict.answers} of {total} answers are right.")
        return WRONG
    if verdict.doubts:
        print(
            f"NOT CHECKED: {verdict.answers} of {total} answers are right. "
            "The others may come from another setup."
        )
        return OTHER_SETUP
    if not verdict.answers and transcript.header.is_recording:
        raise InputError(f"{transcript.path} has no answer that can be checked")
    count = verdict.answers if verdict.answers == total else f"{verdict.answers} of {total}"
    print(f"VERIFIED: {count} answers, {verdict.tokens} tokens.")
    return 0


def verify_command(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    parser = _Parser(
        prog,
        USAGE,
        "Check a transcript. The model and its flags default to those that the transcript names.",
    )
    parser.epilog = (
        "Exit status: 0 verified, 1 altered, 2 bad input, 3 another fingerprint, "
        "weights, tokenizer or chat settings."
    )
    parser.add_argument(
        "transcript", metavar="FILE", type=Path, help="written by run, or by a server"
    )
    _add_model_flags(parser)
    options = parser.parse_args(argv)
    _check_model_flags(parser, options)
    transcript = read_transcript(options.transcript)
    if options.url is None:
        if advice := numerics_advice(transcript.header, NUMERICS_VERSION):  # before a long load
            return _report_other_setup(advice)
        parser.set_defaults(**_recorded_flags(transcript.header, options))
        options = parser.parse_args(argv)
    return _report(_with_model(options, partial(verify, transcript=transcript)), transcript)
