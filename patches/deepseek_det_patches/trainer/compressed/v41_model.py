"""DeepSeek-V4.1 as a transformers model. Importing this registers it with the Auto classes.

It holds the text model's weights and loops over the layers. `patch_model` brings the arithmetic.
A layer's weights have the published names, but its experts are stacked as transformers' are.
"""

import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
    initialization,
)
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
)
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from deepseek_det.config.files import model_folder
from deepseek_det.config.model_config import ModelConfig
from deepseek_det.errors import StartupError
from deepseek_det.models.families import build_decoder, parse_config
from deepseek_det.weights.table import WeightTable

from ..live import Shapes
from ..support import NO_QUANTIZATION
from .engram import EngramTables

MODEL_TYPE = "deepseek_v41"
UNPATCHED = "DeepseekV41ForCausalLM has no arithmetic of its own; call patch_model first"
CHOICE_BIAS = "ffn.gate.bias"  # a buffer, since no gradient reaches it
_OF_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_OF_EXPERT = re.compile(r"ffn\.experts\.\d+\.")


class DeepseekV41Config(PreTrainedConfig):
    """The keys of `text_config`, at the top level. As in the server, a key that is there wins."""

    model_type = MODEL_TYPE

    def __init__(self, text_config: dict[str, Any] | None = None, **keys: Any) -> None:
        own = {key: value for key, value in keys.items() if value is not None}
        keys = keys | (text_config or {}) | own
        for key in ("model_type", "vision_config"):
            keys.pop(key, None)
        # transformers reads these two while it rewrites the RoPE settings, before it sets any key.
        self.max_position_embeddings = keys.get("max_position_embeddings")
        self.rope_parameters = keys.pop("rope_parameters", None)
        super().__init__(**{"tie_word_embeddings": False} | keys)


def _served_config(config: DeepseekV41Config) -> ModelConfig:
    if getattr(config, "quantization_config", None) is not None:
        raise StartupError(NO_QUANTIZATION)
    return parse_config(config.to_dict() | {"architectures": ["DeepseekV41ForCausalLM"]})


def _layer_shapes(config: ModelConfig) -> list[Shapes]:
    """Return each layer's tensors as the server lays them out, without Engram's tables."""
    table = WeightTable(torch.float32, torch.device("meta"))
    layers: list[Any] = list(build_decoder(config, table).layers)
    shapes: list[Shapes] = [{} for _ in layers]
    for name, (placement, *_) in table.placements.items():
        found = _OF_LAYER.fullmatch(name)
        if found and name not in table.frozen and not _OF_EXPERT.match(found[2]):
            shapes[int(found[1])][found[2]] = placement.piece.shape
    for own, layer in zip(shapes, layers, strict=True):
        own["ffn.experts.gate_up_proj"] = tuple(layer.mlp.experts.gate_up.shape)
        own["ffn.experts.down_proj"] = tuple(layer.mlp.experts.down.shape)
    return shapes


class DeepseekV41Weights(nn.Module):
    """Holds tensors, or other modules that do."""

    def forward(self, *inputs: Any, **options: Any) -> Any:
        raise StartupError(UNPATCHED)

    def add_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        """Add it under a dotted name. A projection becomes an `nn.Linear`, which LoRA can wrap."""
        *path, leaf = name.split(".")
        is_projection = leaf == "weight" and len(shape) == 2 and path[-1] != "gate"
        owner: nn.Module = self
        for part in path[: len(path) - is_projection]:
            if not hasattr(owner, part):
                owner.add_module(part, DeepseekV41Weights())
            owner = owner.get_submodule(part)
        if is_projection:
            owner.add_module(path[-1], nn.Linear(shape[1], shape[0], bias=False))
        elif name == CHOICE_BIAS:
            owner.register_buffer(leaf, torch.empty(shape))
        else:
            owner.register_parameter(leaf, nn.Parameter(torch.empty(shape)))


