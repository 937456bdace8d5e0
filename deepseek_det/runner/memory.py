"""Sizes the KV pool, and gives memory back."""

import bisect
import gc
import logging

import torch

from ..cache.pool import pool_bytes
from ..config.server_args import ResolvedArgs
from ..errors import StartupError
from ..layers.cache_spec import CacheSpec
from ..models.model import Model

logger = logging.getLogger(__name__)

MOST_SLOTS = 2**23


def _memory_in_use(model: Model, memory: int) -> int:
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        model.parallel.barrier()  # ranks that share a card measure it when all have loaded
        free, _ = torch.cuda.mem_get_info(model.device)
        return memory - free
    tables = {id(own.weights): own.weights for own in (model, model.draft or model)}.values()
    held = sum(storage.nbytes() for table in tables for storage in table.storages())
    return held * model.parallel.neighbours


def page_table_bytes(args: ResolvedArgs) -> int:
    positions = min(args.context_length, args.max_total_tokens or MOST_SLOTS)
    copies = 2 if args.attention_backend == "flashinfer" else 1
    return 4 * args.max_running_requests * positions * copies


def slots_within(room: int, pools: list[list[CacheSpec]], requests: int) -> int:
    """The most slots, in whole pages of the first pool, with which all fit in `room` bytes."""

    def size(slots: int) -> int:
        return sum(pool_bytes(specs, slots, requests) for specs in pools)

    page = pools[0][0].page
    return bisect.bisect_right(range(page, room, page), room, key=size) * page


def wanted_slots(args: ResolvedArgs, page: int) -> int:
    """What a pool takes if the memory allows it."""
    usable = args.max_running_requests * args.context_length
    wanted = args.max_total_tokens or min(usable, MOST_SLOTS)
    return -(-wanted // page) * page


def pool_capacity(model: Model, args: ResolvedArgs, memory: int) -> int:
    """The slots that fit under --mem-fraction-static, on the rank with the least room."""
    used = _memory_in_use(model, memory)
    room = int(memory * args.mem_fraction_static - used) // model.parallel.neighbours
    room -= page_table_bytes(args)
    pools = [model.cache_specs(args.enable_return_routed_experts)]
    if model.draft:
        pools.append(model.draft.cache_specs())
    page = pools[0][0].page
    fit = slots_within(room, pools, args.max_running_requests)
    fit, used = min(model.parallel.exchange((fit, used)))
    if fit < 1:
        raise StartupError(
            f"too little memory: {used / 2**30:.1f} of {memory / 2**30:.1f} GiB are in use, which "
            f"leaves nothing for the KV pool under --mem-fraction-static "
            f"{args.mem_fraction_static}, beside the page tables of "
            f"--max-running-requests {args.max_running_requests}"
        )
    if args.max_total_tokens and args.max_total_tokens > fit:
        logger.warning(
            "--max-total-tokens %d does not fit in memory; using %d", args.max_total_tokens, fit
        )
    return min(fit, wanted_slots(args, page))


def return_memory() -> None:
    """Hand the GPU memory that nothing refers to back to the driver, and so to other processes."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
