"""The link to a core's thread."""

import threading

from deepseek_det.client import ipc
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.engine import worker
from deepseek_det.engine.messages import Failed


def test_closing_gives_up_on_a_thread_once_the_watchdog_has(monkeypatch):
    released = threading.Event()
    returned = threading.Event()

    def hang(args, inbox, send):
        inbox.get()
        send([Failed("a step has not ended")])
        released.wait(10)
        returned.set()

    monkeypatch.setattr(worker, "run_core", hang)
    monkeypatch.setattr(ipc, "CLEAN_UP_SECONDS", 0.01)
    events = []
    ipc.ThreadLink(ServerArgs("unused"), events.extend).close()
    assert events == [Failed("a step has not ended")] and not returned.is_set()
    released.set()
