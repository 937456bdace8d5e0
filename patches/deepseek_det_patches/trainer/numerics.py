"""The choices that a deterministic server would make for a model on a device, by the server's own rules."""

import functools
from contextlib import nullcontext

import torch

from deepseek_det.errors import StartupError
from deepseek_det.fingerprint import fingerprint_parts
from deepseek_det.hardware import detect_hardware
from deepseek_det.models.config import ModelConfig
from deepseek_det.resolution import resolve
from deepseek_det.server_args import ServerArgs
from deepseek_det_kernels.formats import Rotary


class Numerics:
    def __init__(self, config: ModelConfig, args: ServerArgs, device: torch.device) -> None:
        if device.type not in ("cpu", "cuda"):
            raise StartupError(f"the model is on {device}; load its weights onto a CPU or a CUDA device first")
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            hardware = detect_hardware(device.type)
        args, _ = resolve(args, config, hardware)
        self.config, self.device, self.dtype = config, device, getattr(torch, args.dtype)
        self.backend, self.context_length = str(args.attention_backend), args.context_length or config.max_positions
        self.fingerprint_parts = fingerprint_parts(args, config, hardware)

    @functools.cached_property
    def rotary(self) -> Rotary:
        with torch.inference_mode(False):  # a later training step reads it too
            return self.config.rope.for_context(self.context_length).rotary(self.context_length, self.device)
