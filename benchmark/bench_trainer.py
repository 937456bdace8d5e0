"""Compare a patched transformers model with the engine, bit for bit,
and time it against the unpatched model.

    python benchmark/bench_trainer.py CHECKPOINT --layers 8 --backends fa3 triton --profile

With --load-format dummy the folder needs only a config.json.
The exit status is 1 if any part fails or differs.
"""

import argparse
import gc
import json
import random
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from deepseek_det import Engine
from deepseek_det_patches import patch_model, token_logprobs

MICRO_BATCH = 8
say = partial(print, flush=True)


def load_model(args: argparse.Namespace, overrides: dict[str, int]) -> Any:
    config = AutoConfig.from_pretrained(args.checkpoint, **overrides)
    options = {"dtype": torch.bfloat16, "experts_implementation": args.experts}
    if args.load_format != "dummy":
        return AutoModelForCausalLM.from_pretrained(args.checkpoint, config=config, **options).to(
            args.device
        )
    torch.manual_seed(0)
    with torch.device(args.device):
        return AutoModelForCausalLM.from_config(config, **options)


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


def check_bits(
    model: Any, args: argparse.Namespace, overrides: dict[str, int], backend: str
) -> bool:
    def differing(
        label: str, sequences: list[list[int]], sampled: Tensor, temperature: float, packed: bool
    ) -> int:
        with torch.no_grad():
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
    with Engine(args.checkpoint, **flags) as engine:
        with patch_model(model, backend) as patch:
            say(f"  fingerprints: engine {engine.fingerprint}, trainer {patch.fingerprint}")
            passed = engine.fingerprint == patch.fingerprint
            for stage in ("", "after a step, "):
                engine.update_weights_from_tensor(model.state_dict())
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
        return (
            differing("unpatched (must differ)", sequences, sampled, temperature, False) > 0
            and passed
        )


def train_pass(model: Any, ids: Tensor, with_head: bool = True) -> None:
    model.zero_grad()
    if with_head:
        model(ids, labels=ids, use_cache=False).loss.backward()
    else:
        model.model(ids, use_cache=False).last_hidden_state[..., 0].float().mean().backward()
    if ids.is_cuda:
        torch.cuda.synchronize()


def milliseconds(work: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        work()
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


def gradient_digests(model: Any) -> list[int]:
    return [int(value.grad.view(torch.int16).sum()) for value in model.parameters()]


def time_passes(
    model: Any, args: argparse.Namespace, backend: str | None, stock: dict[str, Any]
) -> bool:
    """Without a backend, the unpatched model is timed, and `stock` takes its figures."""
    generator = torch.Generator().manual_seed(0)
    on_gpu = args.device == "cuda"
    ids = torch.randint(model.config.vocab_size, (args.batch, args.length), generator=generator).to(
        args.device
    )
    with patch_model(model, backend) if backend else nullcontext():
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        for label, with_head in (("layers only", False), ("whole model", True)):
            taken = milliseconds(partial(train_pass, model, ids, with_head), args.repeats)
            ratio = f", {taken / stock[label]:.3f}x the unpatched model" if label in stock else ""
            say(f"  {label}: {taken:.1f} ms{ratio}")
            if not backend:
                stock[label] = taken
        if on_gpu:
            say(f"  peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        digests = gradient_digests(model)
        train_pass(model, ids)
        repeats = digests == gradient_digests(model)
        say(f"  gradients repeat: {repeats}")
        sample = torch.cat(
            [value.grad.flatten()[::1009].float() for value in model.model.layers.parameters()]
        )
        if not backend:
            stock["gradient"] = sample
        elif "gradient" in stock:
            say(
                "  cosine with the unpatched gradient: "
                f"{torch.cosine_similarity(sample, stock['gradient'], 0):.5f}"
            )
        if args.profile and backend in (None, args.backends[0]):
            print_profile(partial(train_pass, model, ids), on_gpu)
    return repeats or not backend


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint")
    parser.add_argument("--load-format", choices=("auto", "dummy"), default="auto")
    parser.add_argument("--layers", type=int, help="keep only the first layers")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--backends", nargs="+", default=["fa3", "triton"])
    parser.add_argument("--parts", nargs="+", choices=("speed", "bits"), default=["speed", "bits"])
    parser.add_argument(
        "--experts", help="the unpatched model's experts_implementation; default: transformers'"
    )
    parser.add_argument("--samples", type=int, default=64, help="answers at each temperature")
    parser.add_argument("--new-tokens", type=int, default=160, help="in each answer")
    parser.add_argument("--batch", type=int, default=8, help="sequences in a timed pass")
    parser.add_argument("--length", type=int, default=1024, help="of each of them")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--profile", action="store_true", help="print the top kernels, unpatched and on one backend"
    )
    return parser.parse_args()


def main() -> int:
    args = parse_args()
    started = time.perf_counter()
    overrides = {"num_hidden_layers": args.layers} if args.layers else {}
    model = load_model(args, overrides).train()
    stock = dict[str, Any]()
    say(
        f"{type(model).__name__}, {model.config.num_hidden_layers} layers, bfloat16, on "
        f"{torch.cuda.get_device_name() if args.device == 'cuda' else 'a CPU'}; unpatched: "
        f"{model.config._attn_implementation} attention, "
        f"{model.config._experts_implementation} experts"
    )
    parts: dict[str, Callable[[], bool]] = {}
    for backend in [None, *args.backends] if "speed" in args.parts else []:
        title = (
            f"forward and backward, {args.batch} x {args.length} tokens, {backend or 'unpatched'}"
        )
        parts[title] = partial(time_passes, model, args, backend, stock)
    for backend in args.backends if "bits" in args.parts else []:
        parts[f"trainer against sampler, {backend}"] = partial(
            check_bits, model, args, overrides, backend
        )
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
