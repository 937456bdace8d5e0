"""Overwrites a model's weights in place, and knows when they are not all of one version."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, get_args

import torch

from ..config.files import model_folder
from ..config.server_args import LoadFormat, ServerArgs
from ..errors import RequestError
from ..models.families import read_config
from ..models.model import Model
from ..weights.loader import check_weights, load_weights
from ..weights.sources import SCALES, RandomSource, SafetensorsSource, Source
from ..weights.tensor_source import TensorSource, published_tensors

logger = logging.getLogger(__name__)


class Portion(NamedTuple):
    source: Source
    names: list[str]


@dataclass(frozen=True)
class Checked:
    """Weights that fit the model, and have not been copied yet."""

    names: list[str]
    portions: Iterable[Portion]  # every rank must read this to its end


def listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


class WeightUpdater:
    def __init__(self, model: Model, args: ServerArgs) -> None:
        self.model = model
        self.args = args
        self.parallel = model.parallel
        self.version = args.weight_version
        self.path = args.model_path
        # What the update under way has yet to write; nothing may be served until empty.
        self.missing: set[str] = set()
        self._next_version: str | None = None

    def from_disk(self, path: Any, load_format: Any) -> Checked:
        model = self.model
        with self.parallel.unanimous():
            if not isinstance(path, str) or not path:
                raise RequestError("model_path must name a folder or a repository")
            if load_format not in (None, *get_args(LoadFormat)):
                raise RequestError(
                    f"load_format {load_format!r}: choose from {', '.join(get_args(LoadFormat))}"
                )
            source: Source = RandomSource(model.device, fp8=model.config.is_fp8)
            if load_format != "dummy":
                source = self._open(path)
            check_weights(model.weights, source)
        names = list(model.weights.placements)
        return Checked(names, [Portion(source, names)])

    def _open(self, path: str) -> Source:
        try:
            folder = model_folder(path, weights=True)
            served = self.model.config
            if (folder / "config.json").exists():
                config = read_config(folder, json.loads(self.args.json_model_override_args))
                for name in (field.name for field in fields(served) if field.compare):
                    if getattr(config, name) != getattr(served, name):
                        raise RequestError(
                            f"{path} holds another model: its {name} is {getattr(config, name)}, "
                            f"and the served one's is {getattr(served, name)}"
                        )
            return SafetensorsSource(folder)
        # A name that is too long, a folder that is shut, an unknown ~user.
        except (OSError, RuntimeError) as error:
            raise RequestError(f"{path} cannot be read: {error}") from error

    def from_tensors(self, named_tensors: Any) -> Checked:
        """Only rank 0 has the tensors."""
        tensors = {}
        table = self.model.weights
        with self.parallel.unanimous():
            if self.parallel.shard.rank == 0:
                tensors = published_tensors(named_tensors, self.model.config, table)
                check_weights(
                    table,
                    TensorSource(tensors),
                    (name for name in tensors if name in table.placements),
                )
        if self.parallel.shard.size > 1:
            headers = [
                (name, x.shape, str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()
            ]
            for name, shape, dtype in self.parallel.exchange(headers)[0]:
                tensors.setdefault(
                    name, torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
                )
        names = [name for name in tensors if name in table.placements]
        return Checked(names, self._shared(tensors, names))

    def _shared(self, tensors: dict[str, torch.Tensor], names: list[str]) -> Iterable[Portion]:
        if self.parallel.shard.size == 1:
            yield Portion(TensorSource(tensors), names)
            return
        for name in names:  # one at a time, so that no rank holds a second model
            keys = [key for key in (name, name + SCALES) if key in tensors]
            received = {key: self.parallel.broadcast(tensors[key]) for key in keys}
            yield Portion(TensorSource(received), [name])

    def copy(self, checked: Checked, version: str | None, keep_others: bool = False) -> None:
        """Begin an update, or go on with the one under way.

        Its version counts from when nothing is missing.
        """
        table = self.model.weights
        failure = None
        is_another = None not in (version, self._next_version) and version != self._next_version
        if checked.names and not keep_others and (is_another or not self.missing):
            self.missing = set(table.placements)
            self._next_version = None
        self.missing.update(checked.names)
        for source, names in checked.portions:
            try:
                load_weights(table, source, names, progress=False)
            except Exception as error:  # whatever it was, the other ranks still expect this one
                failure = failure or f"{type(error).__name__}: {error}"
        if table.device.type == "cuda":
            # The caller may change its tensors once it has the reply.
            torch.cuda.synchronize(table.device)
        with self.parallel.unanimous():
            if failure:
                logger.error("A weight update failed while copying: %s", failure)
                raise RequestError(
                    "the update failed while copying, and nothing is served until one succeeds: "
                    f"{failure}"
                )
        self.missing.difference_update(checked.names)
        if version is not None:
            self._next_version = version
        if not self.missing:
            self.version = self.version if self._next_version is None else self._next_version
            self._next_version = None
            logger.info("Weights updated; their version is %s", self.version)
