"""Computes the digests of a small model's answers."""

import random
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...config.fingerprint import fingerprint
from ...config.server_args import ServerArgs
from ...engine.startup import start_core
from ...models.families import parse_config
from ...models.synthetic import CONFIGS, PUBLISHED_HEADS, write_checkpoint
from ...sampling.params import SamplingParams
from ...scheduler.request import Request
from ..stepping import all_logprobs

FAMILIES = ("v2", "v3-fp8", "v32-fp8", "v4-fp4", "v41-fp4", "qwen3-moe", "gpt-oss-mxfp4")
SMALL = {name: CONFIGS[name] for name in FAMILIES} | {
    "v3-float32": CONFIGS["v3"] | {"torch_dtype": "float32"},
    "llama-float16": CONFIGS["llama"] | {"torch_dtype": "float16"},
}
WIDE = {f"{name}-heads": CONFIGS[name] | sizes for name, sizes in PUBLISHED_HEADS.items()}
MODELS = {"torch_native": SMALL, "triton": SMALL | WIDE, "fa3": WIDE}  # by backend
SIZES = {"max_total_tokens": 8192, "max_running_requests": 4, "chunked_prefill_size": 2048}


def _prompt(length: int) -> list[int]:
    return random.Random(f"{length} 0").choices(range(2, 520), k=length)


def _requests(longest: int) -> list[Request]:
    scored = SamplingParams(max_new_tokens=4, return_logprob=True, logprob_start=0)
    sampled = SamplingParams(
        max_new_tokens=8,
        temperature=1.3,
        seed=-7,
        sample_index=1,
        return_logprob=True,
        top_logprobs=3,
    )
    filtered = SamplingParams(
        max_new_tokens=8,
        temperature=2.0,
        top_k=40,
        top_p=0.9,
        min_p=0.02,
        frequency_penalty=0.3,
        presence_penalty=0.2,
        repetition_penalty=1.2,
        logit_bias=[(7, 12.0)],
        return_logprob=True,
    )
    return [
        Request(1, _prompt(longest), scored),
        Request(2, _prompt(5), sampled),
        Request(3, _prompt(9), filtered),
    ]


def measure(backend: str, name: str, **flags: Any) -> dict[str, str]:
    """Return the digests of the fingerprint, of the weights and requests, and of the answers."""
    config = MODELS[backend][name]
    requests = _requests(140 if backend == "torch_native" else 2100)  # past a block or a segment
    given = [{"id": own.id, "prompt": own.prompt, **asdict(own.params)} for own in requests]
    described = [{key: value for key, value in fields.items() if value} for fields in given]
    with tempfile.TemporaryDirectory() as folder:
        weights = (write_checkpoint(Path(folder), config) / "model.safetensors").read_bytes()
        args = ServerArgs(
            folder,
            enable_deterministic_inference=True,
            attention_backend=backend,
            dtype=parse_config(config).dtype,
            **SIZES | flags,
        )
        core, ready = start_core(args)
        scores = all_logprobs(core, requests)
    return {
        "fingerprint": ready.fingerprint,
        "inputs": fingerprint({"weights": weights.hex(), "requests": described}),
        "answers": fingerprint({"scores": scores}),
    }
