"""List the layouts in which a model fits. Only its config is read."""

import argparse
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

from ..config.files import model_folder
from ..config.hardware import Hardware
from ..config.model_config import ModelConfig
from ..config.resolution import keeps_fp8, resolve
from ..config.server_args import ResolvedArgs, ServerArgs
from ..config.server_args import add_arguments as add_server_flags
from ..distributed.layout import Layout
from ..engine.startup import standalone_draft
from ..errors import StartupError
from ..models.families import read_config
from ..models.sizing import RankSize, divisors, rank_size
from ..runner.memory import page_table_bytes, slots_within, wanted_slots
from .arguments import positive

GIB = 2**30
HOPPER = 90
MOST_GPUS = 1024
MOST_GIB = 4096
# The server's flags that change what a rank holds.
SIZING_FLAGS = (
    "revision",
    "json_model_override_args",
    "dtype",
    "context_length",
    "max_running_requests",
    "max_total_tokens",
    "mem_fraction_static",
    "enable_return_routed_experts",
    "speculative_algorithm",
    "speculative_draft_model_path",
    "speculative_draft_model_revision",
)
DEFAULT_FLAGS = ServerArgs("")


class Estimate(NamedTuple):
    layout: Layout
    weight_bytes: int  # on each rank
    cache_tokens: int  # on each rank


def _size(args: ResolvedArgs, config: ModelConfig, layout: Layout, hardware: Hardware) -> RankSize:
    return rank_size(
        config,
        layout,
        getattr(torch, args.dtype),
        keeps_fp8(args, config, hardware),
        args.uses_own_drafter,
        args.enable_return_routed_experts,
    )


def estimate(
    config: ModelConfig, layout: Layout, memory: int, flags: ServerArgs = DEFAULT_FLAGS
) -> Estimate:
    """Size a rank as the server would on a Hopper GPU of `memory` bytes."""
    hardware = Hardware(HOPPER, memory, {"triton": ""})
    args, _ = resolve(flags.replace(tp_size=layout.tp, dp_size=layout.dp), config, hardware)
    weight_bytes, pools, _ = _size(args, config, layout, hardware)
    if args.speculative_algorithm == "STANDALONE":  # each attention group has a whole copy
        group = Layout(layout.tp // layout.dp)
        draft = _size(*standalone_draft(args, config, hardware), group, hardware)
        weight_bytes += draft.weight_bytes
        pools += draft.pools
    args = args.for_dp_rank()
    room = int(memory * args.mem_fraction_static) - weight_bytes - page_table_bytes(args)
    fit = slots_within(room, pools, args.max_running_requests)
    slots = min(fit, wanted_slots(args, pools[0][0].page))
    return Estimate(layout, weight_bytes, slots)


def estimates(config: ModelConfig, gpus: int, memory: int, flags: ServerArgs) -> Iterator[Estimate]:
    """Yield each size of DP attention, with no expert parallelism and with the most that runs.

    The sizes between those two take the same memory.
    """
    for dp in divisors(gpus):
        with suppress(StartupError):
            yield estimate(config, Layout(gpus, dp), memory, flags)
        for ep in reversed(divisors(gpus)[1:]):
            with suppress(StartupError):
                yield estimate(config, Layout(gpus, dp, ep), memory, flags)
                break


def _table(found: list[Estimate]) -> str:
    rows = [("Flags", "Weights per rank", "Cache tokens per rank", "Cache tokens in all")]
    for layout, weight_bytes, tokens in found:
        weights = f"{weight_bytes / GIB:.1f} GiB"
        rows.append((str(layout), weights, f"{tokens:,}", f"{tokens * layout.dp:,}"))
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "   ".join([flags.ljust(first), *map(str.rjust, cells, others)]) for flags, *cells in rows
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a Hugging Face repository")
    parser.add_argument("--gpus", type=positive, required=True, help="on all machines together")
    parser.add_argument("--gpu-memory", type=positive, required=True, help="GiB of each")
    add_server_flags(parser, names=SIZING_FLAGS)


def main(args: argparse.Namespace) -> int:
    if args.gpus > MOST_GPUS:
        raise StartupError(f"--gpus may be at most {MOST_GPUS}")
    if args.gpu_memory > MOST_GIB:
        raise StartupError(f"--gpu-memory is in GiB, and may be at most {MOST_GIB}")
    flags = ServerArgs(args.model, **{name: getattr(args, name) for name in SIZING_FLAGS})
    overrides = json.loads(flags.json_model_override_args)
    config = read_config(model_folder(flags.model_path, flags.revision), overrides)
    memory = args.gpu_memory * GIB
    found = list(estimates(config, args.gpus, memory, flags))
    if not found:
        try:
            estimate(config, Layout(args.gpus), memory, flags)
        except StartupError as error:
            print(f"No layout of {args.gpus} GPUs suits this model: {error}")
        return 1
    fitting = [item for item in found if item.cache_tokens]
    if not fitting:
        least = min(item.weight_bytes for item in found) / GIB
        print(
            f"No layout fits {args.gpus} GPUs of {args.gpu_memory} GiB: a rank's weights take at "
            f"least {least:.1f} GiB, and it needs working memory and a cache besides"
        )
        return 1
    print(_table(fitting))
    if config.engram:
        on_host = rank_size(config, fitting[0].layout).host_bytes / GIB
        print(f"Each machine also holds Engram's tables in its own memory: {on_host:.1f} GiB.")
    return 0
