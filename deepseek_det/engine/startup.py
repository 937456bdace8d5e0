"""From flags to a core that is ready to serve."""

import json
import logging
import time
from dataclasses import asdict, replace
from typing import NamedTuple

import torch

from ..errors import StartupError
from ..files import model_folder
from ..fingerprint import fingerprint, fingerprint_parts
from ..hardware import Hardware, detect_hardware
from ..layers.ops import pick_ops
from ..models.config import ModelConfig
from ..models.families import build_decoder, read_config
from ..models.loader import check_weights, load_weights
from ..models.sources import RandomSource, SafetensorsSource, Source
from ..models.weights import WeightTable
from ..resolution import keeps_fp8, resolve
from ..server_args import ServerArgs
from .core import Core
from .memory import new_runner, pool_capacity
from .messages import Ready
from .model import Model
from .ranks import Ranks
from .topology import check_alike, check_divides, gpu_of, local_ranks
from .warmup import capture_graphs, check_machine, probe_length

logger = logging.getLogger(__name__)


class Plan(NamedTuple):
    """What a rank settles by itself, before it loads anything."""

    args: ServerArgs  # resolved
    config: ModelConfig
    hardware: Hardware
    device: torch.device
    started: float


def _device(args: ServerArgs) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if args.device == "cuda" else torch.device("cpu")


def load_model(args: ServerArgs, config: ModelConfig, fp8: bool, ranks: Ranks | None = None) -> Model:
    device, ranks = _device(args), ranks or Ranks()
    source: Source = RandomSource(device, fp8=config.is_fp8)
    if args.load_format != "dummy":
        source = SafetensorsSource(model_folder(args.model_path, args.revision, weights=True))
    table = WeightTable(getattr(torch, args.dtype), device, ranks.shard)
    if fp8 and config.quantization:
        table.stays_fp8, table.power_of_two_scales = source.is_fp8, config.quantization.power_of_two_scales
    decoder = build_decoder(config, table)
    check_weights(table, source)
    load_weights(table, source, progress=logger.isEnabledFor(logging.INFO))
    context = args.context_length or config.max_positions
    rotary = config.rope.for_context(context).rotary(max(context, probe_length(args)), device)
    ops = pick_ops(device.type, args.enable_deterministic_inference)
    return Model(config, table, decoder, replace(ops, gather=ranks.gather) if ranks.shard.size > 1 else ops, rotary)


def _pick_gpu(args: ServerArgs, rank: int) -> None:
    if args.device != "cpu" and torch.cuda.is_available():
        torch.cuda.set_device(gpu_of(args, rank, torch.cuda.device_count()))  # for this thread alone


def prepare(args: ServerArgs, rank: int = 0) -> Plan:
    started = time.perf_counter()
    config = read_config(model_folder(args.model_path, args.revision), json.loads(args.json_model_override_args))
    _pick_gpu(args, rank)
    hardware = detect_hardware(args.device)
    args, reasons = resolve(args, config, hardware)
    for reason in reasons:
        logger.info("%s", reason)
    return Plan(args, config, hardware, _device(args), started)


@torch.no_grad()
def build_core(plan: Plan, ranks: Ranks) -> tuple[Core, Ready]:
    args, config, hardware, _, started = plan
    parts = fingerprint_parts(args, config, hardware)
    check_alike(ranks.exchange(parts))
    if args.device == "cuda" and not ranks.capturable:
        logger.warning("Ranks share a GPU, so they talk through Gloo instead of NCCL, and CUDA graphs are off")
        args = replace(args, disable_cuda_graph=True)
    try:
        model = load_model(args, config, keeps_fp8(args, config, hardware), ranks)
        logger.info("Weights loaded after %.1f s", time.perf_counter() - started)
        check_machine(model, args)
        logger.info("Kernels ready after %.1f s", time.perf_counter() - started)
        capacity = pool_capacity(model, args, hardware.memory, ranks)
        runner = new_runner(model, args, capacity)
        capture_graphs(runner)
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise StartupError(f"too little memory for this model: {'. '.join(str(error).split('. ')[:3])}") from error
    ranks.exchange(None)  # ready means that every rank is

    logger.info(
        "Engine ready after %.1f s, with %d KV slots; fingerprint %s",
        time.perf_counter() - started, capacity, fingerprint(parts),
    )  # fmt: skip
    experts = len(config.experts.layers) * config.experts.routing.top_k if config.experts else 0
    ready = Ready(
        asdict(args), fingerprint(parts), parts, config.architecture, config.model_type, config.vocab_size,
        [token for token in config.eos_token_ids if token < config.vocab_size], capacity, experts,
    )  # fmt: skip
    return Core(args, runner, capacity, ranks), ready


def start_core(args: ServerArgs) -> tuple[Core, Ready]:
    """Rank 0's core. With several ranks, the others repeat its steps until `Core.close`."""
    if local_ranks(args).start:
        raise StartupError(f"--node-rank {args.node_rank} takes no requests; start it with deepseek_det.launch_server")
    plan = prepare(args)
    if args.tp_size == 1:
        return build_core(plan, Ranks())
    check_divides(plan.config, args.tp_size)
    if not torch.distributed.is_available():
        raise StartupError(f"--tp-size {args.tp_size}: this build of torch lacks torch.distributed")
    from .group import Group
    from .roster import Roster

    roster = Roster.host(plan.args)
    try:
        return build_core(plan, Group(roster, plan.device))
    except BaseException as error:
        roster.dismiss(str(error) or type(error).__name__)
        raise
