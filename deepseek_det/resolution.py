"""Fill in unset flags, and refuse conflicts: a pure function of the flags, the model and the hardware."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .errors import StartupError
from .hardware import Hardware
from .models.config import ModelConfig
from .server_args import ServerArgs, option

Choices = Iterator[tuple[str, Any, str]]  # (flag, value, why)

GIB = 2**30
WORKING_MEMORY = 8 * GIB  # for activations, logits and graphs
INSTALL = {
    "fa3": "pip install sglang-kernel",
    "flashinfer": "pip install flashinfer-python",
    "triton": "pip install triton",
}


def keeps_fp8(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> bool:
    """Whether FP8 weights stay so in memory."""
    return model.is_fp8 and (hardware.capability or 0) >= 89 and args.dtype != "float32"


def _basics(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Choices:
    if hardware.capability is not None and hardware.capability < 80:
        raise StartupError(f"this GPU is SM{hardware.capability}, and SM80 or newer is needed; use --device cpu")
    if args.device is None:
        yield "device", "cuda" if hardware.capability else "cpu", "detected"
    if args.dtype in ("half", "float"):
        yield "dtype", "float16" if args.dtype == "half" else "float32", f"another name for {args.dtype}"
    elif args.dtype == "auto" and model.dtype in ("bfloat16", "float16"):
        yield "dtype", model.dtype, "the checkpoint's"
    elif args.dtype == "auto" and model.quantization:
        yield "dtype", "bfloat16", "the checkpoint is quantized and names no 16-bit type"
    elif args.dtype == "auto":
        yield "dtype", "float16" if hardware.capability else "float32", f"the checkpoint's is {model.dtype}"
    if args.context_length is None:
        yield "context_length", min(model.max_positions, 2**24), "the model's"
    elif args.context_length > model.max_positions:
        raise StartupError(f"--context-length {args.context_length}: this model allows {model.max_positions}")
    if args.enable_return_routed_experts and not model.experts:
        raise StartupError("--enable-return-routed-experts: this model has no experts")


def _obstacle(backend: str, args: ServerArgs, model: ModelConfig, hardware: Hardware) -> str | None:
    """Why the backend cannot serve, if it cannot."""
    shape, capability = model.attention, hardware.capability
    if capability is None:
        return None if backend == "torch_native" else "it needs a GPU; on a CPU use torch_native"
    if backend == "torch_native":
        return "it is the CPU's backend; on a GPU use triton"
    if backend == "flashinfer" and args.enable_deterministic_inference:
        return (
            "FlashInfer splits a request's keys according to the whole batch, so its bits cannot be deterministic; "
            "use fa3 on Hopper, or triton on any GPU"
        )
    if backend == "fa3" and capability != 90:
        return f"it runs {'MLA ' * shape.is_latent}on Hopper (SM90) only, and this GPU is SM{capability}; use triton"
    if backend != "triton":
        dims = ((64, 512),) if shape.is_latent else ((64, 64), (128, 128), (256, 256))
        expanded = (shape.nope_dim, shape.expanded_value_dim)
        if (shape.key_dim, shape.value_dim) not in dims or expanded not in ((0, 0), (128, 128)):
            return "it has no kernel for this model's head sizes; use triton"
        if shape.sinks or shape.windows:
            return "attention sinks and sliding windows need triton"
        if args.dtype == "float32":
            return "it has no float32 kernels; use triton"
    return None if backend in hardware.libraries else f"its package is not installed: {INSTALL[backend]}"


def _backend(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Choices:
    backend, why = args.attention_backend, "the default on this device"
    if backend is None:
        backend = "triton" if hardware.capability else "torch_native"
        is_blackwell = (hardware.capability or 0) >= 100
        first = "fa3" if hardware.capability == 90 else "flashinfer" if is_blackwell else backend
        if first != backend and (obstacle := _obstacle(first, args, model, hardware)):
            why = f"not {first}, because {obstacle.partition('; use')[0]}"
        else:
            backend = first
        yield "attention_backend", backend, why
    if obstacle := _obstacle(backend, args, model, hardware):
        raise StartupError(f"--attention-backend {backend}: {obstacle}")


def _sizes(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> Choices:
    memory, on_gpu = hardware.memory / GIB, hardware.capability is not None
    if args.chunked_prefill_size is None:
        size = 16384 if memory >= 160 else 8192 if memory >= 60 else 4096 if memory >= 35 else 2048
        yield "chunked_prefill_size", size if on_gpu else 2048, f"for {memory:.0f} GiB of {args.device} memory"
    if args.max_running_requests is None:
        yield "max_running_requests", 1024 if on_gpu else 64, "the default on this device"
    if args.mem_fraction_static is None:
        fraction = round(max(1 - WORKING_MEMORY / hardware.memory, 0.8), 3) if on_gpu else 0.8
        yield "mem_fraction_static", fraction, "the rest is working memory"
    if not on_gpu and args.max_total_tokens is None:
        yield "max_total_tokens", max(65536, args.context_length or 0), "a CPU shares its memory with other programs"
    if not on_gpu and not args.disable_cuda_graph:
        yield "disable_cuda_graph", True, "there is no GPU"


def resolve(args: ServerArgs, model: ModelConfig, hardware: Hardware) -> tuple[ServerArgs, list[str]]:
    """The complete flags, and a line for each choice made."""
    reasons = []
    for rule in (_basics, _backend, _sizes):
        for name, value, why in list(rule(args, model, hardware)):
            args = replace(args, **{name: value})
            reasons.append(f"{option(name)} {value}: {why}")
    if model.attention.is_latent:
        pinned = "pinned to MLA, for determinism" if args.enable_deterministic_inference else "MHA or MLA, per batch"
        reasons.append(f"AttnForwardMethod: {pinned}")
    if model.is_fp8 and not keeps_fp8(args, model, hardware):
        reasons.append(f"FP8 weights are dequantized to {args.dtype}: FP8 needs SM89 or newer and a 16-bit dtype")
    return args, reasons
