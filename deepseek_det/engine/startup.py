"""From flags to a core that is ready to serve."""

import json
import logging
import time
from dataclasses import asdict

import torch

from ..errors import StartupError
from ..files import model_folder
from ..fingerprint import fingerprint, fingerprint_parts
from ..hardware import detect_hardware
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
from .runner import Runner
from .warmup import capture_graphs, check_machine, probe_length

logger = logging.getLogger(__name__)


def load_model(args: ServerArgs, config: ModelConfig, fp8: bool) -> Model:
    device = torch.device("cuda", torch.cuda.current_device()) if args.device == "cuda" else torch.device("cpu")
    source: Source = RandomSource(device, fp8=config.quantization is not None)
    if args.load_format != "dummy":
        source = SafetensorsSource(model_folder(args.model_path, args.revision, weights=True))
    table = WeightTable(getattr(torch, args.dtype), device)
    if fp8 and config.quantization:
        table.stays_fp8, table.power_of_two_scales = source.is_fp8, config.quantization.power_of_two_scales
    decoder = build_decoder(config, table)
    check_weights(table, source)
    load_weights(table, source, progress=logger.isEnabledFor(logging.INFO))
    context = args.context_length or config.max_positions
    rotary = config.rope.for_context(context).rotary(max(context, probe_length(args)), device)
    return Model(config, table, decoder, pick_ops(device.type, args.enable_deterministic_inference), rotary)


def make_runner(model: Model, args: ServerArgs, capacity: int) -> Runner:
    runner = new_runner(model, args, capacity)
    capture_graphs(runner)
    return runner


@torch.no_grad()
def start_core(args: ServerArgs) -> tuple[Core, Ready]:
    started = time.perf_counter()
    config = read_config(model_folder(args.model_path, args.revision), json.loads(args.json_model_override_args))
    hardware = detect_hardware(args.device)
    args, reasons = resolve(args, config, hardware)
    for reason in reasons:
        logger.info("%s", reason)
    try:
        model = load_model(args, config, keeps_fp8(args, config, hardware))
        logger.info("Weights loaded after %.1f s", time.perf_counter() - started)
        check_machine(model, args)
        logger.info("Kernels ready after %.1f s", time.perf_counter() - started)
        capacity = pool_capacity(model, args, hardware.memory)
        runner = make_runner(model, args, capacity)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"too little memory for this model: {'. '.join(str(error).split('. ')[:3])}") from error

    parts = fingerprint_parts(args, config, hardware)
    logger.info(
        "Engine ready after %.1f s, with %d KV slots; fingerprint %s",
        time.perf_counter() - started, capacity, fingerprint(parts),
    )  # fmt: skip
    experts = len(config.experts.layers) * config.experts.routing.top_k if config.experts else 0
    ready = Ready(
        asdict(args), fingerprint(parts), parts, config.architecture, config.model_type, config.vocab_size,
        [token for token in config.eos_token_ids if token < config.vocab_size], capacity, experts,
    )  # fmt: skip
    return Core(args, runner, capacity), ready
