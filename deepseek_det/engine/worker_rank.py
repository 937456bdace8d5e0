"""A rank other than 0, as `python -m deepseek_det.engine.worker_rank RANK FLAGS`.

It repeats each step of rank 0's.
"""

import json
import logging
import os
import sys
import threading
from typing import NoReturn

from ..config.server_args import ServerArgs
from ..distributed.processes import BYSTANDER, calm_collector, ignore_signals
from ..errors import EngineError, StartupError
from ..logs import configure_logging
from .messages import decode

logger = logging.getLogger("deepseek_det.engine.worker_rank")


def _leave_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(BYSTANDER)


def _serve(args: ServerArgs, rank: int) -> None:
    # These import torch, which is slow, so signals are dealt with first.
    from ..distributed.group import Group
    from ..distributed.rendezvous import STOPPED, Rendezvous
    from .startup import build_core, make_plan

    rendezvous = Rendezvous.visit(args, rank)
    leaving = threading.Lock()

    def leave(failure: str | None = None) -> NoReturn:
        """From any thread, and without unwinding:
        the other thread may be in a wait that nothing will end.
        """
        with leaving:
            if failure:
                rendezvous.end(failure)
            reason = rendezvous.ending() or "another rank has gone, or does not answer"
            if args.node_rank and reason != STOPPED:  # on machine 0, rank 0 reports it
                logger.error("Rank %d stops: %s", rank, reason)
            rendezvous.leave()
            if reason == STOPPED:
                os._exit(0)
            os._exit(1 if failure == reason else BYSTANDER)

    try:
        rendezvous.args = rendezvous.leaders_args()  # the group's layout follows from them too
        plan = make_plan(rendezvous.args, rank)
        group = Group(rendezvous, plan.device, when_broken=leave)
        core, _ = build_core(plan, group)
        calm_collector()
        core.run(lambda wait: decode(group.broadcast_bytes()), lambda events: None)
    except EngineError:
        leave()
    except StartupError as error:
        leave(f"rank {rank}: {error}")
    except Exception as error:
        logger.exception("Rank %d failed", rank)
        leave(f"rank {rank} failed: {type(error).__name__}: {error}")


def main() -> None:
    ignore_signals()
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    configure_logging("error")  # rank 0 logs the same steps
    try:
        _serve(ServerArgs(**json.loads(sys.argv[2])), int(sys.argv[1]))
    except StartupError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
