"""Ranks on several machines find each other, however their names resolve and their loads lag."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.connections.addresses import listen
from deepseek_det.distributed.connections.rendezvous import CONNECT, Rendezvous
from deepseek_det.distributed.layout import Shard
from tests.helpers import child_environment, free_port


def machine(node_rank, host, port):
    return ServerArgs(
        "unused", tp_size=2, nnodes=2, node_rank=node_rank, dist_init_addr=f"{host}:{port}"
    )


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.quick]),
    ],
)
def test_a_rank_may_load_for_longer_than_the_store_waits(device):
    """Two ranks on one card talk through real NCCL."""
    port = free_port()
    nccl = {"NCCL_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        ranks = []
        for rank in range(2):
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "tests.distributed.connections.slow_rank",
                    str(rank),
                    str(port),
                    device,
                ],
                env=child_environment() | nccl,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append(process)
        for process in reversed(ranks):  # rank 1 is the one that would give up
            # NCCL may log to the same stream.
            answer = next((line for line in process.stdout if line.startswith("{")), "null")
            assert json.loads(answer) == {
                "gathered": [[1, 1, 2, 2]],
                "broadcast": [[1, 1]],
            }


def test_a_name_that_is_loopback_on_machine_0_is_reached_at_its_other_address(monkeypatch):
    """127.0.0.2 stands for the address that the name has on the network."""
    lookup = socket.getaddrinfo

    def as_on_debian(host, *arguments, **options):
        return lookup("127.0.1.1" if host == "node0" else host, *arguments, **options)

    def join(meeting):
        meeting.assemble()
        total = torch.tensor([meeting.rank + 1])
        group = meeting.gloo("test", CONNECT, Shard(meeting.rank, 2))
        group.allreduce([total]).wait()
        return group, total.item()

    monkeypatch.setattr(socket, "getaddrinfo", as_on_debian)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    port = free_port()
    first = Rendezvous.host(machine(0, "node0", port))
    socket.create_connection(("127.0.0.2", port)).close()
    second = Rendezvous.visit(machine(1, "127.0.0.2", port), 1)
    with ThreadPoolExecutor() as pool:
        assert [total for _, total in list(pool.map(join, (first, second)))] == [3, 3]
    assert first.address() == "127.0.0.2"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_that_is_asked_for_stays_loopback(host):
    listener, _ = listen(machine(0, host, free_port()))
    with listener:
        assert listener.getsockname()[0] in ("127.0.0.1", "::1")