class DeepseekV41DecoderLayer(GradientCheckpointingLayer, DeepseekV41Weights):
    """Takes and returns the residual's copies, and then what one layer hands on to the next."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        for name, shape in shapes.items():
            self.add_tensor(name, shape)


class DeepseekV41Model(nn.Module):
    def __init__(self, config: DeepseekV41Config) -> None:
        super().__init__()
        served = _served_config(config)
        self.config = config
        self.embed_tokens = nn.Embedding(served.vocab_size, served.hidden_size)
        self.layers = nn.ModuleList(map(DeepseekV41DecoderLayer, _layer_shapes(served)))
        self.norm = DeepseekV41Weights()
        self.norm.add_tensor("weight", (served.hidden_size,))

    def forward(
        self, input_ids: Tensor, output_hidden_states: bool | None = None, **options: Any
    ) -> BaseModelOutputWithPast:
        if options.get("output_router_logits"):
            raise ValueError("output_router_logits is not supported: V4.1 has no balancing loss")
        hidden = self.embed_tokens(input_ids)
        gates = None
        entries = None
        inputs = []
        for layer in self.layers:
            inputs += [hidden] if output_hidden_states else []
            hidden, gates, entries = layer(hidden, gates, entries, packed=options.get("packed"))
        hidden = self.norm(hidden, gates)
        states = (*inputs, hidden) if output_hidden_states else None
        return BaseModelOutputWithPast(last_hidden_state=hidden, hidden_states=states)


class DeepseekV41ForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = DeepseekV41Config
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["DeepseekV41DecoderLayer"]
    _keep_in_fp32_modules_strict = [
        *(f"hc_{block}_{part}" for block in ("attn", "ffn") for part in ("fn", "base", "scale")),
        *("attn_sink", CHOICE_BIAS),
    ]
    _keys_to_ignore_on_load_unexpected = [
        r"\.engram\.embed\.",
        r"(^|\.)(mtp\.|vision\.|aligner\.|image_|bias_vl$)",
    ]

    def __init__(self, config: DeepseekV41Config) -> None:
        super().__init__(config)
        self.model = DeepseekV41Model(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_decoder(self) -> DeepseekV41Model:
        return self.model

    def _init_weights(self, module: nn.Module) -> None:
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            initialization.normal_(tensor, mean=float(tensor.dim() == 1), std=0.02)

    @cached_property
    def engram_tables(self) -> EngramTables | None:
        """The tables of the checkpoint that the model was loaded from."""
        served = _served_config(self.config)
        if served.engram is None:
            return None
        if not self.name_or_path:
            raise StartupError("Engram's tables stay in a checkpoint; use from_pretrained")
        revision = getattr(self.config, "_commit_hash", None)
        return EngramTables(model_folder(self.name_or_path, revision, weights=True), served)

    def save_pretrained(
        self, *arguments: Any, state_dict: dict[str, Tensor] | None = None, **options: Any
    ) -> Any:
        """Save Engram's tables too, so that the folder can be served."""
        own = self.state_dict() if state_dict is None else state_dict
        tables = self.engram_tables.tensors if self.engram_tables else {}
        return super().save_pretrained(*arguments, state_dict=own | tables, **options)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        **options: Any,
    ) -> CausalLMOutputWithPast:
        output = self.model(
            input_ids, attention_mask=attention_mask, position_ids=position_ids, **options
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(output.last_hidden_state[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **options)
        return CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=output.hidden_states)


_CONVERSIONS = [
    WeightRenaming(r"^embed\.weight", "model.embed_tokens.weight"),
    WeightRenaming(r"^head\.weight", "lm_head.weight"),
    WeightConverter(
        ["ffn.experts.*.w1.weight", "ffn.experts.*.w3.weight"],
        "ffn.experts.gate_up_proj",
        operations=[MergeModulelist(dim=0), Concatenate(dim=1)],
    ),
    WeightConverter(
        "ffn.experts.*.w2.weight", "ffn.experts.down_proj", operations=[MergeModulelist(dim=0)]
    ),
]
register_checkpoint_conversion_mapping(MODEL_TYPE, _CONVERSIONS, overwrite=True)
AutoConfig.register(MODEL_TYPE, DeepseekV41Config, exist_ok=True)
AutoModelForCausalLM.register(DeepseekV41Config, DeepseekV41ForCausalLM, exist_ok=True)
