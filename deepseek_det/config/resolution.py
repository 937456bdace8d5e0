"""Fills in unset flags and refuses conflicts: a pure function of flags, model and hardware."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from deepseek_det_kernels.chips import ABILITIES

from ..errors import StartupError
from .hardware import Hardware
from .model_config import (
    AttentionConfig,
    CompressedAttentionConfig,
    LatentAttentionConfig,
    ModelConfig,
)
from .server_args import ResolvedArgs, ServerArgs, option

GIB = 2**30
MOST_FA3_CHOSEN = 2048  # FA3 takes sparse attention's chosen keys as one segment
DRAFT_PATH = "speculative_draft_model_path"
WORKING_MEMORY = 8 * GIB  # for activations, logits and graphs
CHUNK_SIZES = {160: 16384, 60: 8192, 35: 4096, 0: 2048}  # by the least GiB of GPU memory


class Decision(NamedTuple):
    """The value that an unset flag gets."""

    flag: str
    value: Any
    why: str


def install_advice(backend: str) -> str:
    """Say how to install a backend. Its package alone may bring another torch, or not fit ours."""
    extra = "gpu" if backend == "triton" else backend
    return f"run pip install '.[{extra}]' in deepseek-det's checkout, for a set with its own torch"


def keeps_fp8(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> bool:
    """Tell whether FP8 weights stay FP8 in memory, instead of being dequantized."""
    abilities = ABILITIES.get(hardware.capability or 0)
    return model.is_fp8 and bool(abilities and abilities.has_fp8) and args.dtype != "float32"


def _basics(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Iterator[Decision]:
    if hardware.capability is not None and hardware.capability < 80:
        raise StartupError(
            f"this GPU is SM{hardware.capability}, and SM80 or newer is needed; use --device cpu"
        )
    if hardware.capability is not None and hardware.capability not in ABILITIES:
        known = ", ".join(f"SM{capability}" for capability in ABILITIES)
        raise StartupError(
            f"this GPU is SM{hardware.capability}, and the kernels are built for {known}; "
            "use --device cpu"
        )
    if args.device is None:
        yield Decision("device", "cuda" if hardware.has_gpu else "cpu", "detected")
    if args.dtype in ("half", "float"):
        dtype = "float16" if args.dtype == "half" else "float32"
        yield Decision("dtype", dtype, f"another name for {args.dtype}")
    elif args.dtype == "auto" and model.dtype in ("bfloat16", "float16"):
        yield Decision("dtype", model.dtype, "the checkpoint's")
    elif args.dtype == "auto" and model.quantization:
        yield Decision("dtype", "bfloat16", "the checkpoint is quantized and names no 16-bit type")
    elif args.dtype == "auto":
        dtype = "float16" if hardware.capability else "float32"
        yield Decision("dtype", dtype, f"the checkpoint's is {model.dtype}")
    if args.context_length is None:
        yield Decision("context_length", min(model.max_positions, 2**24), "the model's")
    elif args.context_length > (most := max(model.max_positions, model.rope.reach)):
        raise StartupError(f"--context-length {args.context_length}: this model allows {int(most)}")
    if args.enable_return_routed_experts and not model.experts:
        raise StartupError("--enable-return-routed-experts: this model has no experts")


def _emulation(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Iterator[Decision]:
    if not hardware.is_emulated:
        return
    if args.device != "cpu":
        raise StartupError("--emulate-hopper runs on a CPU; leave out --device cuda")
    if not args.enable_deterministic_inference:
        raise StartupError("--emulate-hopper needs --enable-deterministic-inference")
    has_indexer = model.attention.indexer or isinstance(model.attention, CompressedAttentionConfig)
    if has_indexer and args.dtype == "float32":
        raise StartupError("--emulate-hopper: an indexer's order in float32 is not emulated")
    if args.tp_size > 1:
        raise StartupError("--emulate-hopper: one rank has the bits of all; leave out --tp-size")
    if args.load_format == "dummy":
        raise StartupError("--emulate-hopper needs a checkpoint: a GPU draws other random weights")
    yield Decision("emulate_hopper", True, "the bits and the fingerprint are an H100's")


def _formats(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Iterator[Decision]:
    """These flags choose nothing. They are taken where they describe what happens anyway."""
    if args.quantization:
        if args.quantization != (model.quantization and model.quantization.method):
            raise StartupError(
                f"--quantization {args.quantization}: this checkpoint is stored otherwise, and "
                "weights run as they are stored; leave the flag out"
            )
        yield Decision("quantization", args.quantization, "the checkpoint's, so nothing changes")
    if args.kv_cache_dtype != "auto":
        shape = model.attention
        is_rounded = isinstance(shape, CompressedAttentionConfig) and shape.rounds_keys
        own = "fp8_e4m3" if is_rounded else args.dtype
        if args.kv_cache_dtype.replace("bf16", "bfloat16") != own:
            raise StartupError(
                f"--kv-cache-dtype {args.kv_cache_dtype}: the model and --dtype fix the cache's "
                f"format, which is {own} here; leave the flag out"
            )
        yield Decision("kv_cache_dtype", own, "the model's, so nothing changes")


def _has_published_heads(shape: AttentionConfig) -> bool:
    if isinstance(shape, LatentAttentionConfig):
        cached = (shape.kv_lora_rank, shape.qk_rope_head_dim)
        return cached == (512, 64) and shape.qk_nope_head_dim == shape.v_head_dim == 128
    return shape.head_dim in (64, 128, 256)


def _obstacle(backend: str, args: ServerArgs, model: ModelConfig, hardware: Hardware) -> str | None:
    """Return the reason why a backend cannot serve, or None if it can."""
    shape = model.attention
    capability = hardware.capability
    if capability is None:
        return None if backend == "torch_native" else "it needs a GPU; on a CPU use torch_native"
    if backend == "torch_native":
        return "it is the CPU's backend; on a GPU use triton"
    if backend == "flashinfer" and args.enable_deterministic_inference:
        return (
            "FlashInfer splits a request's keys according to the whole batch, "
            "so its bits cannot be deterministic; use fa3 on Hopper, or triton on any GPU"
        )
    if backend == "fa3" and capability != 90:
        runs = "runs MLA" if shape.is_latent else "runs"
        return f"it {runs} on Hopper (SM90) only, and this GPU is SM{capability}; use triton"
    if backend != "triton":
        if shape.indexer and (backend != "fa3" or shape.indexer.top_k > MOST_FA3_CHOSEN):
            return f"sparse attention needs triton, or fa3 and at most {MOST_FA3_CHOSEN} keys"
        if isinstance(shape, CompressedAttentionConfig):
            return "compressed attention needs triton"
        if not _has_published_heads(shape):
            return "it has no kernel for this model's head sizes; use triton"
        if shape.sinks or shape.windows:
            return "attention sinks and sliding windows need triton"
        if args.dtype == "float32":
            return "it has no float32 kernels; use triton"
        if hardware.is_emulated and not shape.is_latent and shape.query_dim > 128:
            return "its order for heads of 256 is not emulated; use triton"
    if backend not in hardware.libraries:
        return f"its package is not installed: {install_advice(backend)}"
    return None


def _default_backend(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Decision:
    if hardware.capability is None:
        fastest = "torch_native"
    elif hardware.capability == 90:
        fastest = "fa3"
    else:
        fastest = "flashinfer" if hardware.capability >= 100 else "triton"
    obstacle = _obstacle(fastest, args, model, hardware)
    if obstacle and fastest != "triton":
        why = f"not {fastest}, because {obstacle.partition('; use')[0]}"
        return Decision("attention_backend", "triton", why)
    return Decision("attention_backend", fastest, "the default on this device")


def _backend(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Iterator[Decision]:
    backend = args.attention_backend
    if backend is None:
        decision = _default_backend(args, model, hardware)
        backend = decision.value
        yield decision
    if obstacle := _obstacle(str(backend), args, model, hardware):
        raise StartupError(f"--attention-backend {backend}: {obstacle}")


def _dp_attention(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Iterator[Decision]:
    groups = args.dp_size
    if args.attn_dp_size > 1 and not (args.enable_dp_attention and groups == args.attn_dp_size):
        if groups > 1:
            raise StartupError(
                f"--attn-dp-size {args.attn_dp_size} stands for --dp-size, so leave that out; "
                "whole replicas are servers of their own behind sglang-router"
            )
        groups = args.attn_dp_size
        yield Decision("dp_size", groups, "from --attn-dp-size")
        yield Decision("enable_dp_attention", True, "from --attn-dp-size")
    for flag in ("chunked_prefill_size", "max_running_requests"):
        if 0 < (getattr(args, flag) or 0) < groups:
            raise StartupError(
                f"{option(flag)} {getattr(args, flag)} is shared out among "
                f"--dp-size {groups} groups, so it must be at least that"
            )


def _sizes(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Iterator[Decision]:
    memory = hardware.memory / GIB
    on_gpu = hardware.has_gpu
    if args.chunked_prefill_size is None:
        size = next(size for least, size in CHUNK_SIZES.items() if memory * on_gpu >= least)
        yield Decision(
            "chunked_prefill_size", size, f"for {memory:.0f} GiB of {args.device} memory"
        )
    if args.max_running_requests is None:
        usual = 1024 if on_gpu else 64
        if isinstance(model.attention, CompressedAttentionConfig):
            usual = min(usual, 256)  # each request reserves memory for its sliding window
        requests = min(max(usual, usual // 4 * args.dp_size), 2**14)
        yield Decision("max_running_requests", requests, "the default on this device")
    if args.mem_fraction_static is None:
        fraction = round(max(1 - WORKING_MEMORY / hardware.memory, 0.8), 3) if on_gpu else 0.8
        yield Decision("mem_fraction_static", fraction, "the rest is working memory")
    if not on_gpu and args.max_total_tokens is None:
        slots = max(65536, args.context_length or 0)
        yield Decision("max_total_tokens", slots, "a CPU shares its memory with other programs")
    if not on_gpu and not args.disable_cuda_graph:
        yield Decision("disable_cuda_graph", True, "there is no GPU")


def _check_drafter(args: ServerArgs, model: ModelConfig) -> None:
    algorithm = args.speculative_algorithm
    draft_path = args.speculative_draft_model_path
    if algorithm == "STANDALONE" and draft_path is None:
        raise StartupError(f"--speculative-algorithm {algorithm} needs {option(DRAFT_PATH)}")
    if algorithm != "STANDALONE" and draft_path not in (None, args.model_path):
        raise StartupError(
            f"{option(DRAFT_PATH)} is for STANDALONE alone: NGRAM has no weights, and EAGLE and "
            "DSPARK read theirs in the model's own checkpoint"
        )
    if algorithm in ("EAGLE", "NEXTN") and not model.has_mtp:
        raise StartupError(
            f"--speculative-algorithm {algorithm}: this model has no MTP layer "
            f"(num_nextn_predict_layers); use {'DSPARK, ' * bool(model.dspark)}NGRAM or STANDALONE"
        )
    if algorithm == "DSPARK" and not model.dspark:
        raise StartupError(
            "--speculative-algorithm DSPARK: this model has no DSpark layers, or not all layers "
            f"of dspark_target_layer_ids; use {'EAGLE, ' * model.has_mtp}NGRAM or STANDALONE"
        )


def _dspark_steps(args: ServerArgs, model: ModelConfig) -> int | None:
    """SGLang's DSPARK has a flag of its own for the drafts, and sets --speculative-num-steps 1."""
    if args.speculative_algorithm != "DSPARK" or not model.dspark:
        if args.speculative_dspark_block_size is not None:
            raise StartupError(
                "--speculative-dspark-block-size needs --speculative-algorithm DSPARK"
            )
        return None
    most = model.dspark.block_size
    tokens = args.speculative_num_draft_tokens
    steps = args.speculative_dspark_block_size or (tokens - 1 if tokens else most)
    if steps > most:
        raise StartupError(f"this model's DSpark guesses {most} tokens, and {steps} were asked for")
    return steps


