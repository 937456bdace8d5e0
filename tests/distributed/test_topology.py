"""What is refused before any rank starts, and which GPU a rank takes."""

import pytest

from deepseek_det import StartupError
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.topology import gpu_of, meeting_place
from tests.helpers import small_engine

TWO_MACHINES = {"tp_size": 2, "nnodes": 2}
NEAREST = "the nearest layout that runs is"


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("v3", {"tp_size": 3}, "--tp-size 3 does not divide the model's 4 attention heads"),
        ("llama", {"tp_size": 6}, "--tp-size 6 does not divide the model's 4 key heads"),
        (
            "qwen2",
            {"tp_size": 6},
            "--tp-size 6 does not divide the model's 176 rows of model.layers.0.mlp.gate_proj",
        ),
        (
            "v3",
            {"tp_size": 3},
            f"{NEAREST} --tp-size 3 --dp-size 3 --enable-dp-attention --ep-size 3$",
        ),
        (
            "v3",
            {"dp_size": 2},
            f"whole replicas.*{NEAREST} --tp-size 2 --dp-size 2 --enable-dp-att",
        ),
        (
            "v3",
            {"tp_size": 2, "dp_size": 2},
            f"whole replicas.*{NEAREST} --tp-size 2 --dp-size 2 --enable-dp-att",
        ),
        (
            "v3",
            {"tp_size": 4, "attn_dp_size": 3},
            f"--dp-size 3 does not divide --tp-size 4; {NEAREST} --tp-size 4 --dp-size 4 ",
        ),
        ("v3", {"ep_size": 4}, f"not divide --tp-size 1; {NEAREST} --tp-size 4 --ep-size 4$"),
        (
            "v3",
            {"tp_size": 8, "attn_dp_size": 8, "ep_size": 8},
            f"--ep-size 8 does not divide the model's 12 routed experts; {NEAREST} .* --ep-size 4$",
        ),
        ("v3", {"tp_size": 6, "attn_dp_size": 2}, "--tp-size / --dp-size = 3 does not divide"),
        ("llama", {"tp_size": 2, "ep_size": 2}, f"has no experts; {NEAREST} --tp-size 2$"),
        ("v3", {"dp_size": 2, "attn_dp_size": 4}, "--attn-dp-size 4 stands for --dp-size"),
        (
            "v3",
            {"tp_size": 4, "attn_dp_size": 4, "max_running_requests": 3},
            "--max-running-requests 3 is shared out among --dp-size 4 groups",
        ),
        ("v3", {"tp_size": 2, "nnodes": 4}, "--nnodes 4 does not divide --tp-size 2"),
        ("v3", {"node_rank": 1}, "must be under --nnodes 1"),
        ("v3", TWO_MACHINES, "needs --dist-init-addr"),
        ("v3", TWO_MACHINES | {"dist_init_addr": "127.0.0.1"}, "must be HOST:PORT"),
        ("v3", TWO_MACHINES | {"dist_init_addr": "127.0.0.1:65536"}, "must be HOST:PORT"),
        ("v3", TWO_MACHINES | {"node_rank": 1}, "takes no requests"),
    ],
)
def test_an_impossible_layout_is_refused(name, flags, cause, checkpoint):
    with pytest.raises(StartupError, match=cause):
        small_engine(checkpoint(name), **flags)


def test_ranks_take_a_gpu_each_or_share_the_only_one():
    second_machine = ServerArgs("", tp_size=8, nnodes=2, node_rank=1, base_gpu_id=2)
    assert [gpu_of(second_machine, rank, gpus=8) for rank in range(4, 8)] == [2, 3, 4, 5]
    assert [gpu_of(second_machine, rank, gpus=3) for rank in range(4, 8)] == [2, 2, 2, 2]
    with pytest.raises(StartupError, match="needs 4 GPUs on this machine, and it has 3"):
        gpu_of(second_machine, 4, gpus=5)
    with pytest.raises(StartupError, match="numbered 0 to 1"):
        gpu_of(ServerArgs("", base_gpu_id=2), 0, gpus=2)


def test_the_ranks_of_one_machine_meet_on_loopback_whatever_the_address():
    assert meeting_place(ServerArgs("", tp_size=2, dist_init_addr="0.0.0.0:5000")) == (
        "127.0.0.1",
        5000,
    )
    assert meeting_place(ServerArgs("", **TWO_MACHINES, dist_init_addr="[::1]:5000")) == (
        "::1",
        5000,
    )
