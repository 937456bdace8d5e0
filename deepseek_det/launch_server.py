"""python -m deepseek_det.launch_server --model-path MODEL --enable-deterministic-inference"""

import asyncio
import logging
import shlex
import sys
from collections.abc import Sequence

from .config.config_file import with_config
from .config.launch_flags import SortedFlags, sort_flags
from .config.server_args import parse_args
from .distributed.nccl_settings import confine_if_local
from .errors import EngineError, StartupError
from .logs import configure_logging, one_line

logger = logging.getLogger("deepseek_det.launch_server")  # its own name may be __main__


def _accepted_flags(argv: Sequence[str]) -> SortedFlags:
    """Exit with status 2 if any flag is refused."""
    try:
        flags = sort_flags(with_config(argv))
    except StartupError as error:
        flags = SortedFlags(argv=[], ignored=[], refused=[str(error)], nearest=[])
    if not flags.refused:
        return flags
    for refusal in flags.refused:
        print(f"error: {one_line(refusal)}", file=sys.stderr)
    if flags.nearest:
        command = one_line(shlex.join(["deepseek-det", "serve", *flags.nearest]))
        print(f"The nearest command without those flags: {command}", file=sys.stderr)
    sys.exit(2)


def main(argv: Sequence[str] | None = None) -> None:
    """Serve until stopped. A failure exits with status 1, and refused flags with status 2."""
    flags = _accepted_flags(sys.argv[1:] if argv is None else argv)
    try:
        args = parse_args(flags.argv)
        configure_logging(args.log_level)
        for note in flags.ignored:
            logger.info("Ignoring %s", note)
        confine_if_local(args)
        if args.node_rank > 0:
            from .server.worker_node import run_worker_node

            run_worker_node(args.without_keys())
        else:
            # FastAPI is slow to import, and --help does without it.
            from .server.lifecycle import serve

            asyncio.run(serve(args))
    except (StartupError, EngineError) as error:
        sys.exit(f"error: {one_line(str(error))}")


if __name__ == "__main__":
    main()
