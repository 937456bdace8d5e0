"""Fingerprints are stored in transcripts, so only a new numerics version may move one.

`python -m tests.released.test_fingerprints` records them.
"""

import json
from pathlib import Path

import pytest

from deepseek_det.config.fingerprint import fingerprint, fingerprint_parts
from deepseek_det.config.hardware import Hardware
from deepseek_det.config.resolution import resolve
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.models.families import parse_config
from deepseek_det.models.synthetic import CONFIGS

from ..models.shapes import V2_LITE, V3

LLAMA = CONFIGS["llama"]
SHORT = {"original_max_position_embeddings": 128}
LONGROPE = SHORT | {"type": "longrope", "short_factor": [1] * 12, "long_factor": [2] * 12}
LLAMA3 = SHORT | {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
UE8M0 = V3["quantization_config"] | {"scale_fmt": "ue8m0"}

MODELS = CONFIGS | {
    "V2-Lite": V2_LITE,
    "V3": V3,
    "V3, ue8m0": V3 | {"quantization_config": UE8M0},
    "V3, dense, in halves": V3 | {"num_hidden_layers": 2, "rope_interleave": False},
    "V3, mscale": V3 | {"rope_scaling": V3["rope_scaling"] | {"mscale_all_dim": 0}},
    "llama, biased, tied": LLAMA
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama, linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2}},
    "llama, llama3": LLAMA | {"rope_scaling": LLAMA3},
    "llama, longrope": LLAMA | {"rope_scaling": LONGROPE},
    "qwen2, windows": CONFIGS["qwen2"] | {"use_sliding_window": True},
    "qwen3-moe, sparse": CONFIGS["qwen3-moe"] | {"decoder_sparse_step": 2, "norm_topk_prob": False},
}
RECORDED = Path(__file__).with_name("fingerprints.json")
H100 = Hardware(90, 80 * 2**30, {"torch": "2.11.0", "triton": "3.6.0"})


def describe(name):
    config = parse_config(MODELS[name])
    args, _ = resolve(ServerArgs("unused", enable_deterministic_inference=True), config, H100)
    return fingerprint(fingerprint_parts(args, config, H100))


@pytest.mark.parametrize("name", MODELS)
def test_a_model_has_its_recorded_fingerprint(name):
    assert describe(name) == json.loads(RECORDED.read_text())[name]


if __name__ == "__main__":
    RECORDED.write_text(json.dumps({name: describe(name) for name in MODELS}, indent=2) + "\n")
