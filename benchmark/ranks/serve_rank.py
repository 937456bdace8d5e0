"""Serves rank 0 of --tp N alone, so that a client can time its share of the work over HTTP.

    python benchmark/ranks/serve_rank.py --model-path deepseek-ai/DeepSeek-V3 --tp 8 \\
        --json-model-override-args '{"num_hidden_layers": 13, "first_k_dense_replace": 1}'
    python benchmark/compare_servers.py rank=http://127.0.0.1:30000 --vocab 16160 \\
        --only single prefill

SGLang's rank computes a model with an eighth of the heads, the MLP widths and the vocabulary.

The flags are the server's. The weights are random, and local copies stand in for the other ranks.
"""

import subprocess
import sys
from collections import Counter
from typing import Any
from unittest import mock

from stand_ins import rank_0_of, route_evenly

from deepseek_det import launch_server
from deepseek_det.client import ipc
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.layout import Layout
from deepseek_det.engine import startup, worker
from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Ready
from deepseek_det.errors import StartupError
from deepseek_det.runner import warmup

AS_ENGINE = "--as-engine"
FLAGS = ["--load-format", "dummy", "--skip-tokenizer-init", "--enable-deterministic-inference"]


def start_lone_rank(args: ServerArgs) -> tuple[Core, Ready]:
    plan = startup.make_plan(args)
    layout = Layout.of(plan.args)
    if layout != Layout(layout.tp):
        raise StartupError("only --tp can be served alone; bench_rank.py takes any layout")
    # With copies for the other ranks' tokens, the numbers follow the size of the step.
    with mock.patch.object(warmup, "_same_bits", lambda *_: True):
        core, ready = startup.build_core(plan, rank_0_of(layout, Counter()))
    route_evenly(core.pipeline.runner.model)
    return core, ready


def spawn_engine(module: str, *arguments: str, **options: Any) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, sys.argv[0], *arguments, AS_ENGINE], **options)


def main() -> None:
    if AS_ENGINE in sys.argv:
        with mock.patch.object(startup, "start_core", start_lone_rank):
            worker.main()
    else:
        with mock.patch.object(ipc, "spawn", spawn_engine):
            launch_server.main([*FLAGS, *sys.argv[1:]])


if __name__ == "__main__":
    main()
