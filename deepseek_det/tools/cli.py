"""The `deepseek-det` command. Each subcommand imports only what it needs."""

import argparse
import sys
from collections.abc import Sequence

from ..errors import EngineError, RequestError, StartupError
from ..logs import one_line
from ..version import __version__
from .jsonl import InputError
from .remote import RemoteError

COMMANDS = {
    "serve": "serve a model over HTTP: serve MODEL --enable-deterministic-inference",
    "plan": "list the layouts in which a model fits: plan MODEL --gpus 8 --gpu-memory 141",
    "check": "test that running servers give the same bits, however they are asked",
    "demo": "ask two small models the same thing alone and in a crowd",
    "run": "answer a file of prompts, and write a transcript",
    "verify": "check a transcript, without generating it again",
    "diff": "show where two transcripts differ, in setup and in answers",
}


def _dispatch(command: str, argv: list[str]) -> int:
    if command == "serve":
        from .. import launch_server

        launch_server.main(
            ["--model-path", *argv] if argv and not argv[0].startswith("-") else argv
        )
        return 0
    if command == "check":
        from .checker.command import main as subcommand
    elif command == "plan":
        from .plan import main as subcommand
    elif command == "demo":
        from .demo import main as subcommand
    elif command == "run":
        from .transcripts.commands import run_command as subcommand
    elif command == "diff":
        from .diff.command import main as subcommand
    else:
        from .transcripts.commands import verify_command as subcommand
    return subcommand(argv, f"deepseek-det {command}")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        "deepseek-det", description="Deterministic inference for DeepSeek models."
    )
    parser.add_argument("--version", action="version", version=f"deepseek-det {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    command = parser.parse_args(argv[:1]).command
    try:
        return _dispatch(command, argv[1:])
    except (StartupError, RequestError, EngineError, InputError, RemoteError, OSError) as error:
        print(f"error: {one_line(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted." + " The same command resumes." * (command == "run"), file=sys.stderr)
        return 130
