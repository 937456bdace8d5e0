"""python -m deepseek_det.launch_server --model-path MODEL --enable-deterministic-inference"""

import asyncio
import sys
from collections.abc import Sequence

from .config.server_args import parse_args
from .errors import EngineError, StartupError
from .logs import configure_logging, one_line


def main(argv: Sequence[str] | None = None) -> None:
    """Returns after a clean stop. A failure exits with status 1 and one line."""
    try:
        args = parse_args(argv)
        configure_logging(args.log_level)
        if args.node_rank > 0:
            from .distributed.processes import run_worker_node

            run_worker_node(args.replace(api_key=None))
        else:
            # FastAPI is slow to import, and --help does without it.
            from .server.lifecycle import serve

            asyncio.run(serve(args))
    except (StartupError, EngineError) as error:
        sys.exit(f"error: {one_line(str(error))}")


if __name__ == "__main__":
    main()
