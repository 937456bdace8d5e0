"""Runs other people's V4.1 models on one of our checkpoints, in a Python that has them.

python v41_oracles.py nemo|mlx FOLDER IN OUT, where IN and OUT are safetensors files.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def merged_config(folder):
    values = json.loads((folder / "config.json").read_text())
    text = values.pop("text_config")
    return text | {key: value for key, value in values.items() if key in text}, values


def nemo_drafts(config, backend, tensors, token_ids, streams, anchors):
    """DSpark's logits and confidences for the block at each anchor, after the true tokens."""
    from nemo_automodel.components.models.deepseek_v41.dspark import DeepseekV41DSparkModel

    model = DeepseekV41DSparkModel(config, backend, num_anchors=1, enable_confidence_head=True)
    model.load_state_dict(model.state_dict_adapter.from_hf(tensors), strict=False)
    model.float().eval()
    size = config.dspark_block_size
    taps = torch.cat([streams[layer].mean(2) for layer in config.dspark_target_layer_ids], 2)
    before = token_ids[0, anchors[:, None] + torch.arange(size)]
    noisy = torch.full_like(before, config.dspark_noise_token_id)
    noisy[:, 0] = before[:, 0]
    length = token_ids.shape[1]
    is_kept = torch.ones_like(anchors[None], dtype=torch.bool)
    out = super(DeepseekV41DSparkModel, model).forward(
        model.embed_tokens(noisy.flatten()[None]),
        taps,
        position_ids=model.build_position_ids(anchors[None], length),
        attention_mask=model.build_attention_mask(anchors[None], is_kept, length, torch.float32),
        previous_token_ids=before.flatten()[None],
    )
    return (model.compute_logits(out.normalized_hidden_states) + out.transition_logits)[0]


@torch.no_grad()
def nemo(folder, inputs):
    from nemo_automodel.components.models.common import BackendConfig
    from nemo_automodel.components.models.deepseek_v41 import attention, dspark
    from nemo_automodel.components.models.deepseek_v41.config import DeepseekV41Config
    from nemo_automodel.components.models.deepseek_v41.model import DeepseekV41ForCausalLM
    from transformers import PreTrainedTokenizerFast

    text, _ = merged_config(folder)
    if not text["round_kv_cache"]:
        attention.quantize_cache = dspark.quantize_cache = lambda values, **_: values
    text["dtype"] = text["torch_dtype"] = "float32"
    config = DeepseekV41Config(text_config=text, vision_config={"num_hidden_layers": 0})
    backend = BackendConfig(
        attn="eager", linear="torch", rms_norm="torch_fp32", experts="torch", dispatcher="torch"
    )
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    model = DeepseekV41ForCausalLM(config, backend=backend, tokenizer=tokenizer).float().eval()
    tensors = load_file(folder / "model.safetensors")
    keys = model.load_state_dict(model.state_dict_adapter.from_hf(dict(tensors)), strict=False)
    if keys.unexpected_keys or any("bias_vl" not in key for key in keys.missing_keys):
        raise ValueError(keys)
    token_ids = inputs["token_ids"][None]
    out = model(token_ids, output_hidden_states=True)
    known = config.text_config, backend, tensors, token_ids, out.hidden_states
    return {"logits": out.logits[0], "drafts": nemo_drafts(*known, inputs["anchors"])}


def mlx(folder, inputs):
    """It has no Engram, and reads only unquantized weights here."""
    import mlx.core as mx
    import numpy as np
    from mlx_lm.models import deepseek_v41

    text, _ = merged_config(folder)
    if not text["round_kv_cache"]:
        deepseek_v41._fake_quant_fp8 = deepseek_v41._fake_quant_fp4 = lambda x, *_, **__: x
    mx.disable_compile()
    model = deepseek_v41.Model(deepseek_v41.ModelArgs.from_dict(text))
    tensors = load_file(folder / "model.safetensors")
    arrays = {name: mx.array(tensor.float().numpy()) for name, tensor in tensors.items()}
    model.load_weights(list(model.sanitize(arrays).items()))
    logits = model(mx.array(inputs["token_ids"][None].numpy()), model.make_cache())
    return {"logits": torch.from_numpy(np.array(logits[0]))}


if __name__ == "__main__":
    oracle, folder, source, target = sys.argv[1:]
    results = {"nemo": nemo, "mlx": mlx}[oracle](Path(folder), load_file(source))
    save_file({name: x.float().contiguous() for name, x in results.items()}, target)
