"""NCCL ranks give one rank's bits under random schedules. They share the first card."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from deepseek_det.models.synthetic import CONFIGS, write_tokenizer
from tests.engine.driver import Outcome
from tests.helpers import ROOT, child_environment
from tests.models.shapes import V2_LITE, V3

pytestmark = pytest.mark.gpu

PATIENCE_SECONDS = 200
# Every width is the published one. One layer is dense, and one has experts.
FEW = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "vocab_size": 4096}
MODELS = {
    "v2-lite": V2_LITE | FEW | {"n_routed_experts": 16},
    "v3-fp8": V3 | FEW | {"n_routed_experts": 16},
    "small": CONFIGS["v3"] | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1},
    "v4": CONFIGS["v4-fp4"],
    "v41": CONFIGS["v41-fp4"],
}
DP = {"dp_size": 2, "enable_dp_attention": True}
LAYOUTS = {
    "tp2": {"tp_size": 2},
    "dp2": {"tp_size": 2} | DP,
    "dp2-ep2": {"tp_size": 2, "ep_size": 2} | DP,
    "dp2-ep2-dspark": {"tp_size": 2, "ep_size": 2, "speculative_algorithm": "DSPARK"} | DP,
    "tp4-dp2-ep2-eagle": {"tp_size": 4, "ep_size": 2, "speculative_algorithm": "EAGLE"} | DP,
}


@contextlib.contextmanager
def started(folder, name, flags):
    """Yields a function that waits for the answers. The ranks' log is printed at the end."""
    log_path = folder / f"{name}.log"
    answers_path = folder / f"{name}.json"
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    arguments = [str(folder), json.dumps(flags), str(answers_path)]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-m", "tests.distributed.gpu_run", *arguments],
            cwd=ROOT,
            env={"NCCL_DEBUG": "WARN"} | child_environment() | {"CUDA_VISIBLE_DEVICES": card},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

    def answers():
        assert process.wait(PATIENCE_SECONDS) == 0
        return json.loads(answers_path.read_text())

    try:
        yield answers
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(f"---- {name} ----\n{log_path.read_text()}")


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        *((model, layout) for model in ("v2-lite", "v3-fp8") for layout in ("tp2", "dp2-ep2")),
        ("v3-fp8", "dp2"),
        ("v4", "dp2-ep2"),
        ("v41", "tp2"),
        ("v41", "dp2-ep2-dspark"),
        ("small", "tp4-dp2-ep2-eagle"),
    ],
)
def test_nccl_ranks_give_one_ranks_bits(model, layout, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[model]))
    write_tokenizer(tmp_path, 520)  # Engram reads it
    flags = LAYOUTS[layout] | {"cuda_graph_max_bs": 4}
    alone = {"disable_cuda_graph": True, "disable_radix_cache": True}
    with started(tmp_path, "one", alone) as one_rank, started(tmp_path, layout, flags) as ranks:
        found = ranks()
        expected = one_rank()
    assert found["fingerprint"] == expected["fingerprint"]
    lone_runs = {number: Outcome(**fields) for number, fields in expected["outcomes"]}
    for number, fields in found["outcomes"]:
        assert fields["finish"] in ("length", "stop")
        assert Outcome(**fields) == lone_runs[number]
    if flags.get("dp_size") == flags["tp_size"]:  # the others need room for a long prompt
        assert any(fields["retractions"] for _, fields in found["outcomes"])
    assert found["passes"].keys() >= {"whole", "eager" if "dp_size" in flags else "pieces"}
