"""From flags to a core that is ready to serve."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from deepseek_det_kernels.formats import LEAVES

from ..attention.registry import backend_class
from ..config.files import model_folder, resolve_revision
from ..config.fingerprint import fingerprint, fingerprint_parts
from ..config.hardware import Hardware, detect_hardware, emulated_hopper
from ..config.libraries import untested_libraries
from ..config.model_config import ModelConfig
from ..config.resolution import install_advice, keeps_fp8, resolve
from ..config.server_args import ResolvedArgs, ServerArgs
from ..distributed.layout import Layout
from ..distributed.parallel import Parallel
from ..distributed.topology import check_alike, gpu_of, local_ranks
from ..errors import StartupError
from ..layers.ops import emulated_ops, pick_ops
from ..models.engram import token_classes
from ..models.families import (
    build_decoder,
    build_drafter,
    checkpoint_source,
    random_source,
    read_config,
)
from ..models.model import Model
from ..models.sizing import active_parameters, check_layout, rank_size
from ..runner.lockstep import make_runner
from ..runner.memory import pool_capacity
from ..runner.warmup import capture_graphs, check_collectives, check_machine, probe_length
from ..weights.host_memory import HostMemory
from ..weights.loader import check_weights, load_weights
from ..weights.streaming import stream_layers
from ..weights.table import WeightTable
from .control.memory_saver import is_out_of_memory
from .core import Core
from .messages import Ready

logger = logging.getLogger(__name__)

MOST_HELD = 0.5  # of its memory, beyond which an emulation leaves its weights on disk


class Plan(NamedTuple):
    """What a rank settles by itself, before it loads anything."""

    args: ResolvedArgs
    config: ModelConfig
    hardware: Hardware
    device: torch.device
    started: float


def _check_libraries(args: ResolvedArgs) -> None:
    """Check that the backend loads, before the weights, which may take long."""
    on_gpu = ["triton", args.attention_backend] if args.device == "cuda" else []
    for notice in untested_libraries(dict.fromkeys(["torch", *on_gpu])):
        logger.warning("%s", notice)
    try:
        backend_class(args.attention_backend, args.emulate_hopper)
    except Exception as error:  # a library that was built for another torch fails in many ways
        other = (
            "--device cpu" if args.attention_backend == "triton" else "--attention-backend triton"
        )
        raise StartupError(
            f"the {args.attention_backend} backend does not load ({error.__cause__ or error}); "
            f"start with {other}, or {install_advice(args.attention_backend)}"
        ) from error


def _at_fixed_commits(args: ServerArgs) -> ServerArgs:
    """Resolve hub revisions to commits, so that every rank and the front end read the same."""
    args = args.replace(revision=resolve_revision(args.model_path, args.revision))
    if args.speculative_algorithm != "STANDALONE" or args.speculative_draft_model_path is None:
        return args
    with _blamed("--speculative-draft-model-path"):
        commit = resolve_revision(
            args.speculative_draft_model_path, args.speculative_draft_model_revision
        )
    return args.replace(speculative_draft_model_revision=commit)


def make_plan(args: ServerArgs, rank: int = 0) -> Plan:
    started = time.perf_counter()
    args = _at_fixed_commits(args)
    overrides = json.loads(args.json_model_override_args)
    config = read_config(model_folder(args.model_path, args.revision), overrides)
    if args.device != "cpu" and not args.emulate_hopper and torch.cuda.is_available():
        torch.cuda.set_device(gpu_of(args, rank, torch.cuda.device_count()))  # in this thread
    hardware = emulated_hopper() if args.emulate_hopper else detect_hardware(args.device)
    resolved, reasons = resolve(args, config, hardware)
    for reason in reasons:
        logger.info("%s", reason)
    _check_libraries(resolved)
    device = torch.device("cpu")
    if resolved.device == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    return Plan(args=resolved, config=config, hardware=hardware, device=device, started=started)


def _streams_weights(plan: Plan) -> bool:
    args = plan.args
    if not args.emulate_hopper or args.speculative_algorithm:
        return False
    is_fp8 = keeps_fp8(args, plan.config, plan.hardware)
    size = rank_size(plan.config, Layout(), getattr(torch, args.dtype), is_fp8)
    memory = plan.hardware.memory * args.mem_fraction_static
    return size.weight_bytes + size.host_bytes > MOST_HELD * memory


def _load_one(plan: Plan, parallel: Parallel) -> Model:
    """Load a model, with its own drafter if that is used. Updates then reach the drafter too."""
    args = plan.args
    config = plan.config
    source = random_source(plan.device, config)
    if args.load_format != "dummy":
        folder = model_folder(args.model_path, args.revision, weights=True)
        source = checkpoint_source(folder, config)
    table = WeightTable(getattr(torch, args.dtype), plan.device, parallel.shard)
    table.expert_shard = Layout.of(args).experts(parallel.world.rank)
    table.host_memory = HostMemory(parallel, args.nnodes)
    table.is_streamed = _streams_weights(plan)
    if keeps_fp8(args, config, plan.hardware):
        table.stays_fp8 = source.is_fp8
    decoder = build_decoder(config, table)
    check_weights(table, source)
    drafter = None
    if args.uses_own_drafter:
        needed = "its layers" if config.dspark else "the MTP layer"
        with _blamed(f"{args.speculative_algorithm} needs {needed}"):
            decoder, drafter = build_drafter(config, table, decoder)
            check_weights(table, source, table.optional)
    classes = token_classes(config, model_folder(args.model_path, args.revision), plan.device)
    if table.is_streamed:
        logger.warning("The weights are too large to hold, so every step reads them from disk")
        decoder = stream_layers(decoder, table, source)
    else:
        load_weights(table, source, progress=logger.isEnabledFor(logging.INFO))
    positions = max(args.context_length, probe_length(args))
    ops = pick_ops(args.device, args.enable_deterministic_inference)
    model = Model(
        config=config,
        weights=table,
        decoder=decoder,
        ops=emulated_ops() if args.emulate_hopper else ops,
        parallel=parallel,
        rotary=config.rope.for_context(args.context_length).rotary(positions, plan.device),
        token_classes=classes,
    )
    return replace(model, draft=replace(model, decoder=drafter)) if drafter else model


@contextmanager
def _blamed(subject: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{subject}: {error}") from error


def standalone_draft(
    served_args: ResolvedArgs, served: ModelConfig, hardware: Hardware
) -> tuple[ResolvedArgs, ModelConfig]:
    """The flags and the config of the model that STANDALONE drafts with."""
    args = served_args.replace(
        model_path=served_args.speculative_draft_model_path,
        revision=served_args.speculative_draft_model_revision,
        enable_return_routed_experts=False,
        quantization=None,
        kv_cache_dtype="auto",
        dp_size=1,  # each attention group has a whole copy, so that drafting waits for no other
        attn_dp_size=1,
        ep_size=1,
    )
    config = read_config(model_folder(args.model_path, args.revision))
    if config.hyper_connections:
        raise StartupError("DeepSeek-V4 cannot be a draft model, nor can V4.1")
    if config.vocab_size != served.vocab_size:
        raise StartupError(
            f"it has {config.vocab_size} tokens, and the served model {served.vocab_size}"
        )
    # The backend must suit it. Beyond its own context length it only guesses badly.
    resolve(args.replace(context_length=2), config, hardware)
    return args, config


def load_model(plan: Plan, parallel: Parallel) -> Model:
    if plan.args.speculative_algorithm != "STANDALONE":
        return _load_one(plan, parallel)
    with _blamed("--speculative-draft-model-path"):
        args, config = standalone_draft(plan.args, plan.config, plan.hardware)
        draft = _load_one(plan._replace(args=args, config=config), parallel)
    return replace(_load_one(plan, parallel), draft=draft)


def _log_emulated_speed(model: Model) -> None:
    x = torch.ones(512, 1024, dtype=model.dtype)
    started = time.perf_counter()
    model.ops.linear(x, x)
    rate = len(x) * x.numel() / (time.perf_counter() - started)
    seconds = 1000 * active_parameters(model.decoder) / rate
    logger.warning("Emulating an H100: 1,000 tokens take about %.0f s, plus attention", seconds)


@torch.no_grad()
def build_core(plan: Plan, parallel: Parallel) -> tuple[Core, Ready]:
    args = plan.args.for_dp_rank()
    config = plan.config
    parts = fingerprint_parts(args, config, plan.hardware)
    check_alike(parallel.exchange(parts))
    check_collectives(parallel)
    try:
        model = load_model(plan, parallel)
        logger.info("Weights loaded after %.1f s", time.perf_counter() - plan.started)
        check_machine(model, args)
        logger.info("Kernels ready after %.1f s", time.perf_counter() - plan.started)
        if args.emulate_hopper:
            _log_emulated_speed(model)
        capacity = pool_capacity(model, args, plan.hardware.memory)
        runner = make_runner(model, args, capacity)
        capture_graphs(runner)
        if runner.graphs:
            check_collectives(parallel, runner.graphs.capture_whole)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        summary = ". ".join(str(error).split(". ")[:3])
        raise StartupError(f"too little memory for this model: {summary}") from error
    parallel.barrier()  # ready means that every rank is

    experts = config.experts
    ready = Ready(
        args=plan.args,
        fingerprint=fingerprint(parts),
        fingerprint_parts=parts,
        architecture=config.architecture,
        model_type=config.model_type,
        vocab_size=config.vocab_size,
        eos_token_ids=[token for token in config.eos_token_ids if token < config.vocab_size],
        max_total_tokens=capacity,
        routed_experts_per_token=len(experts.layers) * experts.routing.top_k if experts else 0,
        has_experts=[bool(experts and layer in experts.layers) for layer in range(config.layers)],
    )
    logger.info(
        "Engine ready after %.1f s, with %d KV slots%s; fingerprint %s",
        time.perf_counter() - plan.started,
        capacity,
        f" in each of {args.dp_size} attention groups" if args.dp_size > 1 else "",
        ready.fingerprint,
    )
    return Core(args, runner, capacity), ready


def start_core(args: ServerArgs) -> tuple[Core, Ready]:
    """Start rank 0's core. Any other ranks repeat its steps until `Core.close`."""
    if local_ranks(args).start:
        raise StartupError(
            f"--node-rank {args.node_rank} takes no requests; "
            "start it with deepseek_det.launch_server"
        )
    plan = make_plan(args)
    layout = Layout.of(plan.args)
    if layout == Layout():
        return build_core(plan, Parallel())
    check_layout(plan.config, layout, args.nnodes, plan.args.enable_dp_attention)
    if LEAVES % layout.ep and not plan.args.disable_cuda_graph:
        logger.info("An --ep-size that divides %d sends fewer bytes in a decode step", LEAVES)
    if not torch.distributed.is_available():
        raise StartupError(f"--tp-size {args.tp_size}: this build of torch lacks torch.distributed")
    from ..distributed.connections.rendezvous import Rendezvous
    from ..distributed.group import Group

    rendezvous = Rendezvous.host(plan.args)
    try:
        return build_core(plan, Group(rendezvous, plan.device))
    except BaseException as error:
        rendezvous.dismiss(str(error) or type(error).__name__)
        raise
