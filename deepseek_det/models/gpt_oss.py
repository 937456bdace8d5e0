"""gpt-oss: attention sinks, alternating windows, and biased experts that are published in MXFP4."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from deepseek_det_kernels.formats import Activation, Routing
from deepseek_det_kernels.weight_formats import MX_RUN, Mxfp4Weight

from ..config.fields import Fields, Positive
from ..config.model_config import ExpertsConfig, ModelConfig
from ..config.rope import read_rope
from ..layers.decoder import Decoder
from ..layers.mlp import ExpertMlp, ExpertStack
from ..weights.formats import Piece
from ..weights.table import WeightTable
from . import blocks
from .config_fields import (
    CommonKeys,
    model_config,
    read_expert_counts,
    read_grouped_attention,
    read_windows,
)

GATE_SLOPE = 1.702
DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "torch_dtype": "bfloat16",
}


class _Keys(CommonKeys):
    swiglu_limit: Positive = 7.0


def read(config: Fields, architecture: str) -> ModelConfig:
    config = config.with_defaults(**DEFAULTS)
    if "rope_scaling" not in config and "rope_parameters" not in config:
        raise config.refuse("rope_scaling", "gpt-oss needs its RoPE settings spelled out")
    keys = config.read(_Keys)
    windows = read_windows(config, lambda layer: layer % 2 == 0)
    attention = replace(read_grouped_attention(config), sinks=True, windows=windows)
    count, top_k = read_expert_counts(config)
    experts = ExpertsConfig(
        count=count,
        width=keys.intermediate_size,
        routing=Routing(top_k, normalize=True),
        layers=tuple(range(keys.num_hidden_layers)),
        gate_limit=keys.swiglu_limit,
    )
    rope = read_rope(config, attention.head_dim, interleaved=False)
    model = model_config(config, architecture, attention, rope, experts, quant_method="mxfp4")
    for name in ("hidden_size", "intermediate_size"):
        if model.quantization and getattr(keys, name) % MX_RUN:
            raise config.refuse(name, f"MXFP4 needs a multiple of {MX_RUN}")
    return model


def _experts(config: ModelConfig, table: WeightTable, prefix: str, layer: int) -> ExpertMlp:
    experts = cast(ExpertsConfig, config.experts)
    hidden = config.hidden_size
    own, shard = blocks.routed_share(table, experts.count)

    def stacked(
        name: str, outputs: int, unit: int, depth: int
    ) -> tuple[Tensor | Mxfp4Weight, Tensor]:
        """This rank's rows of its experts' matrices and biases. An output has `unit` rows."""
        name = f"{prefix}.experts.{name}"
        shape = (experts.count, outputs * unit)
        rows = shard.of(outputs, "columns of an expert", unit)
        bias = table.tensor(Piece(f"{name}_bias", shape, own, rows))
        if config.quantization is None:  # stored as [experts, depth, width]
            return table.tensor(Piece(name, (shape[0], depth, shape[1]), own, third=rows)).mT, bias
        codes = Piece(f"{name}_blocks", (*shape, depth // MX_RUN, MX_RUN // 2), own, rows)
        scales = Piece(f"{name}_scales", (*shape, depth // MX_RUN), own, rows)
        packed = [table.tensor(piece, dtype=torch.uint8) for piece in (codes, scales)]
        return Mxfp4Weight(*packed), bias

    router = table.tensor(Piece(f"{prefix}.router.weight", (experts.count, hidden)))
    router_bias = table.vector(f"{prefix}.router.bias", experts.count)
    gate_up, gate_up_bias = stacked("gate_up_proj", outputs=experts.width, unit=2, depth=hidden)
    down, down_bias = stacked("down_proj", outputs=hidden, unit=1, depth=experts.width)
    stack = ExpertStack(
        gate_up=gate_up,
        gate_up_bias=gate_up_bias,
        down=down,
        down_bias=down_bias,
        activation=Activation(experts.gate_limit, GATE_SLOPE, up_offset=1.0, interleaved=True),
    )
    return ExpertMlp(
        router=router,
        router_bias=router_bias,
        routing=experts.routing,
        experts=stack,
        is_dispatched=table.expert_shard is not None,
    )


def build(config: ModelConfig, table: WeightTable) -> Decoder:
    return blocks.decoder(config, table, blocks.grouped_attention, _experts)
