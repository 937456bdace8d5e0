"""Check a transcript. The model and its flags default to those that the transcript names.

The exit status is 0 if every answer is right, 1 if something is altered, 2 for bad input, and 3 if
some answers cannot be checked here.
"""

import argparse
from functools import partial
from pathlib import Path

from ..config.hardware import detect_hardware
from ..config.server_args import ServerArgs, option
from ..errors import InputError
from ..logs import one_line
from ..transcripts.format import Header, Json
from ..transcripts.header import MODEL_FLAGS
from ..transcripts.reading import Transcript, read_transcript
from ..transcripts.verify import Verdict, other_release, verify
from .answerers import add_model_flags, given_flags, with_answerer

ALTERED = 1
NOT_CHECKED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "transcript", metavar="FILE", type=Path, help="written by run, or by a server"
    )
    add_model_flags(parser)


def _recorded_flags(header: Header, given: Json) -> Json:
    """Return the flags that bring this machine as near to the transcript's setup as it can come."""
    flags = header.flags
    names = ["skip_tokenizer_init", "dtype", "reasoning_parser", "tool_call_parser"]
    names.append("sampling_defaults")
    # A transcript must not swap the weights, config or template of a model that the user names.
    if "model_path" not in given:
        names += [*MODEL_FLAGS, "context_length", "chat_template"]
    if flags.get("device") == "cpu":
        names.append("device")
    else:
        here = detect_hardware(given.get("device"))
        is_same_gpu = header.fingerprint_parts.get("processor") == f"sm{here.capability}"
        if is_same_gpu and flags.get("attention_backend") in list(here.libraries):
            names.append("attention_backend")
    return {name: flags[name] for name in names if name in flags}


def _model_notes(flags: Json) -> list[str]:
    """Name the flags under which a model's name does not mean the published model."""
    return [
        f"The model was run with {option(name)} {flags[name]!r}."
        for name in ("load_format", "json_model_override_args", "tokenizer_path", "chat_template")
        if flags.get(name) not in (None, ServerArgs.model_fields[name].default)
    ]


def _report(verdict: Verdict, transcript: Transcript) -> int:
    for line in verdict.mismatches + verdict.faults + verdict.doubts + verdict.notes:
        print(one_line(line))
    if verdict.mismatches:
        print(
            "NOT CHECKED: the transcript comes from another setup, "
            "so its answers are neither right nor wrong here."
        )
        return NOT_CHECKED
    header = transcript.header
    print(one_line(f"Fingerprint {header.fingerprint}, weights {header.weights}"))
    if verdict.unchecked_keys:
        print(f"Not checked: {', '.join(map(ascii, verdict.unchecked_keys))}")
    total = sum(len(line.answers) for line in transcript.lines)
    if verdict.faults:
        print(f"FAILED: {verdict.answers} of {total} answers are right.")
        return ALTERED
    if verdict.doubts:
        print(
            f"NOT CHECKED: {verdict.answers} of {total} answers are right. "
            "The rest of the file cannot be judged here."
        )
        return NOT_CHECKED
    if not total:
        raise InputError(f"{transcript.path} has no answer that can be checked")
    print(f"VERIFIED: {total} answers, {verdict.tokens} tokens.")
    return 0


def main(options: argparse.Namespace) -> int:
    flags = given_flags(options)
    transcript = read_transcript(options.transcript)
    if advice := other_release(transcript.header):
        return _report(Verdict(mismatches=[advice]), transcript)
    if options.url is None:
        flags = _recorded_flags(transcript.header, flags) | flags
    verdict = with_answerer(options.url, flags, partial(verify, transcript=transcript))
    verdict.notes += _model_notes(flags)
    return _report(verdict, transcript)
