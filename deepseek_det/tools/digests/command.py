"""Check whether this GPU, with these libraries, gives an H100's bits.

It runs small models with random weights, and downloads nothing. The exit status is 0 if every
model's answers are the H100's, and 1 if not.
"""

import argparse
import json
from pathlib import Path

from ...errors import StartupError
from .measure import MODELS, measure

FOLDER = Path(__file__).parent


def hopper_digests(backend: str) -> dict[str, dict[str, str]]:
    (path,) = FOLDER.glob(f"{backend}-sm90-*.json")
    return dict(json.loads(path.read_text()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--attention-backend", choices=("triton", "fa3"), default="triton")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="default: all of the backend's")


def main(options: argparse.Namespace) -> int:
    backend = options.attention_backend
    names = options.models or list(MODELS[backend])
    if unknown := [name for name in names if name not in MODELS[backend]]:
        raise StartupError(f"--models {unknown[0]}: choose from {', '.join(MODELS[backend])}")
    different = 0
    for name in names:
        found = measure(backend, name, device="cuda")
        expected = hopper_digests(backend)[name]
        if found["inputs"] != expected["inputs"]:
            print(f"This CPU draws other weights for {name}, so the H100's answers are emulated")
            expected = measure(backend, name, emulate_hopper=True)
        is_same = found["answers"] == expected["answers"]
        different += not is_same
        print(f"{name:16}{'the same bits' if is_same else 'OTHER BITS'}", flush=True)
    print(f"{len(names) - different} of {len(names)} models give an H100's bits.")
    return 1 if different else 0
