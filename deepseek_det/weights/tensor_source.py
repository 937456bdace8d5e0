"""A trainer's tensors as a source of weights."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from deepseek_det_kernels.weight_formats import FP8_BLOCK, MX_RUN

from ..config.model_config import ModelConfig
from ..errors import RequestError
from .names import EMBEDDING, HEAD, SCALES, STACKS
from .sources import are_tied, is_packed
from .table import WeightTable

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e4m3fn)
UNTIED = f"tensor {HEAD} differs from {EMBEDDING}, but this model ties them"

# From a trainer's tensors to views of them under the loader's names.
Rename = Callable[[dict[str, Tensor], ModelConfig, WeightTable], dict[str, Tensor]]


class TensorSource:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def is_fp8(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name].dtype == torch.float8_e4m3fn

    def problem(self, name: str, shape: tuple[int, ...]) -> str | None:
        if name not in self.tensors:
            return "is missing from this call"
        found = tuple(self.tensors[name].shape)
        return None if found == shape else f"has shape {found}, but the config gives {shape}"

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> Tensor:
        return self.tensors[name][index] if index else self.tensors[name]


def _checked(pair: Any) -> tuple[str, Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise RequestError("named_tensors must hold (name, tensor) pairs")
    name, tensor = pair
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        advice = "; pass its full_tensor()" if hasattr(tensor, "full_tensor") else ""
        raise RequestError(f"{name} must be a plain tensor, not {type(tensor).__name__}{advice}")
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise RequestError(f"tensor {name} must be dense and hold data")
    return name, tensor.detach()


def gathered(named_tensors: Iterable[Any] | Mapping[str, Any]) -> list[Any]:
    """The pairs, with the values that each had when it was handed over.

    A generator may fill one buffer again and again, so what it yields is copied, to the host,
    where it takes no room from the trainer. A model's own parameters are left where they are.
    """
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    if isinstance(pairs, list | tuple | type({}.items())):
        return list(pairs)
    kept = []
    owners: dict[int, str] = {}
    for pair in pairs:
        name, tensor = _checked(pair)
        if isinstance(pair[1], torch.nn.Parameter):
            owner = owners.setdefault(tensor.data_ptr(), name)
            if owner != name and {owner, name} != {EMBEDDING, HEAD}:
                raise RequestError(f"parameters {owner} and {name} share their memory")
        else:
            tensor = tensor.to("cpu", copy=True)
        kept.append((name, tensor))
    return kept


def _unstacked(
    name: str, tensor: Tensor, config: ModelConfig, table: WeightTable
) -> list[tuple[str, Tensor]]:
    stem = name.removesuffix(SCALES)
    experts = config.experts
    prefix, _, kind = stem.rpartition(".")
    parts = STACKS.get(kind)
    if not (parts and experts and f"{prefix}.0.{parts[0]}.weight" in table.placements):
        return [(name, tensor)]
    if tensor.dim() != 3 or len(tensor) != experts.count or tensor.shape[1] % len(parts):
        raise RequestError(
            f"tensor {name} has shape {tuple(tensor.shape)}, "
            f"but it must stack the {' and '.join(parts)} "
            f"of {experts.count} experts"
        )
    return [
        (f"{prefix}.{index}.{part}.weight{name[len(stem) :]}", matrix)
        for index, expert in enumerate(tensor)
        for part, matrix in zip(parts, expert.tensor_split(len(parts)), strict=True)
    ]


def _by_name(pairs: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in pairs:
        if name in tensors:
            raise RequestError(f"tensor {name} is given twice")
        tensors[name] = tensor
    return tensors


def with_experts_unstacked(
    tensors: dict[str, Tensor], config: ModelConfig, table: WeightTable
) -> dict[str, Tensor]:
    """Split transformers' stacks of experts. Its other names are the published ones."""
    for name, tensor in tensors.items():
        if tensor.dtype not in ((torch.uint8,) if is_packed(name) else DTYPES):
            raise RequestError(f"tensor {name} has the unsupported type {tensor.dtype}")
    return _by_name(pair for item in tensors.items() for pair in _unstacked(*item, config, table))


def _whole_stacks(tensors: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """Take out the stacks of experts that can be read as one matrix, named as their first.

    Any other, such as one of a wrong shape or with short blocks, is left to be split.
    """
    if config.experts is None:
        return {}
    count = config.experts.count
    sizes = config.experts.width, config.hidden_size
    block = config.quantization.block if config.quantization else FP8_BLOCK
    found = {}
    for name, tensor in list(tensors.items()):
        prefix, _, kind = name.rpartition(".")
        if kind not in STACKS or not prefix.endswith(".experts"):
            continue
        height, depth = sizes if kind == "gate_up_proj" else reversed(sizes)
        rows = len(STACKS[kind]) * height
        shapes = {"": (count, rows, depth)}
        if tensor.dtype == torch.uint8:
            shapes = {"": (count, rows, depth // 2), SCALES: (count, rows, depth // MX_RUN)}
        elif tensor.dtype == torch.float8_e4m3fn:
            if height % block:
                continue
            shapes[SCALES] = count, rows // block, -(-depth // block)
        own = {end: tensors[name + end] for end in ("", SCALES) if name + end in tensors}
        if {end: x.shape for end, x in own.items() if x.is_contiguous()} == shapes:
            for end in shapes:
                first = f"{prefix}.0.{STACKS[kind][0]}.weight{end}"
                found[first] = tensors.pop(name + end).flatten(0, 1)
    return found


def _check_tied_head(tensors: dict[str, Tensor], config: ModelConfig) -> None:
    head = tensors[HEAD]
    shape = (config.vocab_size, config.hidden_size)
    if head.shape != shape:
        raise RequestError(
            f"tensor {HEAD} has shape {tuple(head.shape)}, but the config gives {shape}"
        )
    if not are_tied(tensors.get(EMBEDDING, head), head):
        raise RequestError(UNTIED)


def published_tensors(
    named_tensors: Any, config: ModelConfig, table: WeightTable, rename: Rename, keeps_stacks: bool
) -> tuple[dict[str, Tensor], list[str]]:
    """Views of the tensors under their published names, and the names that hold a `WholeStack`.

    A name that the model has no place for is refused.
    """
    if not isinstance(named_tensors, list) or not named_tensors:
        raise RequestError("named_tensors must hold at least one (name, tensor) pair")
    tensors = _by_name(map(_checked, named_tensors))
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.synchronize(device)  # the trainer may have written them on any stream
    stacks = _whole_stacks(tensors, config) if keeps_stacks and table.stacks else {}
    stacks = rename(stacks, config, table)
    tensors = _by_name([*rename(tensors, config, table).items(), *stacks.items()])
    whole = [name for name in stacks if name in table.stacks]
    for name in whole:
        if twice := tensors.keys() & table.stacks[name].names[1:]:
            raise RequestError(f"tensor {min(twice)} is given twice")
    if config.tied_embeddings and HEAD in tensors:
        _check_tied_head(tensors, config)
    source = TensorSource(tensors)
    for name in tensors:
        weight = name.removesuffix(SCALES)
        if weight not in table.placements and name != HEAD:
            raise RequestError(f"the model has no tensor {name}")
        if weight != name and not source.is_fp8(weight):
            raise RequestError(f"tensor {name} must come in the same call as its FP8 weight")
    return tensors, whole
