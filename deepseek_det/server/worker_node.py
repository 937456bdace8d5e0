"""A machine other than 0: it runs its ranks, and answers an orchestrator's probes."""

import logging
import signal
import socket
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

from ..config.server_args import ServerArgs
from ..distributed.processes import WorkerRanks
from ..distributed.topology import local_ranks, meeting_place
from ..errors import EngineError

logger = logging.getLogger(__name__)

HEALTH_PATHS = ("/health", "/health_generate")


class _Probes(BaseHTTPRequestHandler):
    """The process ends with any of its ranks, so it is healthy for as long as it answers."""

    timeout = 10

    def do_GET(self) -> None:
        is_probe = urlsplit(self.path).path in HEALTH_PATHS
        self.send_response_only(HTTPStatus.OK if is_probe else HTTPStatus.NOT_FOUND)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *arguments: object) -> None:
        logger.debug(format, *arguments)


def _answer_probes(host: str, port: int) -> None:
    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = True
        daemon_threads = True

    try:
        server = Server((host, port), _Probes)
    except (OSError, TypeError) as error:  # the command may name an address of machine 0
        logger.warning("/health is not served: cannot listen on %s:%d: %s", host, port, error)
        return
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _wait(workers: WorkerRanks, shutdown_timeout: float) -> None:
    """Return when a rank has ended. After SIGTERM, machine 0 gets time to finish its requests."""
    signals: list[float] = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(time.monotonic()))
    while not (workers.any_ended() or signals):
        time.sleep(0.1)
    if signals:
        logger.info("Stopping once machine 0 has stopped; a second signal stops at once")
    while not workers.any_ended():
        if len(signals) > 1 or time.monotonic() > signals[0] + shutdown_timeout:
            raise EngineError("this machine was stopped before machine 0")
        time.sleep(0.1)


def run_worker_node(args: ServerArgs) -> None:
    """Run this machine's ranks until machine 0 shuts down. Any other ending is an EngineError."""
    ranks = local_ranks(args)
    host, port = meeting_place(args)
    logger.info("Ranks %d to %d are joining %s:%d", ranks[0], ranks[-1], host, port)
    _answer_probes(args.host, args.port)
    workers = WorkerRanks(args, ranks)
    try:
        _wait(workers, args.shutdown_timeout)
        failure = workers.failure()
        if not failure and workers.failure(innocent=(0,)):
            failure = "a rank on another machine failed"
    finally:
        workers.stop()
    if failure:
        raise EngineError(failure)
