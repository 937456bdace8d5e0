"""Overwrites a model's weights in place, and knows when they are not all of one version."""

import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch

from ..errors import RequestError
from ..files import model_folder
from ..models.families import read_config
from ..models.loader import check_weights, load_weights
from ..models.sources import SCALES, RandomSource, SafetensorsSource, Source
from ..server_args import LOAD_FORMATS, ServerArgs
from .model import Model
from .ranks import Ranks
from .tensor_source import TensorSource, published_tensors

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    """Weights that fit the model, and have not been copied yet."""

    names: list[str]
    sources: Callable[[], Iterable[tuple[Source, list[str]]]]  # every rank must read this to its end


def listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


class Weights:
    def __init__(self, model: Model, args: ServerArgs, ranks: Ranks) -> None:
        self.model, self.args, self.ranks = model, args, ranks
        self.version, self.path = args.weight_version, args.model_path
        self.missing: set[str] = set()  # what the update under way has yet to write; nothing may be served until empty
        self._next_version: str | None = None

    def from_disk(self, path: Any, load_format: Any) -> Checked:
        model = self.model
        with self.ranks.unanimous():
            if not isinstance(path, str) or not path:
                raise RequestError("model_path must name a folder or a repository")
            if load_format not in (None, *LOAD_FORMATS):
                raise RequestError(f"load_format {load_format!r}: choose from {', '.join(LOAD_FORMATS)}")
            source: Source = RandomSource(model.device, fp8=model.config.is_fp8)
            if load_format != "dummy":
                source = self._open(path)
            check_weights(model.weights, source)
        names = list(model.weights.placements)
        return Checked(names, lambda: [(source, names)])

    def _open(self, path: str) -> Source:
        try:
            folder, served = model_folder(path, weights=True), self.model.config
            if (folder / "config.json").exists():
                config = read_config(folder, json.loads(self.args.json_model_override_args))
                for name in (field.name for field in fields(served) if field.compare):
                    if getattr(config, name) != getattr(served, name):
                        raise RequestError(
                            f"{path} holds another model: its {name} is {getattr(config, name)}, "
                            f"and the served one's is {getattr(served, name)}"
                        )
            return SafetensorsSource(folder)
        except (OSError, RuntimeError) as error:  # a name that is too long, a folder that is shut, an unknown ~user
            raise RequestError(f"{path} cannot be read: {error}") from error

    def from_tensors(self, named_tensors: Any) -> Checked:
        """Only rank 0 has the tensors."""
        tensors, table = {}, self.model.weights
        with self.ranks.unanimous():
            if self.ranks.shard.rank == 0:
                tensors = published_tensors(named_tensors, self.model)
                check_weights(table, TensorSource(tensors), (name for name in tensors if name in table.placements))
        if self.ranks.shard.size > 1:
            headers = [(name, x.shape, str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()]
            for name, shape, dtype in self.ranks.exchange(headers)[0]:
                tensors.setdefault(name, torch.empty(shape, dtype=getattr(torch, dtype), device="meta"))
        names = [name for name in tensors if name in table.placements]
        return Checked(names, partial(self._shared, tensors, names))

    def _shared(self, tensors: dict[str, torch.Tensor], names: list[str]) -> Iterable[tuple[Source, list[str]]]:
        if self.ranks.shard.size == 1:
            yield TensorSource(tensors), names
            return
        for name in names:  # one at a time, so that no rank holds a second model
            keys = [key for key in (name, name + SCALES) if key in tensors]
            yield TensorSource({key: self.ranks.broadcast(tensors[key]) for key in keys}), [name]

    def copy(self, checked: Checked, version: str | None, keep_others: bool = False) -> None:
        """Begin an update, or go on with the one under way. Its version counts from when nothing is missing."""
        table, failure = self.model.weights, None
        is_another = None not in (version, self._next_version) and version != self._next_version
        if checked.names and not keep_others and (is_another or not self.missing):
            self.missing, self._next_version = set(table.placements), None
        self.missing.update(checked.names)
        for source, names in checked.sources():
            try:
                load_weights(table, source, names, progress=False)
            except Exception as error:  # whatever it was, the other ranks still expect this one
                failure = failure or f"{type(error).__name__}: {error}"
        if table.device.type == "cuda":
            torch.cuda.synchronize(table.device)  # the caller may change its tensors once it has the reply
        with self.ranks.unanimous():
            if failure:
                logger.error("A weight update failed while copying: %s", failure)
                raise RequestError(
                    f"the update failed while copying, and nothing is served until one succeeds: {failure}"
                )
        self.missing.difference_update(checked.names)
        if version is not None:
            self._next_version = version
        if not self.missing:
            self.version = self.version if self._next_version is None else self._next_version
            self._next_version = None
            logger.info("Weights updated; their version is %s", self.version)
