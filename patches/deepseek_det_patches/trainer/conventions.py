"""How transformers calls a model's modules. That differs between its releases."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

CACHE_NAMES = ("past_key_values", "cache")  # the older, and the newer
# An argument that is not here might change the result, and the patch would not know how.
KNOWN_ARGUMENTS = {
    # Obeyed or refused by the patch.
    *("attention_mask", "position_ids", "is_causal", "output_attentions", "output_router_logits"),
    # Served by transformers, around the patch.
    *("use_cache", "return_dict", "output_hidden_states", "tie_last_hidden_states"),
    *("num_items_in_batch", "shift_labels", "ignore_index"),
    # They follow from the mask, the positions and the cache.
    *("position_embeddings", "cache_position", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    # Tokenizers make it, and none of these families reads it.
    "token_type_ids",
}


def check_arguments(options: dict[str, Any]) -> None:
    given = {name for name, value in options.items() if value is not None}
    if unknown := given - KNOWN_ARGUMENTS:
        raise ValueError(
            f"the patch does not know the argument {min(unknown)!r}, and will not ignore it; "
            "leave it out, or if transformers added it, install a release that is tested"
        )


def cache_name(body: nn.Module) -> str:
    """What the model's loop over its layers calls the KV cache."""
    parameters = inspect.signature(type(body).forward).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def take_cache(options: dict[str, Any], by_position: Any = None) -> Any:
    """Remove the cache from `options`, under either name."""
    given = [by_position, *(options.pop(name, None) for name in CACHE_NAMES)]
    caches = [cache for cache in given if cache is not None]
    if len(caches) > 1:
        raise ValueError("give only one of past_key_values and cache")
    return caches[0] if caches else None


def finished_mask(body: Any, is_sparse: bool, like: Tensor) -> Tensor | dict[str, Tensor]:
    """A mask that transformers takes as it is, so that it builds no quadratic one."""
    mask = like.new_empty(0, 0, 0, 0)
    return dict.fromkeys(body.config.layer_types, mask) if is_sparse else mask


def returns_chosen_keys(layer: nn.Module) -> bool:
    """GLM-5's layers also return their choice of keys, for a next one that has no indexer."""
    return "prev_topk_indices" in inspect.signature(type(layer).forward).parameters


def forward_must_checkpoint(layer: Any) -> bool:
    """Older releases checkpoint around `forward`. Newer ones do it inside, so it falls to us."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    is_wanted = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    return is_wanted and "__call__" not in vars(GradientCheckpointingLayer)


def uses_hub_kernels(model: Any) -> bool:
    """Newer releases swap kernels from the hub into `forward`, anew at each change of mode."""
    return hasattr(model, "reset_kernels") and model.use_kernels
