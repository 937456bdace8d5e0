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
from deepseek_det_kernels.weight_formats import MX_RUN

from ..backward.gradients import on_device_of
from . import rounding

MX_VALUES = "_blocks"  # the suffixes of an MXFP4 stack's two tensors
MX_SCALES = "_scales"
FP4_SCALES = "scale"  # beside the "weight" of one of DeepSeek's FP4 matrices


class Rounded(NamedTuple):
    """A master, quantized. The tensors have the form in which a checkpoint stores them."""

    values: Tensor
    scales: Tensor
    dequantized: Tensor | None  # in the master's shape, if it was asked for
    is_transposed: bool  # gpt-oss's masters are [experts, depth, width]

    @property
    def is_fp8(self) -> bool:
        return self.values.dtype == torch.float8_e4m3fn

    def named(self, name: str) -> dict[str, Tensor]:
        if self.is_fp8:
            return {name: self.values, name + SCALES: self.scales}
        if self.is_transposed:
            return {name + MX_VALUES: self.values, name + MX_SCALES: self.scales}
        return {name: self.values.flatten(2), name + SCALES: self.scales}


def _matrices(name: str, tensor: Tensor) -> Tensor:
    """View the matrices that have blocks of their own: an expert's gate and up are two."""
    parts = 2 if name.endswith("gate_up_proj") else 1
    return tensor.view(-1, tensor.shape[-2] // parts, tensor.shape[-1])


def _rounding(device: torch.device) -> Any:
    """Return the module that rounds on this device. Both give the same bits."""
    if device.type != "cuda":
        return rounding
    from deepseek_det_kernels.training import rounding as kernels

    return kernels


def _table(config: ModelConfig) -> WeightTable:
    table = WeightTable(torch.bfloat16, torch.device("meta"))
    build_decoder(config, table)
    return table


def _shapes(table: WeightTable) -> dict[str, tuple[int, ...]]:
    return {name: placements[0].piece.shape for name, placements in table.placements.items()}


class Quantizer:
    """Holds a checkpoint's scales, under the names that transformers gives its layers' weights."""

    def __init__(self, path: str | os.PathLike[str], module_names: dict[str, str]) -> None:
        folder = model_folder(os.fspath(path), weights=True)
        self.folder = folder
        self.config = read_config(folder)
        if self.config.quantization is None:
            raise StartupError(f"the checkpoint in {folder} is not quantized")
        self.settings: dict[str, Any] = read_json(folder / "config.json")["quantization_config"]
        self.fp8_names: set[str] = set()  # as they are published
        self.block = self.config.quantization.block
        self._scales: dict[str, Tensor] = {}

        source = checkpoint_source(folder, self.config)
        table = _table(self.config)
        check_weights(table, source)
        self._shapes = _shapes(table)
        stacks = defaultdict[str, list[Tensor]](list)
        unquantized = []
        for name, shape in self._shapes.items():
            own_name = module_names.get(name, name)
            place = stacked_place(own_name)
            fp4_scales = name.removesuffix("weight") + FP4_SCALES
            if name.endswith(MX_SCALES):
                self._scales[name.removesuffix(MX_SCALES)] = source.read(name, shape, ()).clone()
            elif place and fp4_scales in self._shapes:
                stacks[place.stack].append(source.read(fp4_scales, self._shapes[fp4_scales], ()))
            elif own_name.startswith("model.layers.") and source.is_fp8(name):
                self.fp8_names.add(name)
                scales = source.read(name + SCALES, scales_shape(shape, self.block), ())
                scales = scales.to(torch.float32, copy=True)
                if place:
                    stacks[place.stack].append(scales)  # the table has them in the stack's order
                else:
                    self._scales[own_name] = scales
            elif place:
                unquantized.append((name, place.stack))
        for name, stack in unquantized:
            if stack in stacks:
                raise StartupError(f"{name} is not FP8, but other experts of its layer are")
        experts = self.config.experts.count if self.config.experts else 0
        for name, parts in stacks.items():
            self._scales[name] = torch.cat(parts).unflatten(0, (experts, -1))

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
    def quantize(self, name: str, master: Tensor, dequantizes: bool = False) -> Rounded:
        first = self._scales[name] = self._scales[name].to(master.device).contiguous()
        is_fp8 = first.dtype != torch.uint8  # which are the exponents of 4-bit weights
        is_transposed = not self.config.is_fp8
        master = (master.mT if is_transposed else master).contiguous()
        scales = torch.empty_like(first)
        dequantized = torch.empty_like(master) if dequantizes else None
        functions = _rounding(master.device)
        with on_device_of(master):
            if is_fp8:
                values = torch.empty_like(master, dtype=torch.float8_e4m3fn)
                tensors = master, first, values, scales, dequantized
                views = [x if x is None else _matrices(name, x) for x in tensors]
                functions.round_to_fp8(*views[:2], self.block, views[2:])
            else:
                values = first.new_empty(*first.shape, MX_RUN // 2)
                functions.round_to_mxfp4(master, first, (values, scales, dequantized))
        if is_transposed and dequantized is not None:
            dequantized = dequantized.mT
        return Rounded(values, scales, dequantized, is_transposed)
