"""Before serving: compile every kernel, check the promise on this machine, and capture graphs."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.formats import Contexts, DrawSettings, Filters, History, Penalties

from ..config.server_args import ResolvedArgs
from ..distributed.parallel import Parallel
from ..errors import StartupError
from ..layers.compressed_attention import CompressedAttention
from ..layers.decoder import DecoderLayer
from ..layers.mlp import DenseMlp
from ..models.model import Model
from ..scheduler.batch import ModelInputs
from ..scheduler.scheduler import UNCHUNKED_BATCH
from .forward_batch import PIECEWISE
from .lockstep import make_runner
from .model_runner import ModelRunner
from .narrowing import padding

if TYPE_CHECKING:
    from ..distributed.trials import Trial

Capture = Callable[[Callable[[], None]], torch.cuda.CUDAGraph]

TRIAL_BYTES = (24, 2**16, 2**21)  # NCCL picks its protocol by the size
CPU_PROBE = 20  # more than one tile of rows
SHORTEST_GPU_PROBE = 2200  # several key segments
DECODES = 300  # a probe of this size runs as a batch of decodes
SHORT_CONTEXT = 700  # one segment of fa3's, which has a path of its own


class Probe(NamedTuple):
    """One step over the `size` tokens before position `stop` of one fixed sequence."""

    stop: int
    size: int


def probe_length(args: ResolvedArgs) -> int:
    """The probe is as long as the largest step, so that it meets every tile that a step can."""
    if args.device == "cpu":
        return CPU_PROBE
    chunk = args.chunked_prefill_size if args.chunked_prefill_size > 0 else UNCHUNKED_BATCH
    return min(max(chunk + args.max_running_requests, SHORTEST_GPU_PROBE), UNCHUNKED_BATCH)


def _kind_of(layer: DecoderLayer, dtype: torch.dtype) -> tuple[object, ...]:
    mlp = layer.mlp
    attention = layer.attention
    routing = None if isinstance(mlp, DenseMlp) else mlp.hash_table is None
    entries = None
    if isinstance(attention, CompressedAttention):
        entries = attention.ratio, attention.selection
    return routing, entries, layer.engram is None, layer.cache_spec(dtype)


def _one_of_each_layer(model: Model) -> Model:
    """The model with one layer of each kind, as layers of a kind launch the same kernels."""
    kinds = {_kind_of(layer, model.dtype): layer for layer in model.decoder.layers}
    decoder = replace(model.decoder, layers=tuple(kinds.values())).feeding_dspark(())
    return replace(model, decoder=decoder, draft=None)


def _hidden_states(runner: ModelRunner, probe: Probe) -> Tensor:
    positions = np.arange(probe.stop - probe.size, probe.stop)
    spans = Spans.single(start=positions[0], stop=probe.stop, table_row=1)
    token_ids = (positions * 7919 + 1) % runner.model.config.vocab_size
    inputs = ModelInputs(spans.each() if probe.size == DECODES else spans, token_ids, positions + 1)
    model = runner.model
    if runner.block_draws and model.config.dspark:
        width = model.config.hidden_size * (1 + len(model.config.dspark.taps))
        served = torch.zeros(probe.size, width, dtype=model.dtype, device=model.device)
        runner.store_drafter_keys(runner.prepare(inputs), served)
    return runner.run(inputs, _previous(model, probe.size))


def _previous(model: Model, tokens: int) -> Tensor | None:
    """Zeros for the hidden states that an MTP layer reads."""
    if model.decoder.mtp_input is None:
        return None
    return torch.zeros(tokens, model.decoder.output_width, dtype=model.dtype, device=model.device)


def _last_logits(runner: ModelRunner, hidden: Tensor) -> Tensor:
    return runner.model.logits(hidden[-runner.logit_rows :])[-1].clone()


def _compile(runner: ModelRunner, length: int) -> list[Probe]:
    """Compile for steps of every size. Returns probes that between them launch every kernel."""
    from deepseek_det_kernels.launch import compiled_ahead

    sizes = (DECODES, *(2**power for power in range(16)))
    probes = {Probe(length, min(size, length)) for size in sizes}
    probes |= {Probe(SHORT_CONTEXT, size) for size in (SHORT_CONTEXT, DECODES, 1)}
    between = {Probe(length, size) for size in (*range(16, 1024, 16), *range(1024, length, 128))}
    with compiled_ahead(runner.model.device) as kernels, runner.model.parallel.rehearsal():
        for probe in sorted(probes | between, reverse=True):
            known = len(kernels)
            _last_logits(runner, _hidden_states(runner, probe))
            if len(kernels) > known:
                probes.add(probe)
        _exercise_sampler(runner.model)
    _exercise_sampler(runner.model)
    return sorted(probes - {Probe(length, length)}, reverse=True)


def _exercise_sampler(model: Model) -> None:
    logits = torch.zeros(1, model.config.vocab_size, device=model.device)
    ones = logits.new_ones(1)
    zeros = logits.new_zeros(1, dtype=torch.int32)
    contexts = Contexts(zeros.long(), zeros, zeros, zeros)
    history = History(zeros[None], zeros, zeros[None])
    hashes = model.ops.hash_contexts(contexts, history)
    model.ops.penalize(logits, Penalties(zeros, zeros, zeros, ones, ones, ones), history)
    settings = DrawSettings(
        scales=ones, greedy=zeros, seeds=zeros.long(), context_hashes=hashes, sample_indices=zeros
    )
    model.ops.normalizer(logits, ones)
    token_ids = model.ops.draw(logits, settings)
    model.ops.redraw(logits, settings, Filters(zeros + 1, ones, ones), token_ids)


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def check_machine(model: Model, args: ResolvedArgs) -> None:
    """Refuse deterministic mode where a token's bits depend on the size of its step."""
    if args.device == "cpu" and not args.enable_deterministic_inference:
        return
    length = probe_length(args)
    alone = args.replace(max_running_requests=1, disable_cuda_graph=True)
    if model.draft and args.device == "cuda":  # its bits do not matter, but no request may wait
        draft_args = alone.replace(enable_return_routed_experts=False)
        draft = make_runner(_one_of_each_layer(model.draft), draft_args, length)
        for probe in (Probe(length, length), *_compile(draft, length)):
            _last_logits(draft, _hidden_states(draft, probe))
        del draft
    page = model.cache_specs()[0].page
    runner = make_runner(_one_of_each_layer(model), alone, -(-length // page) * page)
    probes = _compile(runner, length) if args.device == "cuda" else [Probe(length, 1)]
    whole = _hidden_states(runner, Probe(length, length))
    whole_logits = _last_logits(runner, whole)
    for probe in probes:
        start = probe.stop - probe.size
        if unfinished := start % page:  # later tokens have overwritten their inputs
            _hidden_states(runner, Probe(start, unfinished))
        part = _hidden_states(runner, probe)
        is_same = _same_bits(part, whole[probe.stop - probe.size : probe.stop])
        if probe.stop == length:
            is_same &= _same_bits(_last_logits(runner, part), whole_logits)
        if args.enable_deterministic_inference and not is_same:
            advice = "; try --attention-backend triton" if args.attention_backend == "fa3" else ""
            raise StartupError(
                f"the self-check failed: with the {args.attention_backend} backend on this "
                f"{args.device} device, a step of {probe.size} tokens gives other bits than one "
                f"of {length}{advice}"
            )


def _delivers(trial: "Trial", capture: Capture | None) -> bool:
    given = trial.given(0)
    found = trial.expected(0)

    def run() -> None:
        found.copy_(trial.send(given.clone()))  # in a graph, both buffers are the graphs' memory

    replay = capture(run).replay if capture else run
    is_right = True
    for turn in (1, 2):
        given.copy_(trial.given(turn))
        replay()
        is_right &= torch.equal(found, trial.expected(turn))
    return is_right


def check_collectives(parallel: Parallel, capture: Capture | None = None) -> None:
    """Refuse to start if a collective delivers wrong bytes. With `capture`, in a CUDA graph."""
    wrong = [
        f"the {trial.kind} of {trial.size} bytes among {trial.ranks} ranks"
        for size in TRIAL_BYTES
        for trial in parallel.trials(size)
        if not _delivers(trial, capture)
    ]
    for rank, failed in enumerate(parallel.exchange(wrong)):
        if failed:
            where = "in a CUDA graph" if capture else "outside a CUDA graph"
            raise StartupError(
                f"the self-check failed: {where}, {failed[0]} gave rank {rank} wrong bytes; "
                "`deepseek-det selftest` writes a report on this machine's links"
            )


def capture_graphs(runner: ModelRunner) -> None:
    graphs = runner.graphs
    if graphs is None:
        return
    model = runner.model
    if model.draft:
        capture_graphs(runner.draft)
    for key in graphs.keys(runner.backend):
        batch = runner.prepare(padding(key.tokens), key)
        if key.shape == PIECEWISE:  # a capture may neither compile a kernel nor connect ranks
            runner.run_model(batch, _previous(model, key.tokens))
        graphs.capture(batch, runner.run_model)
        hidden = runner.forward(batch)  # the first replay is slow
        if runner.mtp_keys:
            runner.mtp_keys.capture(graphs, batch, hidden)
    if draws := runner.draw_graphs or runner.block_draws:
        draws.capture(graphs)
