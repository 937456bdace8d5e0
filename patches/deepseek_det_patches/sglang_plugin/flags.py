"""The server's backend rule for SGLang's flags,
and the flags under which the plugin's promises cannot hold.
"""

from typing import Any

import torch

from deepseek_det.config.server_args import option
from deepseek_det.errors import StartupError

BACKEND_FLAGS = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
COMPILES = "torch.compile would put its own kernels in place of the batch-invariant ones"
OWN_SAMPLER = "its tokens do not come from the plugin's sampler"
OWN_KERNELS = "its kernels go around the plugin's"
# A release that lacks one of these flags has no such feature.
REFUSED = {
    "speculative_algorithm": OWN_SAMPLER,
    "dllm_algorithm": OWN_SAMPLER,
    "enable_watermark": OWN_SAMPLER,
    "enable_torch_compile": COMPILES,
    "enforce_piecewise_cuda_graph": COMPILES,
    "enable_nvidia_megakernel": OWN_KERNELS,
    "enable_mixed_chunk": (
        "load would decide whether a token takes the prefill or the decode kernel"
    ),
    "rl_on_policy_target": "it selects another trainer's norms and log-probs",
}


def _refusal(message: str) -> StartupError:
    return StartupError(f"deepseek-det plugin: {message}")


def gpu_capability() -> int:
    if not torch.cuda.is_available() or torch.version.hip:
        raise _refusal("it needs an NVIDIA GPU, and torch finds none")
    major, minor = torch.cuda.get_device_capability()
    return major * 10 + minor


def _obstacle(backend: str, capability: int) -> str | None:
    if backend == "flashinfer":
        return (
            "FlashInfer splits a request's keys according to the whole batch; use fa3 on Hopper, "
            "or triton"
        )
    if backend == "fa3" and capability != 90:
        return f"it runs on Hopper (SM90) only, and this GPU is SM{capability}; use triton"
    return None if backend in ("fa3", "triton") else "only fa3 and triton are supported"


def attention_backend(flags: Any, capability: int) -> str:
    """Check SGLang's flags, before or after it fills them in, and return the backend to use."""
    for name, why in REFUSED.items():
        if getattr(flags, name, None):
            raise _refusal(f"{option(name)} is refused: {why}")
    if not flags.enable_deterministic_inference:
        raise _refusal("add --enable-deterministic-inference, or unset DEEPSEEK_DET_SGLANG")
    if capability < 80:
        raise _refusal(f"this GPU is SM{capability}, and SM80 or newer is needed")
    if flags.device not in (None, "cuda"):
        raise _refusal(f"--device {flags.device}: it needs an NVIDIA GPU")
    named = {name: backend for name in BACKEND_FLAGS if (backend := getattr(flags, name))}
    for name, backend in named.items():
        if obstacle := _obstacle(backend, capability):
            raise _refusal(f"{option(name)} {backend}: {obstacle}")
    if len(set(named.values())) > 1:
        raise _refusal("prefill and decode must use the same attention backend")
    return next(iter(named.values()), "fa3" if capability == 90 else "triton")
