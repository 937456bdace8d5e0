"""Digests of small models' answers. Each kind of machine has a file of them in this folder."""

import json
import re
import tempfile
from dataclasses import asdict
from pathlib import Path

from deepseek_det.config.fingerprint import fingerprint, fingerprint_parts
from deepseek_det.config.hardware import detect_hardware
from deepseek_det.config.resolution import resolve
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.models.families import parse_config
from deepseek_det.models.synthetic import CONFIGS, write_checkpoint
from tests.helpers import make_request

from ..attention.test_backends import HEADS
from ..engine.driver import Bench, run
from ..helpers import random_prompt

FOLDER = Path(__file__).parent
FAMILIES = ("v2", "v3-fp8", "v32-fp8", "v4-fp4", "v41-fp4", "qwen3-moe", "gpt-oss-mxfp4")
SMALL = {name: CONFIGS[name] for name in FAMILIES} | {
    "v3-float32": CONFIGS["v3"] | {"torch_dtype": "float32"},
    "llama-float16": CONFIGS["llama"] | {"torch_dtype": "float16"},
}
PUBLISHED_HEADS = {f"{name}-heads": CONFIGS[name] | sizes for name, sizes in HEADS.items()}
MODELS = {"torch_native": SMALL, "triton": SMALL | PUBLISHED_HEADS, "fa3": PUBLISHED_HEADS}


def _device(backend):
    return "cpu" if backend == "torch_native" else "cuda"


def file_name(backend):
    """The fingerprint's parts that belong to the machine.

    Raises StartupError if the backend cannot run here.
    """
    config = parse_config(PUBLISHED_HEADS["v2-lite-heads"])
    hardware = detect_hardware(_device(backend))
    args, _ = resolve(ServerArgs("unused", attention_backend=backend), config, hardware)
    parts = fingerprint_parts(args, config, hardware)
    words = [
        backend,
        parts["processor"],
        *(name + version for name, version in sorted(parts["libraries"].items())),
    ]
    return re.sub(r"[^\w.+]", "-", " ".join(words)) + ".json"


def recorded(path):
    return json.loads(path.read_text()) if path.exists() else {}


def measure(backend, name):
    """`inputs` covers the weights and the requests,
    so that a change to those is not taken for one of arithmetic.
    """
    values = MODELS[backend][name]
    longest = 140 if backend == "torch_native" else 2100  # past a block or a segment
    requests = [
        make_request(1, random_prompt(longest), 4, return_logprob=True, logprob_start=0),
        make_request(
            2,
            random_prompt(5),
            8,
            temperature=1.3,
            seed=-7,
            sample_index=1,
            return_logprob=True,
            top_logprobs=3,
        ),
        make_request(
            3,
            random_prompt(9),
            8,
            temperature=2.0,
            top_k=40,
            top_p=0.9,
            min_p=0.02,
            frequency_penalty=0.3,
            presence_penalty=0.2,
            repetition_penalty=1.2,
            logit_bias=[(7, 12.0)],
            return_logprob=True,
        ),
    ]
    with tempfile.TemporaryDirectory() as folder:
        weights = (write_checkpoint(Path(folder), values) / "model.safetensors").read_bytes()
        bench = Bench(
            folder, _device(backend), attention_backend=backend, dtype=parse_config(values).dtype
        )
    outcomes = run(bench.core(), requests).values()
    assert all(outcome.finish == "length" for outcome in outcomes)
    given = [
        {"id": request.id, "prompt": request.prompt, **asdict(request.params)}
        for request in requests
    ]
    described = [{key: value for key, value in fields.items() if value} for fields in given]
    return {
        "fingerprint": bench.ready.fingerprint,
        "inputs": fingerprint({"weights": weights.hex(), "requests": described}),
        "answers": fingerprint(
            {"scores": [outcome.inputs + outcome.outputs for outcome in outcomes]}
        ),
    }


def breaks_the_promise(found, before):
    return found != before and found | {"answers": before.get("answers")} == before
