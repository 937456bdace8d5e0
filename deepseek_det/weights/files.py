"""Finds and opens the safetensors files of a folder."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..config.files import read_json
from ..errors import StartupError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs"

Files = dict[str, Any]  # the open file that holds each tensor


def _damage(path: Path, error: Exception) -> str:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return "is a Git LFS pointer, not the weights; run `git lfs pull`"
    return f"is truncated or damaged: {error}"


def _open(path: Path) -> Files:
    if not path.is_file():
        raise StartupError(f"{path} is missing; weights must be in safetensors files")
    try:
        file = safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} {_damage(path, error)}") from error
    return dict.fromkeys(file.keys(), file)


def _read_index(path: Path) -> dict[str, str]:
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
        raise StartupError(f"{path} has no weight_map from tensors to file names")
    return homes


def _open_shards(folder: Path, homes: dict[str, str]) -> Files:
    # An edited checkpoint may keep a tensor's old copy in another file.
    return {
        tensor: file
        for name in sorted(set(homes.values()))
        for tensor, file in _open(folder / name).items()
        if homes.get(tensor, name) == name
    }


def _bytes(files: Files, name: str) -> Tensor:
    return files[name].get_tensor(name).reshape(-1).view(torch.uint8)


def _are_equal(first: Files, second: Files) -> bool:
    return first.keys() == second.keys() and all(
        torch.equal(_bytes(first, name), _bytes(second, name)) for name in first
    )


def open_files(folder: Path) -> Files:
    """Saving over a checkpoint may leave parts of the old one, and either form may be the newer."""
    if (folder / "adapter_config.json").exists():
        raise StartupError(
            f"{folder} holds an adapter, which would not be applied; "
            "merge it into the weights, and remove adapter_config.json"
        )
    if not (folder / INDEX).exists():
        return _open(folder / SINGLE)
    homes = _read_index(folder / INDEX)
    shards = set(homes.values())
    if SINGLE in shards or not (folder / SINGLE).exists():
        return _open_shards(folder, homes)
    single = _open(folder / SINGLE)
    # save_pretrained removes the old shards, and leaves their index.
    has_shards = any((folder / name).exists() for name in shards)
    if has_shards and not _are_equal(single, _open_shards(folder, homes)):
        raise StartupError(
            f"{folder} holds two different sets of weights, {SINGLE} and the shards that "
            f"{INDEX} lists; remove the older"
        )
    return single
