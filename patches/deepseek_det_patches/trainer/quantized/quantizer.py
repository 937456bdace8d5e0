"""Quantizes a trainer's masters as one checkpoint is quantized, for its passes and its updates."""

import os
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deepseek_det.config.files import model_folder, read_json
from deepseek_det.config.model_config import ModelConfig
from deepseek_det.errors import StartupError
from deepseek_det.models.families import build_decoder, checkpoint_source, read_config
from deepseek_det.weights.formats import scales_shape
from deepseek_det.weights.loader import check_weights
from deepseek_det.weights.names import SCALES, stacked_place
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.weight_formats import Mxfp4Weight

from .rounding import from_fp8, to_fp8, to_mxfp4

MX_VALUES = "_blocks"  # the suffixes of an MXFP4 stack's two tensors
MX_SCALES = "_scales"


class Rounded(NamedTuple):
    """A master, quantized. The tensors have the form in which a checkpoint stores them."""

    values: Tensor
    scales: Tensor

    @property
    def is_fp8(self) -> bool:
        return self.values.dtype == torch.float8_e4m3fn

    def named(self, name: str) -> dict[str, Tensor]:
        suffixes = ("", SCALES) if self.is_fp8 else (MX_VALUES, MX_SCALES)
        return {name + suffix: tensor for suffix, tensor in zip(suffixes, self, strict=True)}


def _matrices(name: str, tensor: Tensor) -> list[Tensor]:
    """Views of the matrices that have blocks of their own: an expert's gate and up are two."""
    if tensor.dim() == 2:
        return [tensor]
    parts = 2 if name.endswith("gate_up_proj") else 1
    return [matrix for expert in tensor for matrix in expert.tensor_split(parts)]


def _table(config: ModelConfig) -> WeightTable:
    table = WeightTable(torch.bfloat16, torch.device("meta"))
    build_decoder(config, table)
    return table


def _shapes(table: WeightTable) -> dict[str, tuple[int, ...]]:
    return {name: placements[0].piece.shape for name, placements in table.placements.items()}


class Quantizer:
    """Holds a checkpoint's scales, under the names that transformers gives its layers' weights."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = model_folder(os.fspath(path), weights=True)
        self.config = read_config(folder)
        if self.config.quantization is None:
            raise StartupError(f"the checkpoint in {folder} is not quantized")
        if self.config.hyper_connections:
            raise StartupError(f"{self.config.architecture} cannot be trained with the patch")
        self.settings: dict[str, Any] = read_json(folder / "config.json")["quantization_config"]
        self.fp8_names: set[str] = set()  # as they are published
        self.block = self.config.quantization.block
        self._scales: dict[str, Tensor] = {}

        source = checkpoint_source(folder, self.config)
        table = _table(self.config)
        check_weights(table, source)
        self._shapes = _shapes(table)
        stacks = defaultdict[str, list[Tensor]](list)
        for name, shape in self._shapes.items():
            if name.endswith(MX_SCALES):
                scales = source.read(name, shape, ())
                self._scales[name.removesuffix(MX_SCALES)] = scales.clone()
            elif name.startswith("model.layers.") and source.is_fp8(name):
                self.fp8_names.add(name)
                scales = source.read(name + SCALES, scales_shape(shape, self.block), ())
                if place := stacked_place(name):
                    stacks[place.stack].append(scales)  # the table has them in the stack's order
                else:
                    self._scales[name] = scales.to(torch.float32, copy=True)
        for name in self._shapes.keys() - self.fp8_names:
            if (place := stacked_place(name)) and place.stack in stacks:
                raise StartupError(f"{name} is not FP8, but other experts of its layer are")
        experts = self.config.experts.count if self.config.experts else 0
        for name, parts in stacks.items():
            self._scales[name] = torch.cat(parts).float().unflatten(0, (experts, -1))

    def check_fits(self, config: ModelConfig) -> None:
        """Refuse a model whose weights have other shapes than the checkpoint's."""
        shapes = _shapes(_table(config))
        if differing := shapes.items() ^ self._shapes.items():
            name = min(differing)[0]
            raise StartupError(
                f"quantize_like is a checkpoint of another model: its {name} has the shape "
                f"{self._shapes.get(name)}, and this model's has {shapes.get(name)}"
            )

    def covers(self, name: str) -> bool:
        return name in self._scales

    @torch.no_grad()
    def quantize(self, name: str, master: Tensor) -> Rounded:
        """Work on one matrix at a time, so that no stack of experts is widened to float32."""
        first = self._scales[name] = self._scales[name].to(master.device)
        if not self.config.is_fp8:  # gpt-oss's masters are [experts, depth, width]
            experts = map(to_mxfp4, master.mT, first)
            return Rounded(*(torch.stack(parts) for parts in zip(*experts, strict=True)))
        values = master.new_empty(master.shape, dtype=torch.float8_e4m3fn)
        scales = torch.empty_like(first)
        views = (_matrices(name, tensor) for tensor in (master, first, values, scales))
        for matrix, own_first, own_values, own_scales in zip(*views, strict=True):
            own_values[:], own_scales[:] = to_fp8(matrix, own_first, self.block)
        return Rounded(values, scales)

    def dequantize(self, name: str, rounded: Rounded, dtype: torch.dtype) -> Tensor:
        """Return the weights in the master's shape."""
        if not rounded.is_fp8:
            experts = map(Mxfp4Weight, *rounded)
            return torch.stack([expert.dequantized(dtype) for expert in experts]).mT
        out = torch.empty_like(rounded.values, dtype=dtype)
        views = (_matrices(name, tensor) for tensor in (out, *rounded))
        for target, values, scales in zip(*views, strict=True):
            target.copy_(from_fp8(values, scales, self.block))
        return out
