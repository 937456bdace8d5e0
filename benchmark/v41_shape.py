"""Write the config of a V4.1-Flash that fits one GPU, for `--load-format dummy`.

    python benchmark/v41_shape.py FOLDER

It has the published widths, and 8 layers that include every kind. As in the whole model, half of
them lie in the cone. Engram has one table, with a sixteenth of the published rows.
"""

import argparse
import json
from pathlib import Path

from tokenizers import Tokenizer

from deepseek_det.models.engram import classes_of
from deepseek_det.models.synthetic import CONFIGS, write_tokenizer

SIZES = {
    "vocab_size": 129280,
    "hidden_size": 5120,
    "num_hidden_layers": 8,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1280,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "rms_norm_eps": 1e-20,
    "sliding_window": 128,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1, 0, 0, 0],
    "kv_source_layer_ids": [1, 4],
    "index_source_layer_ids": [1, 4, 6],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 2048,
    "candidate_block_size": 8,
    "hc_sinkhorn_iters": 20,
    "moe_intermediate_size": 2304,
    "n_routed_experts": 384,
    "num_experts_per_tok": 6,
    "swiglu_limit": 10.0,
    "max_position_embeddings": 1048576,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "engram_layer_ids": [1],
    "engram_num_embeddings": [24_010_000],
    "engram_vocab_size": 1_000_000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "num_nextn_predict_layers": 3,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [5, 6, 7],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, 129280)
    classes = len(set(classes_of(Tokenizer.from_file(str(folder / "tokenizer.json")))))
    values = CONFIGS["v41-fp4"]
    text = values["text_config"] | SIZES | {"engram_compressed_vocab_size": classes}
    (folder / "config.json").write_text(json.dumps(values | {"text_config": text}, indent=2))


if __name__ == "__main__":
    main()
