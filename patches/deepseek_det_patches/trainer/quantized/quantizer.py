"""Quantizes a trainer's masters as one checkpoint is quantized, for its passes and its updates."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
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


class Unfilled(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


Allocate = Callable[[Sequence[Unfilled]], list[Tensor]]  # the tensors are contiguous


class Rounded(NamedTuple):
    """A master, quantized. The tensors have the form in which a checkpoint stores them."""

    values: Tensor
    scales: Tensor
    dequantized: Tensor | None  # in the master's shape, if it was asked for
    named: dict[str, Tensor]  # the values and the scales, as an engine takes them

    @property
    def is_fp8(self) -> bool:
        return self.values.dtype == torch.float8_e4m3fn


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

    def _served(self, name: str, master: Tensor) -> tuple[Unfilled, Unfilled]:
        """Describe the values and the scales that stand for this master."""
        first = self._scales[name]
        scales = Unfilled(name + SCALES, first.dtype, tuple(first.shape))
        if first.dtype != torch.uint8:  # which are the exponents of 4-bit weights
            return Unfilled(name, torch.float8_e4m3fn, tuple(master.shape)), scales
        if self.config.is_fp8:
            return Unfilled(name, torch.uint8, (*master.shape[:-1], master.shape[-1] // 2)), scales
        values = Unfilled(name + MX_VALUES, torch.uint8, (*first.shape, MX_RUN // 2))
        return values, scales._replace(name=name + MX_SCALES)

    def quantize(
        self, name: str, master: Tensor, dequantizes: bool = False, allocate: Allocate | None = None
    ) -> Rounded:
        is_transposed = not self.config.is_fp8  # gpt-oss's masters are [experts, depth, width]
        master = master.detach()
        served = self._served(name, master)
        if allocate:
            values, scales = allocate(served)
        else:
            values, scales = (master.new_empty(shape, dtype=dtype) for _, dtype, shape in served)
        named = {served[0].name: values, served[1].name: scales}
        master = (master.mT if is_transposed else master).to(values.device).contiguous()
        first = self._scales[name] = self._scales[name].to(master.device).contiguous()
        dequantized = torch.empty_like(master) if dequantizes else None
        functions = _rounding(master.device)
        with on_device_of(master):
            if values.dtype == torch.float8_e4m3fn:
                out = values, scales, dequantized
                functions.round_to_fp8(_matrices(name, master), first, self.block, out)
            else:
                values = values.view(*first.shape, MX_RUN // 2)
                functions.round_to_mxfp4(master, first, (values, scales, dequantized))
        if is_transposed and dequantized is not None:
            dequantized = dequantized.mT
        return Rounded(values, scales, dequantized, named)
