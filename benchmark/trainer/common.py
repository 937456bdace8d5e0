"""What the trainer's benchmarks share: the flags, the model, the engine and the clock."""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from deepseek_det import Engine
from deepseek_det_patches import (
    dequantize_checkpoint,
)
from deepseek_det_patches.trainer.updates import Pairs, load_overlapped

Parts = dict[str, Callable[[], bool]]  # by title; each tells whether it passed
say = partial(print, flush=True)


def argument_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", help="if it is quantized, its masters are trained")
    parser.add_argument("--masters", help="their folder, if dequantize_checkpoint has written one")
    parser.add_argument(
        "--load-format", choices=("auto", "dummy"), default="auto", help="dummy needs no weights"
    )
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--backends", nargs="+", default=[None], help="default: the server's")
    parser.add_argument(
        "--experts", help="the unpatched model's experts_implementation; default: transformers'"
    )
    return parser


def overrides(args: argparse.Namespace) -> dict[str, int]:
    return {"num_hidden_layers": args.layers} if args.layers else {}


def load_model(path: Any, args: argparse.Namespace) -> Any:
    config = AutoConfig.from_pretrained(path, **overrides(args))
    options = {"dtype": torch.bfloat16, "experts_implementation": args.experts}
    if args.load_format != "dummy":
        return AutoModelForCausalLM.from_pretrained(path, config=config, **options).to(args.device)
    torch.manual_seed(0)
    with torch.device(args.device):
        return AutoModelForCausalLM.from_config(config, **options)


def autocast(model: Any) -> torch.autocast:
    """transformers' V4 keeps its norms in float32, and runs in bfloat16 only with autocast."""
    is_needed = model.config.model_type == "deepseek_v4"
    return torch.autocast(model.device.type, torch.bfloat16, enabled=is_needed)


def start_engine(args: argparse.Namespace, backend: str | None, **flags: Any) -> Engine:
    return Engine(
        args.checkpoint,
        enable_deterministic_inference=True,
        attention_backend=backend,
        device=args.device,
        dtype="bfloat16",
        load_format=args.load_format,
        json_model_override_args=json.dumps(overrides(args)),
        skip_tokenizer_init=True,
        mem_fraction_static=0.95,
        **flags,
    )


def send(engine: Engine, pairs: Iterable[Pairs]) -> None:
    engine.pause_generation("drain")
    load_overlapped(partial(engine.update_weights_from_tensor, partial=True), pairs)
    engine.continue_generation()


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def milliseconds(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        work()
        synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[2:])


@contextmanager
def loaded(args: argparse.Namespace) -> Iterator[Any]:
    """Yield the model, and set `args.quantize_like`."""
    is_quantized = hasattr(AutoConfig.from_pretrained(args.checkpoint), "quantization_config")
    if is_quantized and (args.layers or args.load_format == "dummy"):
        sys.exit("--layers and --load-format dummy need an unquantized checkpoint")
    args.quantize_like = args.checkpoint if is_quantized else None
    with tempfile.TemporaryDirectory() as folder:
        path = args.checkpoint
        if is_quantized:
            path = args.masters or dequantize_checkpoint(path, folder)
        model = load_model(path, args).train()
        say(
            f"{type(model).__name__}, {model.config.num_hidden_layers} layers, bfloat16, on "
            f"{torch.cuda.get_device_name() if args.device == 'cuda' else 'a CPU'}; unpatched: "
            f"{model.config._attn_implementation} attention, "
            f"{model.config._experts_implementation} experts"
        )
        yield model


def run_parts(model: Any, parts: Parts) -> int:
    started = time.perf_counter()
    failed = []
    for title, part in parts.items():
        say(f"[{time.perf_counter() - started:.0f} s] {title}")
        try:
            failed += [] if part() else [title]
        except Exception:
            traceback.print_exc(limit=-6)
            failed.append(title)
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
    say(
        f"[{time.perf_counter() - started:.0f} s] "
        + (f"FAILED: {'; '.join(failed)}" if failed else "all passed")
    )
    return bool(failed)


def run(args: argparse.Namespace, plan: Callable[[Any, argparse.Namespace], Parts]) -> int:
    """Return the exit status, which is 1 if any part failed."""
    with loaded(args) as model:
        return run_parts(model, plan(model, args))
