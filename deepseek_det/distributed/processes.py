"""Starts and stops the engine's child processes.

They get their flags as JSON, and import no script of the user's.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Any

from ..config.server_args import ServerArgs

BYSTANDER = 3  # a worker rank's status when it stopped only because another rank had failed
STOP_SECONDS = 3
WORKER_RANK = "engine.worker_rank"
YOUNG_OBJECTS = 100_000  # between collections: more than a step makes and frees again


def spawn(
    module: str, *arguments: str, environment: dict[str, str] | None = None, **options: Any
) -> subprocess.Popen:
    """Run a module of this package, with the imports that this process would find."""
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-m", f"deepseek_det.{module}", *arguments]
    return subprocess.Popen(command, env={**(environment or {}), **os.environ, **path}, **options)


def ignore_signals() -> None:
    """Ignore SIGINT and SIGTERM, which may be sent to the whole process group.

    The parent drains its requests first, and then stops its children.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def calm_collector() -> None:
    """Make garbage collections rare, once start-up is over.

    Python's defaults promote a large step's objects, and then keep walking the whole queue.
    """
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)


class WorkerRanks:
    """This machine's ranks, other than 0.

    Each leaves when its standard input ends, so none outlives this process.
    """

    def __init__(self, args: ServerArgs, ranks: Iterable[int], module: str = WORKER_RANK) -> None:
        threads = {
            "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) * args.nnodes // args.tp_size, 1))
        }
        self._processes = {
            rank: spawn(
                module,
                str(rank),
                json.dumps(dict(args)),
                environment=threads,
                stdin=subprocess.PIPE,
            )
            for rank in ranks
        }

    def any_ended(self) -> bool:
        return any(process.poll() is not None for process in self._processes.values())

    def failure(self, innocent: tuple[int, ...] = (0, BYSTANDER)) -> str | None:
        for rank, process in self._processes.items():
            if process.poll() not in (None, *innocent):
                return f"rank {rank} ended with status {process.returncode}"
        return None

    def stop(self) -> None:
        """Give the ranks a moment to leave by themselves, and then kill them."""
        deadline = time.monotonic() + STOP_SECONDS
        for process in self._processes.values():
            try:
                process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            if process.stdin:
                process.stdin.close()
