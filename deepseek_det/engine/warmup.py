"""Before serving: compile every kernel, check the promise on this machine, and capture the common graphs."""

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention_plan import Spans
from deepseek_det_kernels.formats import Cutoffs, Draws

from ..errors import StartupError
from ..server_args import ServerArgs
from .model import Model
from .runner import Runner
from .scheduler import UNCHUNKED_BATCH

CPU_PROBE = 20  # more than one tile of rows
SHORTEST_GPU_PROBE = 2200  # several key segments


def probe_length(args: ServerArgs) -> int:
    """As many tokens as the largest step, so that the probe meets every tile that a step can."""
    if args.device == "cpu":
        return CPU_PROBE
    chunk = args.chunked_prefill_size or -1
    largest = (chunk if chunk > 0 else UNCHUNKED_BATCH) + (args.max_running_requests or 0)
    return min(max(largest, SHORTEST_GPU_PROBE), UNCHUNKED_BATCH)


def _step_sizes(args: ServerArgs) -> list[int]:
    length = probe_length(args)
    if args.device == "cpu":
        return [length, 1]
    return sorted({min(round(1.4**power), length) for power in range(32)}, reverse=True)


def _probe(runner: Runner, args: ServerArgs) -> list[tuple[Tensor, Tensor]]:
    """Prefill one sequence, then compute ever shorter tails of it again. Returns their last states and logits."""
    model, length, results = runner.model, probe_length(args), []
    token_ids = np.random.default_rng(0).integers(model.config.vocab_size, size=length)
    for size in _step_sizes(args):
        start = length - size
        spans = Spans(*np.array([[0], [size], [start], [1]]))
        hidden, _ = runner.forward(spans, token_ids[start:], np.arange(start, length) + 1)
        logits = model.decoder.logits(model.ops, hidden[-runner.logit_rows :])
        results.append((hidden[-64:].clone(), logits[-1:].clone()))
    return results


def _exercise_sampler(model: Model) -> None:
    logits = torch.zeros(1, model.config.vocab_size, device=model.device)
    ones, zeros = logits.new_ones(1), logits.new_zeros(1, dtype=torch.int32)
    model.ops.normalizer(logits, ones)
    for cutoffs in (None, Cutoffs(ones, zeros)):
        model.ops.draw(logits, Draws(ones, zeros, zeros.long(), zeros, zeros), cutoffs)


def check_machine(model: Model, args: ServerArgs) -> None:
    """Refuse deterministic mode where a token's bits depend on the size of its step."""
    runner = Runner(model, args, probe_length(args), sequences=1, graphs=False)
    if args.device == "cuda":
        from deepseek_det_kernels.launch import compiled_ahead

        with compiled_ahead(model.device):
            _probe(runner, args)
            _exercise_sampler(model)
        _exercise_sampler(model)
    elif not args.enable_deterministic_inference:
        return
    whole, *tails = _probe(runner, args)
    if not args.enable_deterministic_inference:
        return
    for size, tail in zip(_step_sizes(args)[1:], tails, strict=True):
        for expected, found in zip(whole, tail, strict=True):
            if not torch.equal(expected[-len(found) :].view(torch.uint8), found.view(torch.uint8)):
                advice = "; try --attention-backend triton" if args.attention_backend == "fa3" else ""
                raise StartupError(
                    f"the self-check failed: with the {args.attention_backend} backend on this {args.device} device, a "
                    f"step of {size} tokens gives other bits than one of {probe_length(args)}{advice}"
                )


def capture_graphs(runner: Runner) -> None:
    """Decode steps of padding alone, largest first so that the others reuse its memory."""
    for size in reversed(runner.graphs.sizes if runner.graphs else []):
        zeros = np.zeros(size, int)
        runner.forward(Spans(np.arange(size), zeros + 1, zeros, zeros), zeros, zeros)
