"""TRL's GRPO against a server: the gap at each step, and the step time beside TRL's own.

    python benchmark/bench_trl.py CHECKPOINT [--steps 4] [-- MORE_SERVER_FLAGS]

It starts the server, on the trainer's card. Weights go over NCCL, or Gloo on a CPU. NCCL is told
that the two are on different hosts, so it uses loopback sockets: far slower than between cards.
TRL's own run is unpatched, and generates with transformers. Each run's first step is a warm-up.
"""

import argparse
import copy
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

STARTED = time.perf_counter()
ONE_CARD = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
QUESTION = "Tom has {} apples and buys {} more. He gives half of them to Ann. How many has he left?"


def say(text: str) -> None:
    print(f"[{time.perf_counter() - STARTED:5.1f} s] {text}", flush=True)


@contextmanager
def starting_server(args: argparse.Namespace) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    context = args.new_tokens + 128
    flags = f"""--enable-deterministic-inference --device {args.device} --dtype bfloat16
        --port {port} --context-length {context} --max-total-tokens {args.batch * context}
        --max-running-requests {args.batch} --cuda-graph-max-bs {args.batch}
        --chunked-prefill-size 512 --skip-tokenizer-init --log-level warning"""
    command = [sys.executable, "-m", "deepseek_det.launch_server", "--model-path", args.checkpoint]
    process = subprocess.Popen(
        [*command, *flags.split(), *args.server_flags], env=os.environ | {"NCCL_HOSTID": "server"}
    )
    try:
        yield process, f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        process.kill()


def wait_for(process: subprocess.Popen[bytes], url: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while process.poll() is None:
        with suppress(OSError), opener.open(f"{url}/health", timeout=5):
            return
        time.sleep(0.1)
    sys.exit("the server did not start")


def even_share(completion_ids: list[list[int]], **columns: Any) -> list[float]:
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def timed_run(
    label: str, kind: Any, model: Any, args: argparse.Namespace, **options: Any
) -> list[float]:
    """The seconds of each step: sending weights, generating, both passes, and the optimizer."""
    import torch
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
    from trl import GRPOConfig

    seconds: list[float] = []

    def now() -> float:
        if args.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    class Timer(TrainerCallback):
        def on_step_begin(self, *arguments: Any, **others: Any) -> None:
            self.began = now()

        def on_step_end(self, config: Any, state: Any, control: Any, **others: Any) -> None:
            seconds.append(now() - self.began)
            if len(seconds) >= 2 and now() - STARTED > args.seconds:
                control.should_training_stop = True

        def on_log(self, *arguments: Any, logs: dict[str, float], **others: Any) -> None:
            if "reward" not in logs:
                return
            line = f"{label}, step {len(seconds)}: {seconds[-1]:.2f} s, "
            if "sampling/gap" in logs:
                line += f"{logs['sampling/weight_update_time']:.2f} s of it sending weights, "
                line += f"gap {logs['sampling/gap']:g}, "
            say(
                f"{line}reward {logs['reward']:.3f}, gradient norm {logs['grad_norm']:.3g}, "
                f"mean length {logs['completions/mean_length']:.0f}"
            )

    prompts = [QUESTION.format(first, second) for first in range(2, 34) for second in range(2, 34)]
    with tempfile.TemporaryDirectory() as output:
        config = GRPOConfig(
            output,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch,
            num_generations=8,
            max_completion_length=args.new_tokens,
            learning_rate=1e-4,  # enough to move bfloat16 weights at every step
            lr_scheduler_type="constant",
            use_cpu=args.device == "cpu",
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to=[],
        )
        trainer = kind(
            model,
            even_share,
            config,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=PreTrainedTokenizerFast.from_pretrained(
                args.checkpoint, padding_side="left"
            ),
            callbacks=[Timer()],
            **options,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return seconds


def compile_kernels(model: Any, backend: str | None, args: argparse.Namespace) -> None:
    """While the server compiles its own."""
    import torch

    from deepseek_det_patches import patch_model, sequence_logprobs

    ids = torch.randint(100, (args.batch, args.new_tokens + 32), device=args.device)
    with patch_model(model, backend):
        sequence_logprobs(model, ids, last=args.new_tokens).sum().backward()
    model.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--attention-backend")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="after which a run stops at two steps"
    )
    parser.add_argument("--batch", type=int, default=32, help="answers in a step, in groups of 8")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("server_flags", nargs="*")
    args = parser.parse_intermixed_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first is a warm-up")
    if args.attention_backend:
        args.server_flags += ["--attention-backend", args.attention_backend]
    os.environ.setdefault("HF_HUB_OFFLINE", "1")
    if args.device == "cuda":
        os.environ.update(ONE_CARD, NCCL_HOSTID="trainer")

    with starting_server(args) as (process, url):  # before the imports, which take seconds too
        import torch
        import trl
        from transformers import AutoModelForCausalLM

        from deepseek_det_patches.trl import GRPOTrainer

        # transformers' grouped experts need aligned sizes, which small test models lack.
        experts = {"experts_implementation": "eager"} if args.device == "cpu" else {}
        model = AutoModelForCausalLM.from_pretrained(
            args.checkpoint, dtype=torch.bfloat16, **experts
        ).to(args.device)
        unpatched = copy.deepcopy(model)
        say(f"TRL {trl.__version__}; {model.num_parameters() / 1e9:.2f} billion parameters loaded")
        compile_kernels(model, args.attention_backend, args)
        say("the trainer's kernels are ready")
        wait_for(process, url)
        say("the server is ready")
        ours = timed_run("deepseek-det", GRPOTrainer, model, args, engine=url)
        own = timed_run("TRL's own", trl.GRPOTrainer, unpatched, args)
        ours_median, own_median = (statistics.median(seconds[1:]) for seconds in (ours, own))
        say(
            f"median step of {args.batch} answers of up to {args.new_tokens} tokens: "
            f"{ours_median:.2f} s, or {ours_median / own_median:.2f}x TRL's own {own_median:.2f} s"
        )


if __name__ == "__main__":
    main()
