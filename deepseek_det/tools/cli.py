"""The `deepseek-det` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import EngineError, InputError, RemoteError, RequestError, StartupError
from ..logs import one_line
from ..version import __version__


class Command(NamedTuple):
    # The module has `add_arguments(parser)` and `main(options)`. Some modules import torch, which
    # takes seconds, so only the chosen one is imported.
    module: str
    summary: str


COMMANDS = {
    "plan": Command("plan", "list the layouts in which a model fits"),
    "selftest": Command("selftest.command", "test that this machine's cards work together"),
    "digests": Command("digests.command", "test whether this GPU gives an H100's bits"),
    "check": Command("checker.command", "test that running servers give the same bits"),
    "demo": Command("demo", "ask two small models the same thing alone and in a crowd"),
    "run": Command("run", "answer a file of prompts, and write a transcript"),
    "verify": Command("verify", "check a transcript, without generating it again"),
    "diff": Command("diff.command", "show where two transcripts differ"),
    "locate": Command("locate", "name the first operation in which two servers differ"),
}


def _serve(argv: list[str]) -> int:
    """Start the server. It parses its own flags, since it also knows SGLang's."""
    from .. import launch_server

    launch_server.main(["--model-path", *argv] if argv and not argv[0].startswith("-") else argv)
    return 0


def _run(command: Command, parser: argparse.ArgumentParser, argv: list[str]) -> int:
    module = importlib.import_module(f"{__package__}.{command.module}")
    parser.description = module.__doc__
    module.add_arguments(parser)
    return int(module.main(parser.parse_intermixed_args(argv)))


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        "deepseek-det", description="Deterministic inference for DeepSeek models."
    )
    parser.add_argument("--version", action="version", version=f"deepseek-det {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    subparsers.add_parser("serve", help="serve a model over HTTP")
    for name, command in COMMANDS.items():
        subparsers.add_parser(name, help=command.summary)
    name = parser.parse_args(argv[:1]).command
    try:
        if name == "serve":
            return _serve(argv[1:])
        return _run(COMMANDS[name], subparsers.choices[name], argv[1:])
    except (StartupError, RequestError, EngineError, InputError, RemoteError, OSError) as error:
        print(f"error: {one_line(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted." + " The same command resumes." * (name == "run"), file=sys.stderr)
        return 130
