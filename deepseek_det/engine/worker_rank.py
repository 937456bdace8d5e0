"""A rank other than 0, which repeats each of rank 0's steps.

It runs as `python -m deepseek_det.engine.worker_rank RANK FLAGS`.
"""

import json
import logging
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from ..config.server_args import ServerArgs
from ..distributed.processes import BYSTANDER, calm_collector, ignore_signals
from ..errors import EngineError, StartupError
from ..logs import configure_logging
from .messages import decode

if TYPE_CHECKING:
    from ..distributed.parallel import Parallel
    from .startup import Plan

logger = logging.getLogger("deepseek_det.engine.worker_rank")


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(BYSTANDER)


def follow(plan: "Plan", parallel: "Parallel") -> None:
    """Build a core, and run it on rank 0's commands until a `Shutdown`."""
    from .startup import build_core

    core, _ = build_core(plan, parallel)
    calm_collector()
    core.run(lambda wait: decode(parallel.broadcast_bytes()), lambda events: None)


def _serve(args: ServerArgs, rank: int, work: Callable[["Plan", "Parallel"], None]) -> None:
    # These import torch, which is slow, so signals are dealt with first.
    from ..distributed.connections.rendezvous import STOPPED, Rendezvous
    from ..distributed.group import Group
    from .startup import make_plan

    rendezvous = Rendezvous.visit(args, rank)
    leaving = threading.Lock()

    def leave(failure: str | None = None) -> NoReturn:
        """Exit at once from any thread, as the other may be in a wait that nothing will end."""
        with leaving:
            if failure:
                rendezvous.end(failure)
            reason = rendezvous.ending() or "another rank has gone"
            is_unreported = args.node_rank or rendezvous.has_lost_rank_0  # or rank 0 reports it
            if is_unreported and reason != STOPPED:
                logger.error("Rank %d stops: %s", rank, reason)
            rendezvous.leave()
            if reason == STOPPED:
                os._exit(0)
            os._exit(1 if failure == reason else BYSTANDER)

    try:
        rendezvous.args = rendezvous.leaders_args()  # the group's layout follows from them too
        plan = make_plan(rendezvous.args, rank)
        work(plan, Group(rendezvous, plan.device, when_broken=leave))
    except EngineError:
        leave()
    except StartupError as error:
        leave(f"rank {rank}: {error}")
    except Exception as error:
        logger.exception("Rank %d failed", rank)
        leave(f"rank {rank} failed: {type(error).__name__}: {error}")


def main(work: Callable[["Plan", "Parallel"], None] = follow) -> None:
    ignore_signals()
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    configure_logging("error")  # rank 0 logs the same steps
    try:
        _serve(ServerArgs(**json.loads(sys.argv[2])), int(sys.argv[1]), work)
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
