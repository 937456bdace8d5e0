"""python -m deepseek_det.launch_server --model-path MODEL --enable-deterministic-inference"""

import asyncio
import logging
import socket
import sys
from collections.abc import Sequence

import uvicorn

from .errors import StartupError
from .frontend.client import Client
from .frontend.links import ProcessLink
from .logs import configure_logging
from .server.app import make_app
from .server_args import ServerArgs, parse_args

logger = logging.getLogger("deepseek_det.launch_server")


async def _serve(args: ServerArgs) -> None:
    try:
        listener = socket.create_server((args.host, args.port), backlog=4096)
    except OSError as error:
        raise StartupError(f"cannot listen on {args.host}:{args.port}: {error.strerror}") from error
    client = Client(args, ProcessLink)
    await client.start()
    try:
        logger.info("The server is fired up and ready to roll!")
        await uvicorn.Server(uvicorn.Config(make_app(client), log_level="warning")).serve([listener])
    finally:
        client.close()


def main(argv: Sequence[str] | None = None) -> None:
    try:
        args = parse_args(argv)
        configure_logging(args.log_level)
        asyncio.run(_serve(args))
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
