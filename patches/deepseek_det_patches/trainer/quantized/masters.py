"""Writes a quantized checkpoint's weights in bfloat16, for any trainer to load as its masters."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from deepseek_det.config.files import model_folder, read_json
from deepseek_det.errors import StartupError
from deepseek_det.weights.deepseek_v4 import V4Files
from deepseek_det.weights.files import INDEX, Files, open_files
from deepseek_det.weights.names import SCALES
from deepseek_det_kernels.compressed_format import MXFP8
from deepseek_det_kernels.cpu.minifloats import decode
from deepseek_det_kernels.weight_formats import Mxfp4Weight

from ..updates import buckets
from .quantizer import FP4_SCALES, MX_SCALES, MX_VALUES, Quantizer
from .rounding import from_fp8

SHARD_BYTES = 2**32
ENGRAM_TABLE = ".engram.embed.weight"
TABLE_ROWS = 2**18  # dequantized at a time
COPIED_SUFFIXES = (".json", ".jinja", ".model", ".txt")  # the tokenizer's files, and the settings


def _dequantized(files: Files, block: int) -> Iterator[tuple[str, Tensor]]:
    def read(name: str) -> Tensor:
        if name not in files:
            raise StartupError(f"tensor {name} is missing")
        return files[name].get_tensor(name)

    for name in files:
        if name.endswith((SCALES, MX_SCALES)):
            continue
        tensor = read(name)
        if name.endswith(MX_VALUES):
            name = name.removesuffix(MX_VALUES)
            tensor = Mxfp4Weight(tensor, read(name + MX_SCALES)).dequantized(torch.bfloat16).mT
        elif tensor.dtype == torch.float8_e4m3fn:
            tensor = from_fp8(tensor, read(name + SCALES), block).bfloat16()
        yield name, tensor.contiguous()


def _dequantized_v4(source: V4Files, block: int) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors under DeepSeek's names, which transformers loads too."""
    for name, stored in source.stored.items():
        if name.endswith((f".{FP4_SCALES}", ENGRAM_TABLE)):
            continue
        tensor = source.read(name, stored.shape, ())
        if source.is_fp8(name):
            tensor = from_fp8(tensor, source.read(name + SCALES, (), ()), block).bfloat16()
        elif tensor.dtype == torch.uint8:
            scales = source.read(name.removesuffix("weight") + FP4_SCALES, (), ())
            runs = tensor.unflatten(1, (scales.shape[1], -1))
            tensor = Mxfp4Weight(runs, scales).dequantized(torch.bfloat16)
        yield name, tensor.contiguous()


def _write_table(source: V4Files, name: str, path: Path) -> None:
    """Write one of Engram's tables in slabs. It takes 183 GiB, and safetensors cannot stream."""
    values = source.read(name, (), ())
    scales = source.read(name.removesuffix("weight") + FP4_SCALES, (), ())
    entry = {"dtype": "BF16", "shape": values.shape, "data_offsets": [0, 2 * values.numel()]}
    header = json.dumps({"__metadata__": {"format": "pt"}, name: entry}).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for slab in zip(values.split(TABLE_ROWS), scales.split(TABLE_ROWS), strict=True):
            file.write(decode(*slab, MXFP8, torch.bfloat16).view(torch.uint8).numpy().data)


def dequantize_checkpoint(path: str | os.PathLike[str], folder: str | os.PathLike[str]) -> Path:
    """Write the FP8 or FP4 checkpoint at `path` into a new `folder`, as a plain bfloat16 one.

    It holds a few gigabytes at a time. `config.json` is written last, so that a folder that was
    left unfinished does not load.
    """
    source = model_folder(os.fspath(path), weights=True)
    quantizer = Quantizer(source, {})  # which checks every tensor before any is written
    masters = _dequantized(open_files(source), quantizer.block)
    tables = []
    if quantizer.config.hyper_connections:
        files = V4Files(source, quantizer.config)
        masters = _dequantized_v4(files, quantizer.block)
        tables = [name for name in files.stored if name.endswith(ENGRAM_TABLE)]
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise StartupError(f"{folder} is not empty; name a new folder for the masters")
    homes: dict[str, str] = {}
    for index, shard in enumerate(buckets(masters, SHARD_BYTES)):
        file_name = f"model-{index + 1:05}.safetensors"
        tensors = dict(shard)
        save_file(tensors, folder / file_name, {"format": "pt"})
        homes |= dict.fromkeys(tensors, file_name)
    for index, name in enumerate(tables):
        homes[name] = f"engram-{index + 1:05}.safetensors"
        _write_table(files, name, folder / homes[name])
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=2))
    for file in source.iterdir():
        if file.suffix in COPIED_SUFFIXES and file.name not in (INDEX, "config.json"):
            shutil.copyfile(file, folder / file.name)
    config = read_json(source / "config.json")
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder
