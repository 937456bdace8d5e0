"""Write a quantized checkpoint with random weights, which can be trained on one GPU.

    python -m benchmark.trainer.shapes v4-flash FOLDER

It has the published widths and vocabulary, a layer of every kind, and few experts. Quantizing
costs time for every expert in every pass, so more experts make the patch look slower.
"""

import argparse
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from deepseek_det.models.engram import classes_of
from deepseek_det.models.synthetic import write_checkpoint, write_tokenizer
from tests.models.shapes import V3
from tests.models.v4_shapes import FLASH, V41_FLASH

SHAPES: dict[str, dict[str, Any]] = {
    "v3": V3 | {"num_hidden_layers": 3, "num_key_value_heads": 128, "first_k_dense_replace": 1},
    "v4-flash": FLASH
    | {"num_hidden_layers": 3, "num_hash_layers": 1, "compress_ratios": [0, 4, 128]},
    "v41-flash": V41_FLASH
    | {
        "num_hidden_layers": 4,
        "compress_ratios": [0, 2, 1, 1],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2, 3],
        "candidate_source_layer_id": 2,
        "engram_layer_ids": [1],
        "engram_num_embeddings": [250_000],
        "engram_vocab_size": 10_000,
    },
}


def shape(name: str, experts: int, folder: Path) -> dict[str, Any]:
    """Return the config. Engram's depends on the tokenizer, which is written to `folder`."""
    values = SHAPES[name] | {"n_routed_experts": experts, "num_nextn_predict_layers": 0}
    if "engram_layer_ids" in values:
        folder.mkdir(parents=True, exist_ok=True)
        write_tokenizer(folder, values["vocab_size"])
        classes = classes_of(Tokenizer.from_file(str(folder / "tokenizer.json")))
        values["engram_compressed_vocab_size"] = len(set(classes))
    return values


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--experts", type=int, default=16)
    args = parser.parse_args()
    write_checkpoint(args.folder, shape(args.shape, args.experts, args.folder))


if __name__ == "__main__":
    main()
