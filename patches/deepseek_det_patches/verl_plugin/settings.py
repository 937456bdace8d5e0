"""Translates verl's config and sampling parameters into the engine's flags and requests."""

from typing import Any

from verl.utils.device import get_device_name

from deepseek_det.errors import StartupError

from . import NAME


def model_setting(model: Any, name: str) -> Any:
    """Read a key of `model.override_config`, the one place that trainer and rollout both see."""
    return getattr(model.hf_config, name, None)


def refuse(reasons: dict[str, Any]) -> None:
    """Raise for the first reason whose condition holds."""
    for reason, applies in reasons.items():
        if applies:
            raise StartupError(f"{NAME}: {reason}")


def check_rollout(rollout: Any) -> None:
    refuse(
        {
            "rollout.data_parallel_size must be 1; verl starts a replica for each group of "
            "tensor_model_parallel_size cards": rollout.data_parallel_size > 1,
            "rollout.pipeline_model_parallel_size must be 1": (
                rollout.pipeline_model_parallel_size > 1
            ),
            "rollout.quantization would leave a gap; give a quantized checkpoint as "
            "model.override_config.quantize_like": rollout.quantization,
            "rollout.enable_rollout_routing_replay is not supported; a patched trainer picks "
            "the same experts by itself": rollout.enable_rollout_routing_replay,
        }
    )


def engine_flags(rollout: Any, model: Any, replica_rank: int) -> dict[str, Any]:
    """Return the `Engine`'s arguments. `rollout.engine_kwargs.deepseek_det` has the last word."""
    return {
        "device": get_device_name(),
        "model_path": model_setting(model, "quantize_like") or model.local_path,
        "tokenizer_path": model.local_tokenizer_path,
        "enable_deterministic_inference": True,
        "attention_backend": model_setting(model, "attention_backend"),
        "random_seed": rollout.seed + replica_rank,
        "dtype": rollout.dtype,
        "context_length": rollout.max_model_len,
        "tp_size": rollout.tensor_model_parallel_size,
        "ep_size": rollout.expert_parallel_size,
        "max_running_requests": rollout.max_num_seqs,
        "chunked_prefill_size": rollout.max_num_batched_tokens,
        "disable_radix_cache": not rollout.enable_prefix_caching,
        "disable_cuda_graph": rollout.enforce_eager,
        **(rollout.engine_kwargs.get(NAME) or {}),
    }


def request_params(
    rollout: Any, asked: dict[str, Any], prompt_length: int, context_length: int
) -> dict[str, Any]:
    """Return the request's parameters. The engine refuses a key that it does not know."""
    params = {"ignore_eos": rollout.ignore_eos} | asked
    params.pop("logprobs", None)
    # A later turn's prompt holds the earlier turns, which have used up some of the response.
    left = rollout.prompt_length + rollout.response_length - prompt_length
    wanted = params.pop("max_tokens", min(rollout.response_length, left))
    wanted = params.get("max_new_tokens", wanted)
    return params | {"max_new_tokens": max(0, min(wanted, context_length - prompt_length))}
