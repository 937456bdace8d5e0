"""gpt-oss: attention sinks, alternating windows, and biased experts that are published in MXFP4."""

from dataclasses import replace

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Routing
from deepseek_det_kernels.mxfp4_format import RUN, Mxfp4Weight

from ..layers.decoder import Decoder
from ..layers.mlp import BiasedExpertMlp
from . import blocks
from .config import ExpertsConfig, ModelConfig, model_config, read_expert_counts, read_grouped_attention, read_windows
from .fields import Fields
from .rope import read_rope
from .weights import Piece, WeightTable


def read(config: Fields, architecture: str) -> ModelConfig:
    config = config.with_defaults(
        attention_bias=True, head_dim=64, sliding_window=128, rms_norm_eps=1e-5, rope_theta=150000,
        torch_dtype="bfloat16",
    )  # fmt: skip
    if "rope_scaling" not in config and "rope_parameters" not in config:
        raise config.refuse("rope_scaling", "gpt-oss needs its RoPE settings spelled out")
    windows = read_windows(config, lambda layer: layer % 2 == 0)
    attention = replace(read_grouped_attention(config), sinks=True, windows=windows)
    (count, top_k), layers = read_expert_counts(config), tuple(range(config.integer("num_hidden_layers")))
    experts = ExpertsConfig(
        count, config.integer("intermediate_size"), Routing(top_k, normalize=True), layers,
        gate_limit=config.number("swiglu_limit", 7),
    )  # fmt: skip
    rope = read_rope(config, attention.key_dim, interleaved=False)
    model = model_config(config, architecture, attention, rope, experts, quant_method="mxfp4")
    for key in ("hidden_size", "intermediate_size"):
        if model.quantization and config.integer(key) % RUN:
            raise config.refuse(key, f"MXFP4 needs a multiple of {RUN}")
    return model


def _experts(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> BiasedExpertMlp:
    experts, hidden = config.experts, config.hidden_size
    assert experts is not None

    def stacked(name: str, outputs: int, unit: int, depth: int) -> tuple[Tensor | Mxfp4Weight, Tensor]:
        """This rank's rows of every expert's matrix and bias. An output has `unit` rows."""
        name, shape = f"{prefix}.experts.{name}", (experts.count, outputs * unit)
        rows = table.shard.of(outputs, "columns of an expert", unit)
        bias = table.tensor(Piece(f"{name}_bias", shape, columns=rows))
        if config.quantization is None:  # stored as [experts, depth, width]
            return table.tensor(Piece(name, (shape[0], depth, shape[1]), third=rows)).mT, bias
        codes = table.tensor(Piece(f"{name}_blocks", (*shape, depth // RUN, RUN // 2), columns=rows), dtype=torch.uint8)
        scales = table.tensor(Piece(f"{name}_scales", (*shape, depth // RUN), columns=rows), dtype=torch.uint8)
        return Mxfp4Weight(codes, scales), bias

    return BiasedExpertMlp(
        table.tensor(Piece(f"{prefix}.router.weight", (experts.count, hidden))),
        table.vector(f"{prefix}.router.bias", experts.count),
        experts.routing,
        *stacked("gate_up_proj", experts.width, 2, hidden),
        *stacked("down_proj", hidden, 1, experts.width),
        experts.gate_limit,
    )


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, blocks.grouped_attention, _experts)
