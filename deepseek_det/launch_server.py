"""python -m deepseek_det.launch_server --model-path MODEL --enable-deterministic-inference"""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace

from .errors import EngineError, StartupError
from .logs import configure_logging, one_line
from .server_args import parse_args


def main(argv: Sequence[str] | None = None) -> None:
    """Returns after a clean stop. A failure exits with status 1 and one line."""
    try:
        args = parse_args(argv)
        configure_logging(args.log_level)
        if args.node_rank > 0:
            from .engine.ranks import follow

            follow(replace(args, api_key=None))
        else:
            from .server.lifecycle import serve  # FastAPI is slow to import, and --help does without it

            asyncio.run(serve(args))
    except (StartupError, EngineError) as error:
        sys.exit(f"error: {one_line(str(error))}")


if __name__ == "__main__":
    main()
