"""Sizes the KV pool, makes it, and gives memory back."""

import gc
import logging

import torch

from ..errors import StartupError
from ..server_args import ServerArgs
from .kv_pool import slot_width
from .model import Model
from .ranks import Ranks
from .runner import Runner, noted_experts

logger = logging.getLogger(__name__)

MOST_SLOTS = 2**23


def pool_capacity(model: Model, args: ServerArgs, memory: int, ranks: Ranks) -> int:
    """The slots that fit under --mem-fraction-static beside the weights, on the rank with the least room."""
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        ranks.exchange(None)  # ranks that share a card measure it when all have loaded
        used = memory - torch.cuda.mem_get_info(model.device)[0]
    else:
        used = sum(target.shape.numel() for items in model.weights.placements.values() for _, target in items)
        used *= model.dtype.itemsize * ranks.neighbours
    room = int(memory * (args.mem_fraction_static or 1) - used) // ranks.neighbours
    positions = min(args.context_length or 0, args.max_total_tokens or MOST_SLOTS)
    room -= 4 * (args.max_running_requests or 1) * positions * (1 + (args.attention_backend == "flashinfer"))  # tables
    slot = model.config.layers * (slot_width(model.attention) * model.dtype.itemsize + 2 * noted_experts(model, args))
    fit, used = min(ranks.exchange((room // slot, used)))
    if fit < 1:
        raise StartupError(
            f"too little memory: {used / 2**30:.1f} of {memory / 2**30:.1f} GiB are in use, which leaves nothing for "
            f"the KV pool under --mem-fraction-static {args.mem_fraction_static}, beside the page tables of "
            f"--max-running-requests {args.max_running_requests}"
        )
    if args.max_total_tokens and args.max_total_tokens > fit:
        logger.warning("--max-total-tokens %d does not fit in memory; using %d", args.max_total_tokens, fit)
    usable = (args.max_running_requests or 1) * (args.context_length or 1)
    return min(fit, args.max_total_tokens or min(usable, MOST_SLOTS))


def new_runner(model: Model, args: ServerArgs, capacity: int) -> Runner:
    return Runner(model, args, capacity, args.max_running_requests or 1, graphs=not args.disable_cuda_graph)


def return_memory() -> None:
    """Hand the GPU memory that nothing refers to back to the driver, where other processes can have it too."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
