"""The link to a core's thread."""

import io
import threading
from dataclasses import replace

import pytest

from deepseek_det.client import ipc
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.engine import worker
from deepseek_det.engine.messages import LARGE_BYTES, Failed, decode, encode, framed, read_frames
from deepseek_det.sampling.params import TokenLogprobs
from deepseek_det.scheduler.request import OutputDelta

from ..helpers import make_request


@pytest.mark.parametrize("count", [1, LARGE_BYTES // 20])
def test_a_delta_of_any_size_keeps_every_bit_of_its_log_probs(count):
    entry = TokenLogprobs(-0.0, 7, [(-1 / 3, 7), (float("-inf"), 2)], [])
    sent = [OutputDelta(3, [7], [entry], [entry] * count, weight_version="\n", finish="stop")]
    assert repr(list(read_frames(io.BytesIO(framed(sent) * 2)))) == repr([sent, sent])
    with pytest.raises(ValueError, match="truncated"):
        list(read_frames(io.BytesIO(framed(sent)[:-1])))


def test_a_prompt_arrives_whole_also_when_a_rank_passes_it_on():
    sent = make_request(3, [0, 2**31 - 1, 7], 5, drafts=[4])
    (received,) = decode(encode(decode(encode([sent]))))
    assert replace(received, prompt=list(received.prompt)) == sent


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
