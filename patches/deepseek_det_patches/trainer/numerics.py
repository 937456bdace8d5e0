"""The choices that a deterministic server would make for a model on a device,
by the server's own rules.
"""

import functools
from contextlib import nullcontext

import torch

from deepseek_det.config.fingerprint import fingerprint_parts
from deepseek_det.config.hardware import detect_hardware
from deepseek_det.config.model_config import ModelConfig
from deepseek_det.config.resolution import keeps_fp8, resolve
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.errors import StartupError
from deepseek_det_kernels.formats import Rotary


class Numerics:
    def __init__(self, config: ModelConfig, args: ServerArgs, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise StartupError(
                f"the model is on {device}; load its weights onto a CPU or a CUDA device first"
            )
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            hardware = detect_hardware(device.type)
        resolved, _ = resolve(args, config, hardware)
        self.config = config
        self.device = device
        self.dtype = getattr(torch, resolved.dtype)
        self.keeps_fp8 = keeps_fp8(resolved, config, hardware)
        self.backend = resolved.attention_backend
        self.context_length = resolved.context_length
        self.fingerprint_parts = fingerprint_parts(resolved, config, hardware)

    @functools.cached_property
    def rotary(self) -> Rotary:
        with torch.inference_mode(False):  # a later training step reads it too
            return self.config.rope.for_context(self.context_length).rotary(
                self.context_length, self.device
            )
