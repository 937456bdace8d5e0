"""The numerics fingerprint: a hash of everything, besides the request and the weights, that may change an answer."""

import dataclasses
import hashlib
import json
from typing import Any

from .hardware import Hardware
from .models.config import ModelConfig
from .resolution import keeps_fp8
from .server_args import ServerArgs
from .version import NUMERICS_VERSION


def fingerprint(parts: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _described(value: Any) -> Any:
    """Fields at their default are left out, so that a field added for a new family moves no fingerprint."""
    if not dataclasses.is_dataclass(value):
        return value
    fields = [(field, getattr(value, field.name)) for field in dataclasses.fields(value) if field.compare]
    return {field.name: _described(item) for field, item in fields if item != field.default}


def fingerprint_parts(args: ServerArgs, config: ModelConfig, hardware: Hardware) -> dict[str, Any]:
    """`args` must be resolved."""
    rope = config.rope.for_context(args.context_length or config.max_positions)
    used = {"torch"} if hardware.capability is None else {"torch", "triton", args.attention_backend}
    quantization = config.quantization.method if config.quantization else None
    return {
        "numerics_version": NUMERICS_VERSION,
        "deterministic": args.enable_deterministic_inference,
        "model": fingerprint({key: value for key, value in _described(config).items() if key != "rope"}),
        "rope": fingerprint(_described(rope)),
        "dtype": args.dtype,
        "quantization": "fp8, dequantized"
        if quantization == "fp8" and not keeps_fp8(args, config, hardware)
        else quantization,
        "attention_backend": args.attention_backend,
        "processor": hardware.cpu if hardware.capability is None else f"sm{hardware.capability}",
        "libraries": {name: version for name, version in hardware.libraries.items() if name in used},
    }
