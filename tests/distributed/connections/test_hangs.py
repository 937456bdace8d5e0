"""A rank that hangs ends the run and is named. One that is only slow does not."""

import threading
import time
from contextlib import suppress

import pytest

from deepseek_det import EngineError
from deepseek_det.distributed.layout import Layout
from deepseek_det.engine.control import memory_saver, weight_updates
from tests.engine.driver import call

from ..cluster import Cluster, Ranks

NAMED = "--watchdog-timeout 1 s; the others wait for rank 1"


def test_a_rank_that_hangs_in_a_step_is_named():
    released = threading.Event()

    def step(rank):
        group = ranks.groups[rank]
        if rank == 1:
            released.wait(60)
            with suppress(EngineError):
                group.barrier()
            return None
        with pytest.raises(EngineError) as raised, group.watched():
            group.barrier()
        released.set()
        return str(raised.value)

    with Ranks(Layout(2, dp=2), watchdog_timeout=1) as ranks:
        reason, _ = ranks.each(step)
    assert reason.endswith(NAMED)


@pytest.mark.slow
def test_a_rank_may_take_longer_while_it_makes_progress_or_waits_for_a_trainer():
    def control(rank):
        group = ranks.groups[rank]
        with group.watched():
            if rank == 1:
                for _ in range(10):
                    time.sleep(0.2)
                    group.note_progress()
                with group.excused():
                    time.sleep(2)
            return group.exchange(rank)

    with Ranks(Layout(2), watchdog_timeout=1) as ranks:
        assert ranks.each(control) == [[0, 1]] * 2


@pytest.mark.parametrize(
    ("control", "module", "function"),
    [
        ("update_weights_from_disk", weight_updates, "load_weights"),
        pytest.param("release_memory_occupation", memory_saver, "HostCopy", marks=pytest.mark.slow),
        pytest.param(
            "resume_memory_occupation", memory_saver, "make_runner", marks=pytest.mark.slow
        ),
    ],
)
def test_a_rank_that_hangs_in_a_control_is_named(
    checkpoint, monkeypatch, control, module, function
):
    folder = checkpoint("v3", num_hidden_layers=1)
    released = threading.Event()
    original = getattr(module, function)

    def hanging(*arguments, **options):
        if threading.current_thread() is not threading.main_thread():  # where rank 0 steps
            released.wait(60)
        return original(*arguments, **options)

    with Cluster(Layout(2), folder, watchdog_timeout=1, enable_memory_saver=True) as cluster:
        with pytest.raises(EngineError, match=NAMED), cluster.serving() as leader:
            if control.startswith("resume"):
                leader.step([call(1, "release_memory_occupation")])
            monkeypatch.setattr(module, function, hanging)
            fields = {"model_path": str(folder)} if control.startswith("update") else {}
            leader.step([call(2, control, fields)])
        released.set()
