"""Measure the trainer patch.

    python benchmark/bench_trainer.py CHECKPOINT --layers 8 --backends fa3 triton --profile

speed    forward and backward, against the unpatched model in bfloat16. V4.1 has none, so its
         baseline is the patched model without quantization
memory   the peak of a pass at each of --memory-lengths
weights  an update of an engine on the same card, against the card's copy bandwidth
bits     the trainer's log-probs against the engine's

A quantized checkpoint is trained through its masters; trainer_shapes.py writes some.
For an unquantized one, --load-format dummy needs only a config.json.
The exit status is 1 if any part fails or differs.
"""

import argparse
import gc
import json
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from deepseek_det import Engine
from deepseek_det_patches import (
    DeepseekV41ForCausalLM,
    dequantize_checkpoint,
    merged_weights,
    patch_model,
    sequence_logprobs,
    token_logprobs,
)
from deepseek_det_patches.trainer.updates import BUCKET_BYTES, Pairs, buckets

MICRO_BATCH = 8
PARTS = ("speed", "memory", "weights", "bits")
say = partial(print, flush=True)


def load_model(path: Any, args: argparse.Namespace, overrides: dict[str, int]) -> Any:
    config = AutoConfig.from_pretrained(path, **overrides)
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


def roll_out(
    engine: Engine, args: argparse.Namespace, vocab: int, temperature: float
) -> tuple[list[list[int]], Tensor]:
    """Whole sequences, and their answers' log-probs.

    Each micro-batch has one answer that crosses --length.
    """
    rng = random.Random(temperature)
    crossing = max(args.length - args.new_tokens // 2, 1)
    lengths = [
        rng.randint(1, args.length // 4) if index % MICRO_BATCH else crossing
        for index in range(args.samples)
    ]
    prompts = [rng.choices(range(vocab), k=length) for length in lengths]
    settings = {"temperature": temperature, "max_new_tokens": args.new_tokens, "ignore_eos": True}
    each = [settings | {"sampling_seed": seed} for seed in range(len(prompts))]
    results = engine.generate(input_ids=prompts, sampling_params=each, return_logprob=True)
    answers = [result["meta_info"]["output_token_logprobs"] for result in results]
    sequences = [
        prompt + [entry[1] for entry in answer]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return sequences, torch.tensor([[entry[0] for entry in answer] for answer in answers])


def rescore(
    model: Any, sequences: list[list[int]], count: int, temperature: float, packed: bool
) -> Iterator[Tensor]:
    """The log-probs of each sequence's last `count` tokens, a micro-batch at a time."""
    tensor = partial(torch.tensor, device=model.device)
    for start in range(0, len(sequences), MICRO_BATCH):
        some = sequences[start : start + MICRO_BATCH]
        if packed:
            positions = tensor([[position for tokens in some for position in range(len(tokens))]])
            kept = (
                tensor(list(map(len, some))).cumsum(0)[:, None] + tensor(range(-count - 1, -1))
            ).flatten()
            out = model(
                tensor([sum(some, [])]),
                position_ids=positions,
                logits_to_keep=kept,
                use_cache=False,
            )
            logits = out.logits.view(len(some), count, -1)
        else:
            ids = tensor([[-1] * (max(map(len, some)) - len(tokens)) + tokens for tokens in some])
            positions = ((ids >= 0).cumsum(1) - 1).clamp(min=0)
            out = model(
                ids.clamp(min=0),
                (ids >= 0).long(),
                positions,
                logits_to_keep=count + 1,
                use_cache=False,
            )
            logits = out.logits[:, :-1]
        yield token_logprobs(logits, tensor([tokens[-count:] for tokens in some]), temperature)


def start_engine(
    args: argparse.Namespace, overrides: dict[str, int], backend: str, **more: Any
) -> Engine:
    flags = {
        "enable_deterministic_inference": True,
        "attention_backend": backend,
        "device": args.device,
        "dtype": "bfloat16",
        "load_format": args.load_format,
        "json_model_override_args": json.dumps(overrides),
        "skip_tokenizer_init": True,
        "max_running_requests": args.samples,
        "mem_fraction_static": 0.95,
        "max_total_tokens": args.samples * (args.length + args.new_tokens),
    }
    return Engine(args.checkpoint, **flags, **more)


def send(engine: Engine, pairs: Iterator[Pairs]) -> None:
    engine.pause_generation("drain")
    for bucket in pairs:
        engine.update_weights_from_tensor(bucket, partial=True)
    engine.continue_generation()


def check_bits(
    model: Any, args: argparse.Namespace, overrides: dict[str, int], backend: str
) -> bool:
    def differing(
        label: str, sequences: list[list[int]], sampled: Tensor, temperature: float, packed: bool
    ) -> int:
        with torch.no_grad(), autocast(model):
            found = torch.cat(
                list(rescore(model, sequences, args.new_tokens, temperature, packed))
            ).cpu()
        count = int((found.view(torch.int32) != sampled.view(torch.int32)).sum())
        gap = (found - sampled).abs()
        say(
            f"  T={temperature} {label}: {count} of {gap.numel()} differ, "
            f"by at most {gap.max():.3g}"
        )
        return count

    with start_engine(args, overrides, backend) as engine:
        with patch_model(model, backend, quantize_like=args.quantize_like) as patch:
            say(f"  fingerprints: engine {engine.fingerprint}, trainer {patch.fingerprint}")
            passed = engine.fingerprint == patch.fingerprint
            for stage in ("", "after a step, "):
                send(engine, buckets(merged_weights(model), BUCKET_BYTES))
                for temperature in (1.0, 0.7):
                    sequences, sampled = roll_out(
                        engine, args, model.config.vocab_size, temperature
                    )
                    for label, packed in (("left-padded", False), ("packed", True)):
                        passed &= not differing(
                            stage + label, sequences, sampled, temperature, packed
                        )
                if not stage:
                    next(
                        rescore(model, sequences, args.new_tokens, temperature, packed=True)
                    ).mean().backward()
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    torch.optim.SGD(model.parameters(), lr=1.0).step()
                    model.zero_grad()
                    passed &= (
                        differing(
                            "stale answers (must differ)", sequences, sampled, temperature, True
                        )
                        > 0
                    )
        if isinstance(model, DeepseekV41ForCausalLM):
            return passed
        return (
            differing("unpatched (must differ)", sequences, sampled, temperature, False) > 0
            and passed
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


def print_profile(work: Callable[[], None], on_gpu: bool) -> None:
    with torch.profiler.profile() as profile:
        work()
    kind = torch.autograd.DeviceType.CUDA if on_gpu else torch.autograd.DeviceType.CPU
    events = [event for event in profile.key_averages() if event.device_type == kind]
    rows = [
        (item.self_device_time_total if on_gpu else item.self_cpu_time_total, item.count, item.key)
        for item in events
    ]
    say(f"  {sum(row[0] for row in rows) / 1000:8.2f} ms in {sum(row[1] for row in rows)} kernels")
    for total, count, name in sorted(rows, reverse=True)[:14]:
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
    backend: str | None,
    quantize_like: str | None,
    baseline: dict[str, Any],
) -> bool:
    """Without a backend, the model is unpatched. The first call's figures become the `baseline`."""
    on_gpu = args.device == "cuda"
    ids = random_ids(model, args.batch, args.length)
    if "layers only" not in baseline:
        baseline["name"] = "the bfloat16 patch" if backend else "the unpatched model"
    name = baseline["name"]
    with patch_model(model, backend, quantize_like=quantize_like) if backend else nullcontext():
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
        if args.profile and backend in (None, args.backends[0]):
            print_profile(partial(train_pass, model, ids), on_gpu)
    return repeats or not backend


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


def measure_memory(model: Any, args: argparse.Namespace, backend: str) -> bool:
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


def through_the_host(bucket: Pairs) -> Pairs:
    copies = {name: x.to("cpu", copy=True).contiguous() for name, x in bucket}
    return list(safetensors.torch.load(safetensors.torch.save(copies)).items())


def time_updates(
    model: Any, args: argparse.Namespace, overrides: dict[str, int], backend: str
) -> bool:
    """A rate counts the bytes that the engine is given, as the plain copy's does."""
    with (
        start_engine(args, overrides, backend, disable_cuda_graph=True) as engine,
        patch_model(model, backend, quantize_like=args.quantize_like),
    ):
        ready = list(buckets(merged_weights(model), BUCKET_BYTES))
        size = sum(tensor.nbytes for bucket in ready for _, tensor in bucket)
        source, target = torch.ones(2, min(size, 2**30), dtype=torch.uint8, device=args.device)
        bandwidth = source.nbytes / milliseconds(partial(target.copy_, source), args.repeats)
        say(f"  {size / 1e9:.3g} GB of weights; a plain copy runs at {bandwidth / 1e6:.1f} GB/s")
        ways = {
            "tensors that are ready": lambda: iter(ready),
            "merged_weights, as TRL sends": lambda: buckets(merged_weights(model), BUCKET_BYTES),
        }
        times = {
            label: milliseconds(lambda way=way: send(engine, way()), args.repeats)
            for label, way in ways.items()
        }
        start = time.perf_counter()  # once, as it is slow
        send(engine, map(through_the_host, buckets(merged_weights(model), BUCKET_BYTES)))
        times["through the host, as verl sends, without Ray"] = 1000 * (time.perf_counter() - start)
    for label, taken in times.items():
        say(f"  {label}: {taken:.1f} ms, {size / taken / bandwidth:.3f} of the copy bandwidth")
    return True


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("--load-format", choices=("auto", "dummy"), default="auto")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--backends", nargs="+", default=["fa3", "triton"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--experts", help="the unpatched model's experts_implementation; default: transformers'"
    )
    parser.add_argument("--samples", type=int, default=64, help="answers at each temperature")
    parser.add_argument("--new-tokens", type=int, default=160, help="in each answer")
    parser.add_argument("--batch", type=int, default=8, help="sequences in a timed pass")
    parser.add_argument("--length", type=int, default=1024, help="of each of them")
    parser.add_argument("--memory-lengths", nargs="+", type=int, default=[4096, 8192, 16384, 32768])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--profile", action="store_true", help="print the top kernels, unpatched and on one backend"
    )
    return parser.parse_args()


def plan(
    model: Any, args: argparse.Namespace, overrides: dict[str, int]
) -> dict[str, Callable[[], bool]]:
    """Return the parts, by title."""
    parts: dict[str, Callable[[], bool]] = {}
    if "speed" in args.parts:
        baseline = dict[str, Any]()
        kinds = {} if isinstance(model, DeepseekV41ForCausalLM) else {"unpatched": (None, None)}
        for backend in args.backends:
            kinds[backend] = backend, None
            if args.quantize_like:
                kinds[f"{backend}, quantized"] = backend, args.quantize_like
        for label, kind in kinds.items():
            title = f"forward and backward, {args.batch} x {args.length} tokens, {label}"
            parts[title] = partial(time_passes, model, args, *kind, baseline)
    first = args.backends[0]
    if "memory" in args.parts:
        parts[f"memory, {first}"] = partial(measure_memory, model, args, first)
    if "weights" in args.parts:
        parts[f"weight update, {first}"] = partial(time_updates, model, args, overrides, first)
    for backend in args.backends if "bits" in args.parts else []:
        title = f"trainer against sampler, {backend}"
        parts[title] = partial(check_bits, model, args, overrides, backend)
    return parts


def main() -> int:
    args = parse_args()
    started = time.perf_counter()
    overrides = {"num_hidden_layers": args.layers} if args.layers else {}
    is_quantized = hasattr(AutoConfig.from_pretrained(args.checkpoint), "quantization_config")
    if is_quantized and (args.layers or args.load_format == "dummy"):
        sys.exit("--layers and --load-format dummy need an unquantized checkpoint")
    args.quantize_like = args.checkpoint if is_quantized else None
    with tempfile.TemporaryDirectory() as folder:
        path = dequantize_checkpoint(args.checkpoint, folder) if is_quantized else args.checkpoint
        model = load_model(path, args, overrides).train()
        say(
            f"{type(model).__name__}, {model.config.num_hidden_layers} layers, bfloat16, on "
            f"{torch.cuda.get_device_name() if args.device == 'cuda' else 'a CPU'}; unpatched: "
            f"{model.config._attn_implementation} attention, "
            f"{model.config._experts_implementation} experts"
        )
        return run(model, plan(model, args, overrides), started)


def run(model: Any, parts: dict[str, Callable[[], bool]], started: float) -> int:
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


if __name__ == "__main__":
    sys.exit(main())
