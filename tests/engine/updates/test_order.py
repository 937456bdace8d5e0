"""A control takes effect between the requests that came before it and those that came after.

Stepped by hand.
"""

import shutil
from collections import defaultdict
from dataclasses import replace

import pytest

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.engine.calls import GetLoad
from deepseek_det.engine.messages import Abort, Call, Reply
from deepseek_det.engine.startup import start_core
from tests.engine.driver import call
from tests.helpers import make_request, random_prompt

CALL = 1000


def tight_core(folder, **flags):
    """Its pool is too small for its requests to run to their ends together."""
    flags |= {"max_total_tokens": 64, "chunked_prefill_size": 16, "weight_version": "old"}
    return start_core(
        ServerArgs(str(folder), device="cpu", enable_deterministic_inference=True, **flags)
    )[0]


def requests(ids):
    return [
        make_request(
            number,
            random_prompt(12, number % 4),
            14,
            temperature=1.0,
            return_logprob=True,
            incremental=True,
        )
        for number in ids
    ]


def update(folder, **arguments):
    return call(
        CALL,
        "update_weights_from_disk",
        {"model_path": str(folder), "weight_version": "new", **arguments},
    )


class Log:
    def __init__(self):
        self.scores = defaultdict(list)
        self.versions = defaultdict(set)
        self.last = {}
        self.replies = {}

    def step(self, core, *commands):
        for event in core.step(list(commands)):
            if isinstance(event, Reply):
                self.replies[event.id] = event
            else:
                self.scores[event.id] += event.output_logprobs
                self.versions[event.id].add(event.weight_version)
                self.last[event.id] = event
        return self

    def run(self, core, *commands):
        self.step(core, *commands)
        for _ in range(500):
            if not core.busy:
                return self
            self.step(core)
        raise AssertionError("the core never rests")


@pytest.fixture(scope="module")
def expected(versions):
    return [
        Log().run(tight_core(version.folder), *requests(range(4))).scores for version in versions
    ]


@pytest.mark.parametrize("overlap", [True, False])
def test_a_request_sees_one_version_even_if_it_was_preempted(overlap, versions, expected):
    core = tight_core(versions[0].folder, disable_overlap_schedule=not overlap)
    log = Log()
    log.step(core, *requests(range(4)))
    while not any(request.retractions for request in core.scheduler.waiting.values()):
        assert core.busy
        log.step(core)
    log.run(core, update(versions[1].folder), *requests(range(4, 8)))
    assert log.replies[CALL].refusal is None
    for number in range(8):
        assert log.scores[number] == expected[number // 4][number % 4]
        assert log.versions[number] == {("old", "new")[number // 4]}
    assert core.load(audit=True)["leaked_slots"] == 0


def test_abort_all_requests_ends_the_earlier_ones_unless_the_update_is_refused(
    versions, expected, tmp_path
):
    core = tight_core(versions[0].folder)
    log = Log()
    log.step(core, *requests(range(4))).step(core, update(tmp_path, abort_all_requests=True))
    assert log.replies[CALL].refusal and not any(event.finish for event in log.last.values())
    log.run(core, update(versions[1].folder, abort_all_requests=True), *requests([4]))
    assert [log.last[number].finish for number in range(5)] == ["abort"] * 4 + ["length"]
    assert log.scores[4] == expected[1][0]


def test_a_checkpoint_that_is_damaged_while_the_update_waits_is_refused(
    versions, expected, tmp_path
):
    core = tight_core(versions[0].folder)
    folder = shutil.copytree(versions[1].folder, tmp_path / "copy")
    log = Log().step(core, *requests([0]), update(folder), *requests([1]))
    (folder / "model.safetensors").write_bytes(b"")
    log.run(core)
    assert "truncated or damaged" in log.replies[CALL].refusal
    assert log.scores[1] == expected[0][1]


@pytest.mark.parametrize(
    ("stop", "start", "flag"),
    [
        ("pause_generation", "continue_generation", "paused"),
        ("release_memory_occupation", "resume_memory_occupation", "memory_released"),
    ],
)
def test_later_requests_wait_and_the_core_rests(stop, start, flag, versions, expected):
    core = tight_core(versions[0].folder, default_pause_mode="drain")
    log = Log().step(
        core,
        *requests([0]),
        call(CALL, stop),
        *requests([1, 2, 3]),
        Abort([2]),
        Call(CALL + 1, GetLoad()),
    )
    assert CALL not in log.replies and log.replies[CALL + 1].load["waiting"] == 3
    log.run(core).run(core, call(CALL + 2, stop), Abort([3]))
    assert {number: event.finish for number, event in log.last.items()} == {
        0: "length",
        2: "abort",
        3: "abort",
    }
    assert core.load()[flag] and core.load()["waiting"] == 1
    log.run(core, call(CALL + 3, start), call(CALL + 4, start))
    assert [reply.refusal for reply in log.replies.values()] == [None] * 5
    assert (log.scores[0], log.scores[1], core.load()[flag]) == (
        expected[0][0],
        expected[0][1],
        False,
    )


def test_an_update_that_aborts_does_not_wait_behind_one_that_waits(versions, expected):
    core = tight_core(versions[0].folder)
    log = Log().step(core, *requests([0]), update(versions[0].folder), *requests([1]))
    assert core.load()["pending_controls"] == ["update_weights_from_disk"]
    second = replace(update(versions[1].folder, abort_all_requests=True), id=CALL + 1)
    log.run(core, second, *requests([2]))
    assert [log.last[number].finish for number in range(3)] == ["abort", "abort", "length"]
    assert log.scores[2] == expected[1][2] and core.load()["pending_controls"] == []


def test_a_withdrawn_update_changes_nothing_and_holds_no_request_back(versions, expected):
    core = tight_core(versions[0].folder)
    log = Log().step(core, *requests([0]), update(versions[1].folder), *requests([1]))
    log.step(core, Abort([CALL]))
    assert core.load()["running"] == 2 and "withdrawn" in log.replies[CALL].refusal
    log.run(core)
    assert log.scores[1] == expected[0][1] and core.load()["weight_version"] == "old"
