"""Check a transcript. The model and its flags default to those that the transcript names.

The exit status is 0 if every answer that was to be checked is right, 1 if something is altered, 2
for bad input, and 3 if some answers cannot be checked here.
"""

import argparse
import random
import re
import sys
from functools import partial
from itertools import chain
from pathlib import Path

from ..config.hardware import EMULATED_HOPPER, Hardware, detect_hardware
from ..config.server_args import ServerArgs, option
from ..errors import InputError
from ..logs import one_line
from ..transcripts.format import Header, Json
from ..transcripts.header import MODEL_FLAGS
from ..transcripts.reading import Transcript, read_transcript
from ..transcripts.verify import Verdict, other_release, verify
from .answerers import add_model_flags, given_flags, with_answerer
from .arguments import positive

ALTERED = 1
NOT_CHECKED = 3


def _ranges(text: str) -> list[range]:
    ranges = []
    for item in text.split(","):
        found = re.fullmatch(r" *([0-9]{1,12})(?:-([0-9]{1,12}))? *", item)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise argparse.ArgumentTypeError(f"{item!r} is no number, nor a range such as 20-29")
        ranges.append(range(int(found[1]), int(found[2] or found[1]) + 1))
    return ranges


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "transcript", metavar="FILE", type=Path, help="written by run, or by a server"
    )
    subset = parser.add_mutually_exclusive_group()
    subset.add_argument(
        "--requests", metavar="LIST", type=_ranges, help="check only these, such as 0,7,20-29"
    )
    subset.add_argument(
        "--sample", metavar="N", type=positive, help="check only N requests, picked at random"
    )
    add_model_flags(parser)


def _places(options: argparse.Namespace, transcript: Transcript) -> list[int] | None:
    """The lines to check, or None for all."""
    count = len(transcript.lines)
    if options.sample:  # from the system's randomness, which the file's maker cannot foresee
        return sorted(random.SystemRandom().sample(range(count), min(options.sample, count)))
    if not options.requests:
        return None
    if (last := max(own.stop for own in options.requests) - 1) >= count:
        raise InputError(f"--requests {last}: {transcript.path} has {count}, numbered from 0")
    return sorted(set(chain(*options.requests)))


def _ran_on(header: Header, hardware: Hardware) -> bool:
    """Whether the transcript is from such a GPU, with these versions of its libraries."""
    parts = header.fingerprint_parts
    libraries = parts.get("libraries")
    has_libraries = isinstance(libraries, dict) and libraries.items() <= hardware.libraries.items()
    return parts.get("processor") == f"sm{hardware.capability}" and has_libraries


def _machine_flags(header: Header, given: Json) -> Json:
    """Choose the transcript's own kind of machine, or else the emulation if that has its bits."""
    if not str(header.fingerprint_parts.get("processor")).startswith("sm"):
        return {"device": "cpu"}
    backend = header.flags.get("attention_backend")
    here = detect_hardware(given.get("device"))
    can_emulate = given.get("device") != "cuda" and _ran_on(header, EMULATED_HOPPER)
    if given.get("emulate_hopper") or (can_emulate and not _ran_on(header, here)):
        return {"emulate_hopper": True, "attention_backend": backend}
    is_same_gpu = header.fingerprint_parts.get("processor") == f"sm{here.capability}"
    return {"attention_backend": backend} if is_same_gpu and backend in list(here.libraries) else {}


def _recorded_flags(header: Header, given: Json) -> Json:
    """Return the flags that bring this machine as near to the transcript's setup as it can come."""
    flags = header.flags
    names = ["skip_tokenizer_init", "dtype", "reasoning_parser", "tool_call_parser"]
    names.append("sampling_defaults")
    # A transcript must not swap the weights, config or template of a model that the user names.
    if "model_path" not in given:
        names += [*MODEL_FLAGS, "context_length", "chat_template"]
    return {name: flags[name] for name in names if name in flags} | _machine_flags(header, given)


def _model_notes(flags: Json) -> list[str]:
    """Name the flags under which a model's name does not mean the published model."""
    return [
        f"The model was run with {option(name)} {flags[name]!r}."
        for name in ("load_format", "json_model_override_args", "tokenizer_path", "chat_template")
        if flags.get(name) not in (None, ServerArgs.model_fields[name].default)
    ]


def _report(verdict: Verdict, transcript: Transcript, places: list[int] | None = None) -> int:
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
    lines = transcript.lines if places is None else [transcript.lines[at] for at in places]
    total = sum(len(line.answers) for line in lines)
    if places is not None:
        print(f"Requests checked, of {len(transcript.lines)}: {','.join(map(str, places))}")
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
    extent = " IN PART" if len(lines) < len(transcript.lines) else ""
    print(f"VERIFIED{extent}: {total} answers, {verdict.tokens} tokens.")
    return 0


def main(options: argparse.Namespace) -> int:
    flags = given_flags(options)
    transcript = read_transcript(options.transcript)
    if advice := other_release(transcript.header):
        return _report(Verdict(mismatches=[advice]), transcript)
    places = _places(options, transcript)
    if options.url is None:
        flags = _recorded_flags(transcript.header, flags) | flags
    if flags.get("emulate_hopper"):
        print("Emulating the GPU on this CPU; --sample N checks fewer requests", file=sys.stderr)
    work = partial(verify, transcript=transcript, places=places)
    verdict = with_answerer(options.url, flags, work)
    verdict.notes += _model_notes(flags)
    return _report(verdict, transcript, places)
