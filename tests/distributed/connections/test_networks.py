"""A server on one machine takes weights from a trainer on another."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed import nccl_settings, weight_group
from deepseek_det.distributed.weight_group import Membership, WeightGroup
from tests.engine.updates.versions import other_checkpoint
from tests.helpers import ROOT, child_environment, scored_output, small_engine

from .namespaces import QUESTION


@pytest.fixture
def environment(monkeypatch):
    variables = {}
    monkeypatch.setattr(nccl_settings, "os", SimpleNamespace(environ=variables))
    return variables


@pytest.mark.parametrize(
    ("flags", "interface"),
    [({}, "lo"), ({"host": "0.0.0.0"}, None), ({"host": "10.0.0.1"}, None), ({"nnodes": 2}, None)],
)
def test_nccl_stays_on_loopback_only_if_the_server_does(environment, flags, interface):
    args = ServerArgs("unused", tp_size=2, **flags)
    nccl_settings.confine_if_local(args)
    nccl_settings.configure_rank(args, 1, shares_cards=False)
    assert environment.pop("NCCL_SOCKET_IFNAME", None) == interface
    assert environment == {"NCCL_GRAPH_REGISTER": "0"}


def test_the_users_nccl_settings_win(environment):
    chosen = {"NCCL_SOCKET_IFNAME": "eth1", "NCCL_GRAPH_REGISTER": "1"}
    environment |= chosen
    args = ServerArgs("unused", tp_size=2)
    nccl_settings.confine_if_local(args)
    nccl_settings.configure_rank(args, 0, shares_cards=False)
    assert environment == chosen


def test_nccl_on_loopback_refuses_a_distant_trainer_at_once(environment, monkeypatch):
    environment["NCCL_SOCKET_IFNAME"] = "lo"
    assert weight_group._is_own("127.0.0.2", 5000)
    monkeypatch.setattr(weight_group, "address_towards", lambda *_: (socket.AF_INET, "10.77.0.2"))
    monkeypatch.setattr(weight_group.dist, "TCPStore", None)  # nothing may be sent
    assert weight_group._is_own("10.77.0.2", 5000)
    with pytest.raises(OSError, match="another machine, and NCCL_SOCKET_IFNAME is lo"):
        WeightGroup.join("10.77.0.1", 5000, Membership("g", "nccl", 1, 2), None)


@pytest.mark.slow
def test_two_ranks_take_weights_from_a_trainer_in_another_network_namespace(checkpoint, tmp_path):
    if subprocess.run("unshare -rn ip link add near type veth", shell=True).returncode:
        pytest.skip("network namespaces are not allowed here")
    old = checkpoint("v3", num_hidden_layers=2)
    new = other_checkpoint(old, tmp_path)
    command = [
        "unshare",
        "-rn",
        sys.executable,
        "-m",
        "tests.distributed.connections.namespaces",
        old,
        new,
    ]
    with subprocess.Popen(
        command, cwd=ROOT, env=child_environment(), stdout=subprocess.PIPE, start_new_session=True
    ) as trainer:
        try:
            before, after = map(scored_output, json.loads(trainer.stdout.readline()))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(trainer.pid, signal.SIGKILL)
    with small_engine(new) as engine:
        assert before != after == scored_output(engine.generate(**QUESTION))
