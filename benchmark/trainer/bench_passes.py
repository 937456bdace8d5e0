"""Time the patched trainer's forward and backward passes, and measure their memory.

    python -m benchmark.trainer.bench_passes CHECKPOINT --profile 14

The baseline is the unpatched model in bfloat16. V4.1 has none, so its baseline is the patched model
without quantization.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from deepseek_det_patches import (
    DeepseekV41ForCausalLM,
    patch_model,
    sequence_logprobs,
)

from .common import (
    Parts,
    argument_parser,
    autocast,
    milliseconds,
    run,
    say,
    synchronize,
)


def train_pass(model: Any, ids: Tensor, with_head: bool = True) -> None:
    model.zero_grad()
    with autocast(model):
        if with_head:
            loss = model(ids, labels=ids, use_cache=False).loss
        else:
            loss = model.model(ids, use_cache=False).last_hidden_state[..., 0].float().mean()
    loss.backward()
    synchronize()


def print_profile(work: Callable[[], None], on_gpu: bool, kernels: int) -> None:
    with torch.profiler.profile() as profile:
        work()
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    events = [event for event in profile.key_averages() if event.device_type == kind]
    rows = [
        (item.self_device_time_total if on_gpu else item.self_cpu_time_total, item.count, item.key)
        for item in events
    ]
    say(f"  {sum(row[0] for row in rows) / 1000:8.2f} ms in {sum(row[1] for row in rows)} kernels")
    for total, count, name in sorted(rows, reverse=True)[:kernels]:
        for noise in (
            "void ",
            "at::native::",
            "(anonymous namespace)::",
            "c10::",
            "gpu_kernel_impl_nocast",
        ):
            name = name.replace(noise, "")
        say(f"  {total / 1000:8.2f} ms {count:5}  {name[:90]}")


def gradients(module: Any) -> list[Tensor]:
    """An indexer has none."""
    found = module.named_parameters()
    return [x.grad for name, x in found if x.grad is not None and ".indexer." not in name]


def gradient_digests(model: Any) -> list[int]:
    return [int(grad.view(torch.int16).sum()) for grad in gradients(model)]


def random_ids(model: Any, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, shape, generator=generator).to(model.device)


def time_passes(
    model: Any,
    args: argparse.Namespace,
    patch: dict[str, Any] | None,
    baseline: dict[str, Any],
) -> bool:
    """`patch` holds the arguments of `patch_model`. The first call's figures are the baseline."""
    on_gpu = args.device == "cuda"
    ids = random_ids(model, args.batch, args.length)
    if "layers only" not in baseline:
        baseline["name"] = "the bfloat16 patch" if patch else "the unpatched model"
    name = baseline["name"]
    with patch_model(model, **patch) if patch else nullcontext():
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        for label, with_head in (("layers only", False), ("whole model", True)):
            taken = milliseconds(partial(train_pass, model, ids, with_head), args.repeats)
            ratio = f", {taken / baseline[label]:.3f}x {name}" if label in baseline else ""
            say(f"  {label}: {taken:.1f} ms{ratio}")
            baseline.setdefault(label, taken)
        if on_gpu:
            say(f"  peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        digests = gradient_digests(model)
        train_pass(model, ids)
        repeats = digests == gradient_digests(model)
        say(f"  gradients repeat: {repeats}")
        sample = torch.cat([x.flatten()[::1009].float() for x in gradients(model.model.layers)])
        if "gradient" in baseline:
            cosine = torch.cosine_similarity(sample, baseline["gradient"], 0)
            say(f"  cosine with the gradient of {name}: {cosine:.5f}")
        baseline.setdefault("gradient", sample)
        if args.profile:
            print_profile(partial(train_pass, model, ids), on_gpu, args.profile)
    return repeats or not patch


def peak_bytes(work: Callable[[], None], on_gpu: bool) -> int:
    """Return the most that `work` holds beyond what was allocated before it."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def measure_memory(model: Any, args: argparse.Namespace, backend: str | None) -> bool:
    """One sequence, with gradient checkpointing. The gradients are allocated beforehand."""

    def train(length: int) -> None:
        sequence_logprobs(model, random_ids(model, 1, length)).sum().backward()

    peaks = {}
    model.gradient_checkpointing_enable()
    try:
        with patch_model(model, backend, quantize_like=args.quantize_like):
            train(min(args.memory_lengths))
            for length in sorted(args.memory_lengths):
                peaks[length] = peak_bytes(partial(train, length), args.device == "cuda")
                say(f"  {length} tokens: {peaks[length] / 2**20:.1f} MiB")
    finally:
        model.gradient_checkpointing_disable()
    for short, long in pairwise(peaks):
        slope = (peaks[long] - peaks[short]) / (long - short)
        say(f"  from {short} to {long}: {slope / 2**10:.1f} KiB for each further token")
    return True


def parse_args() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a timed pass")
    parser.add_argument("--length", type=int, default=1024, help="of each of them")
    parser.add_argument("--memory-lengths", nargs="*", type=int, default=[4096, 8192, 16384, 32768])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--profile", type=int, metavar="N", help="print the top N kernels")
    return parser.parse_args()


def plan(model: Any, args: argparse.Namespace) -> Parts:
    patches: dict[str, Any] = {}
    if not isinstance(model, DeepseekV41ForCausalLM):
        patches["unpatched"] = None
    for backend in args.backends:
        label = backend or "patched"
        patches[label] = {"attention_backend": backend}
        if args.quantize_like:
            patches[f"{label}, quantized"] = patches[label] | {"quantize_like": args.quantize_like}
    baseline = dict[str, Any]()
    title = f"forward and backward, {args.batch} x {args.length} tokens"
    parts: Parts = {
        f"{title}, {label}": partial(time_passes, model, args, patch, baseline)
        for label, patch in patches.items()
    }
    if args.memory_lengths:
        parts["memory"] = partial(measure_memory, model, args, args.backends[0])
    return parts


if __name__ == "__main__":
    sys.exit(run(parse_args(), plan))
