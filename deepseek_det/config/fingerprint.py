"""The numerics fingerprint: a hash of all, besides request and weights, that may change an answer.

Transcripts store it, so it may move only with the numerics version. A field that has its default
value is left out, which lets a config gain fields.
"""

import hashlib
import json
from dataclasses import fields, is_dataclass
from typing import Any

from .. import version
from .hardware import Hardware
from .model_config import ModelConfig
from .resolution import keeps_fp8
from .server_args import ResolvedArgs

Description = dict[str, Any]


def fingerprint(parts: Description) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _described(record: Any) -> Description:
    """The fields of a dataclass that take part in its comparison."""
    description = {}
    for field in fields(record):
        value = getattr(record, field.name)
        if field.compare and value != field.default:
            description[field.name] = _described(value) if is_dataclass(value) else value
    return description


def fingerprint_parts(args: ResolvedArgs, config: ModelConfig, hardware: Hardware) -> Description:
    on_cpu = hardware.capability is None
    used = {"torch"} if on_cpu else {"torch", "triton", args.attention_backend}
    quantization: str | None = config.quantization.method if config.quantization else None
    if config.is_fp8 and not keeps_fp8(args, config, hardware):
        quantization = "fp8, dequantized"
    model = _described(config)
    del model["rope"]  # it is a part of its own, as the context length picks its frequencies
    return {
        "numerics_version": version.NUMERICS_VERSION,
        "deterministic": args.enable_deterministic_inference,
        "model": fingerprint(model),
        "rope": fingerprint(_described(config.rope.for_context(args.context_length))),
        "dtype": args.dtype,
        "quantization": quantization,
        "attention_backend": args.attention_backend,
        "processor": hardware.cpu if on_cpu else f"sm{hardware.capability}",
        "libraries": {
            name: hardware.libraries[name] for name in hardware.libraries if name in used
        },
    }
