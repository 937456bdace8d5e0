"""Before serving: compile every kernel, check the promise on this machine, and capture the common graphs."""

from dataclasses import replace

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
DECODES = 300  # a probe of this size runs as a batch of decodes
SHORT_CONTEXT = 700  # one segment of fa3's, which has a path of its own


def probe_length(args: ServerArgs) -> int:
    """As many tokens as the largest step, so that the probe meets every tile that a step can."""
    if args.device == "cpu":
        return CPU_PROBE
    chunk = args.chunked_prefill_size or -1
    largest = (chunk if chunk > 0 else UNCHUNKED_BATCH) + (args.max_running_requests or 0)
    return min(max(largest, SHORTEST_GPU_PROBE), UNCHUNKED_BATCH)


def _one_of_each_layer(model: Model) -> Model:
    """Layers of one kind launch the same kernels."""
    kinds = {(type(layer.mlp), getattr(layer.attention, "window", 0)): layer for layer in model.decoder.layers}
    return replace(model, decoder=replace(model.decoder, layers=tuple(kinds.values())))


def _probe(runner: Runner, stop: int, size: int) -> Tensor:
    """The states of the `size` tokens before position `stop` in one fixed sequence, computed in one step."""
    positions, spans = np.arange(stop - size, stop), Spans(*np.array([[0], [size], [stop - size], [1]]))
    token_ids = (positions * 7919 + 1) % runner.model.config.vocab_size
    return runner.forward(spans.cut(1) if size == DECODES else spans, token_ids, positions + 1)[0]


def _last_logits(runner: Runner, hidden: Tensor) -> Tensor:
    return runner.model.decoder.logits(runner.model.ops, hidden[-runner.logit_rows :])[-1].clone()


def _compile(runner: Runner, length: int) -> list[tuple[int, int]]:
    """Compile for steps of every size. Returns the (stop, size) of probes that between them launch every kernel."""
    from deepseek_det_kernels.launch import compiled_ahead

    probes = {(length, min(size, length)) for size in (DECODES, *(2**power for power in range(16)))}
    probes |= {(SHORT_CONTEXT, size) for size in (SHORT_CONTEXT, DECODES, 1)}
    between = {(length, size) for size in (*range(16, 1024, 16), *range(1024, length, 128))}
    with compiled_ahead(runner.model.device) as kernels:
        for probe in sorted(probes | between, reverse=True):
            known = len(kernels)
            _last_logits(runner, _probe(runner, *probe))
            if len(kernels) > known:
                probes.add(probe)
        _exercise_sampler(runner.model)
    _exercise_sampler(runner.model)
    return sorted(probes - {(length, length)}, reverse=True)


def _exercise_sampler(model: Model) -> None:
    logits = torch.zeros(1, model.config.vocab_size, device=model.device)
    ones, zeros = logits.new_ones(1), logits.new_zeros(1, dtype=torch.int32)
    model.ops.normalizer(logits, ones)
    for cutoffs in (None, Cutoffs(ones, zeros)):
        model.ops.draw(logits, Draws(ones, zeros, zeros.long(), zeros, zeros), cutoffs)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def check_machine(model: Model, args: ServerArgs) -> None:
    """Refuse deterministic mode where a token's bits depend on the size of its step."""
    if args.device == "cpu" and not args.enable_deterministic_inference:
        return
    length = probe_length(args)
    runner = Runner(_one_of_each_layer(model), args, length, sequences=1, graphs=False)
    probes = _compile(runner, length) if args.device == "cuda" else [(length, 1)]
    whole = _probe(runner, length, length)
    whole_logits = _last_logits(runner, whole)
    for stop, size in probes:
        part = _probe(runner, stop, size)
        pairs = [(part, whole[stop - size : stop])]
        if stop == length:
            pairs.append((_last_logits(runner, part), whole_logits))
        if args.enable_deterministic_inference and not all(_same_bits(*pair) for pair in pairs):
            advice = "; try --attention-backend triton" if args.attention_backend == "fa3" else ""
            raise StartupError(
                f"the self-check failed: with the {args.attention_backend} backend on this {args.device} device, a "
                f"step of {size} tokens gives other bits than one of {length}{advice}"
            )


def capture_graphs(runner: Runner) -> None:
    """Decode steps of padding alone, largest first so that the others reuse its memory."""
    for size in reversed(runner.graphs.sizes if runner.graphs else []):
        zeros = np.zeros(size, int)
        runner.forward(Spans(np.arange(size), zeros + 1, zeros, zeros), zeros, zeros)
