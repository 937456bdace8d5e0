"""The Hopper commands in SGLang's cookbook for V3.2, V4 and V4.1 have no flag that is refused."""

import shlex
from itertools import product

import pytest

from deepseek_det.config.launch_flags import sort_flags
from deepseek_det.config.server_args import parse_args


def eagle(steps):
    return (
        f"--speculative-algorithm EAGLE --speculative-num-steps {steps} "
        f"--speculative-eagle-topk 1 --speculative-num-draft-tokens {steps + 1}"
    )


def deepep(ranks):
    return f"--tp {ranks} --dp {ranks} --enable-dp-attention --moe-a2a-backend deepep"


def limits(graph, running):
    return f"--cuda-graph-max-bs-decode {graph} --max-running-requests {running}"


SMS = """--deepep-config '{"normal_dispatch":{"num_sms":96},"normal_combine":{"num_sms":96}}'"""
TWO = "--nnodes 2 --node-rank 0 --dist-init-addr 10.0.0.1:20000"
MXFP4 = "--moe-runner-backend flashinfer_mxfp4"
W4A8 = f"{MXFP4} --flashinfer-mxfp4-moe-precision fp8"
MARLIN = "--moe-runner-backend marlin"
V32 = [
    " ".join(parts)
    for parts in product(
        ["--tp 8 --tool-call-parser deepseekv32 --reasoning-parser deepseek-v3"],
        ["", "--dp 8 --enable-dp-attention"],
        ["", "--ep 8"],
        ["", eagle(3)],
    )
]
V4 = [
    f"--tp 4 {eagle(3)}",
    f"{deepep(4)} {eagle(1)} {limits(128, 128)} {SMS}",
    f"{deepep(4)} {limits(128, 256)} {SMS}",
    f"--tp 4 --attn-dp-size 4 --moe-a2a-backend deepep {SMS}",
    *(f"{deepep(16)} {TWO} {eagle(steps)} {limits(8, 32)}" for steps in (1, 3)),
    f"{deepep(16)} {TWO} --mem-fraction-static 0.88 {limits(128, 256)}",
    *(f"--tp {ranks} {W4A8} {eagle(3)} --mem-fraction-static 0.90" for ranks in (4, 8)),
    *(f"--tp {ranks} {MXFP4} {eagle(1)}" for ranks in (4, 8)),
    *(f"--tp 8 {MARLIN} {drafts}" for drafts in ("", eagle(1), eagle(3))),
    *(f"--tp 16 {TWO} {MARLIN} {eagle(steps)} {limits(8, 32)}" for steps in (1, 3)),
    f"--tp 4 {W4A8} --speculative-algorithm DSPARK",
    f"--tp 8 {MARLIN} --speculative-algorithm DSPARK",
]
V41 = [
    f"--tp 8 --ep-size 8 --mem-fraction-static 0.8 --attention-backend dsv4 {MXFP4} {extra} "
    "--cuda-graph-max-bs-decode 64 --reasoning-parser auto --tool-call-parser auto"
    for extra in (
        "",
        "--max-running-requests 256 --disable-decoder-bounded-replay",
        "--speculative-algorithm DSPARK --speculative-dspark-block-size 5",
    )
]


@pytest.mark.parametrize("flags", [*V32, *V4, *V41])
def test_a_cookbook_command_is_taken(flags):
    command = f"--trust-remote-code --model-path m {flags} --host 0.0.0.0 --port 30000"
    found = sort_flags(shlex.split(command))
    assert not found.refused and parse_args(found.argv).tp_size == int(flags.split()[1])