def _speculation(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Iterator[Decision]:
    dspark_steps = _dspark_steps(args, model)
    if args.speculative_algorithm is None:
        for flag in (DRAFT_PATH, "speculative_num_steps", "speculative_num_draft_tokens"):
            if getattr(args, flag) is not None:
                raise StartupError(f"{option(flag)} needs --speculative-algorithm")
        return
    _check_drafter(args, model)
    steps = args.speculative_num_steps
    tokens = args.speculative_num_draft_tokens
    if dspark_steps and steps != dspark_steps:
        steps = dspark_steps
        yield Decision("speculative_num_steps", steps, "the drafts of DSpark's block")
    if steps is None:
        steps = tokens - 1 if tokens else 11 if args.speculative_algorithm == "NGRAM" else 3
        yield Decision("speculative_num_steps", steps, "the most drafts in a step")
    if tokens != steps + 1:
        yield Decision(
            "speculative_num_draft_tokens", steps + 1, "a chain has a draft for each step"
        )


def resolve(
    args: ServerArgs, model: ModelConfig, hardware: Hardware
) -> tuple[ResolvedArgs, list[str]]:
    """Return the complete flags, and a line for the log about each decision."""
    reasons = []
    for rule in (_basics, _emulation, _formats, _backend, _dp_attention, _sizes, _speculation):
        for decision in list(rule(args, model, hardware)):
            args = args.replace(**{decision.flag: decision.value})
            reasons.append(f"{option(decision.flag)} {decision.value}: {decision.why}")
    if model.attention.indexer:
        reasons.append("AttnForwardMethod: MLA, as attention is sparse")
    elif model.attention.is_latent and args.enable_deterministic_inference:
        reasons.append("AttnForwardMethod: pinned to MLA, for determinism")
    elif model.attention.is_latent:
        reasons.append("AttnForwardMethod: MHA or MLA, per batch")
    if model.is_fp8 and not keeps_fp8(args, model, hardware):
        reasons.append(
            f"FP8 weights are dequantized to {args.dtype}: "
            "FP8 needs SM89 or newer and a 16-bit dtype"
        )
    return ResolvedArgs(**dict(args)), reasons
