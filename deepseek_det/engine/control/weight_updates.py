"""Overwrites a model's weights in place, and knows when they are not all of one version."""

import functools
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, get_args

import torch

from ...config.files import model_folder, resolve_revision
from ...config.server_args import LoadFormat, ServerArgs
from ...errors import RequestError
from ...models.families import checkpoint_source, family_of, random_source, read_config
from ...models.model import Model
from ...weights.loader import check_weights, is_loaded, load_weights
from ...weights.names import EMBEDDING, HEAD, SCALES
from ...weights.sources import Source
from ...weights.table import WeightTable
from ...weights.tensor_source import UNTIED, TensorSource, published_tensors
from ..messages import WeightsOrigin

logger = logging.getLogger(__name__)

TENSORS_AT_A_TIME = 256  # between two signs of progress for the watchdog
DISCARDED = "the weights were discarded"


class Portion(NamedTuple):
    table: WeightTable
    source: Source
    names: list[str]


@dataclass(frozen=True)
class Checked:
    """Weights that fit the model, and have not been copied yet."""

    names: list[str]
    portions: Callable[[list[str]], Iterable[Portion]]  # every rank must read these to their end
    origin: WeightsOrigin
    is_lone_head: bool = False  # the tied embedding came under the head's name only


def listed(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def _at_hand(
    table: WeightTable, tensors: dict[str, torch.Tensor], names: list[str]
) -> Iterable[Portion]:
    """A stack that came whole has only its first name among the tensors."""
    return [Portion(table, TensorSource(tensors), [name for name in names if name in tensors])]


@contextmanager
def _readable(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # a name that is too long, an unknown ~user
        raise RequestError(f"{path} cannot be read: {error}") from error


class WeightUpdater:
    def __init__(self, model: Model, args: ServerArgs) -> None:
        self.model = model
        self.args = args
        self.parallel = model.parallel
        self.version = args.weight_version
        self.origin = WeightsOrigin(args.model_path, args.load_format, args.revision)
        # What the update under way has yet to write; nothing may be served until empty.
        self.missing: set[str] = set()
        self.failure: str | None = None  # why the update under way will not be completed
        self.digests: dict[str, str] = {}  # of the tensors that were hashed since they were written
        self._label = args.weight_version  # the last one that was given
        self._unlabelled_updates = 0
        self._next_version: str | None = None
        self._head_came = False  # in the update under way, before its tied embedding

    @functools.cached_property
    def required(self) -> frozenset[str]:
        """The tensors that make an update whole."""
        return frozenset(self.model.weights.required)

    def from_disk(self, path: str, load_format: str | None) -> Checked:
        model = self.model
        revision = None
        with self.parallel.unanimous():
            if load_format not in (None, *get_args(LoadFormat)):
                raise RequestError(
                    f"load_format {load_format!r}: choose from {', '.join(get_args(LoadFormat))}"
                )
            if load_format != "dummy" and self.parallel.world.rank == 0:
                with _readable(path):
                    revision = resolve_revision(path)
        revision = self.parallel.exchange(revision)[0]
        with self.parallel.unanimous():
            source = random_source(model.device, model.config)
            if load_format != "dummy":
                source = self._open(path, revision)
            names = [
                name
                for name, (first, *_) in model.weights.placements.items()
                if name not in model.weights.optional or not source.problem(name, first.piece.shape)
            ]
            check_weights(model.weights, source, names)
        origin = WeightsOrigin(path, load_format or "auto", revision)
        if load_format == "dummy":  # these follow from the config that the server started with
            origin = WeightsOrigin(self.args.model_path, "dummy", self.args.revision)
        return Checked(names, lambda wanted: [Portion(model.weights, source, wanted)], origin)

    def _open(self, path: str, revision: str | None) -> Source:
        with _readable(path):
            with self.parallel.excused():  # a download may take hours
                folder = model_folder(path, revision, weights=True)
            served = self.model.config
            if (folder / "config.json").exists():
                config = read_config(folder, json.loads(self.args.json_model_override_args))
                for name in (field.name for field in fields(served) if field.compare):
                    if getattr(config, name) != getattr(served, name):
                        raise RequestError(
                            f"{path} holds another model: its {name} is {getattr(config, name)}, "
                            f"and the served one's is {getattr(served, name)}"
                        )
            return checkpoint_source(folder, served)

    def from_tensors(self, named_tensors: Any, on_every_rank: bool = False) -> Checked:
        """Check a trainer's tensors. Unless `on_every_rank`, only rank 0 has them."""
        tensors: dict[str, torch.Tensor] = {}
        stacks: list[str] = []
        is_lone_head = False
        table = self.model.weights
        rename = family_of(self.model.config).rename_tensors
        with self.parallel.unanimous():
            if on_every_rank or self.parallel.world.rank == 0:
                tensors, stacks = published_tensors(
                    named_tensors, self.model.config, table, rename, self.parallel.world.size == 1
                )
                table = table.with_whole_stacks({name: tensors[name] for name in stacks})
                if self.model.config.tied_embeddings and HEAD in tensors:
                    is_lone_head = EMBEDDING not in tensors
                    tensors.setdefault(EMBEDDING, tensors.pop(HEAD))
                check_weights(
                    table,
                    TensorSource(tensors),
                    (name for name in tensors if name in table.placements),
                )
        must_share = self.parallel.world.size > 1 and not on_every_rank
        if must_share:
            headers = [
                (name, x.shape, str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()
            ]
            for name, shape, dtype in self.parallel.exchange(headers)[0]:
                tensors.setdefault(
                    name, torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
                )
        names = [name for name in tensors if name in table.placements]
        names += [name for first in stacks for name in table.stacks[first].names[1:]]
        return Checked(
            names,
            functools.partial(self._shared if must_share else _at_hand, table, tensors),
            self.origin._replace(load_format="tensor"),
            self.parallel.exchange(is_lone_head)[0],
        )

    def _shared(
        self, table: WeightTable, tensors: dict[str, torch.Tensor], names: list[str]
    ) -> Iterable[Portion]:
        for name in names:  # one at a time, so that no rank holds a second model
            keys = [key for key in (name, name + SCALES) if key in tensors]
            received = {key: self.parallel.broadcast(tensors[key]) for key in keys}
            yield Portion(table, TensorSource(received), [name])

    def _continues(self, checked: Checked, version: str | None) -> bool:
        """Tell whether these tensors continue the update under way, or start another."""
        if not self.missing or self.required <= set(checked.names):
            return False
        if self._next_version is None or version is not None:
            return self._next_version in (None, version)
        # A tensor that comes again, without the label, is not of the labelled version.
        again = set(checked.names) - self.missing
        return not again or (checked.is_lone_head and again == {EMBEDDING})

    def _has_embedding(self, checked: Checked) -> bool:
        found = [
            is_loaded(self.model.weights, source, EMBEDDING)
            for _, source, _ in checked.portions([EMBEDDING])
        ]
        return all(self.parallel.exchange(all(found)))

    def _names_to_write(self, checked: Checked, continues: bool) -> list[str]:
        """Pick the tensors to write. A tied embedding and head that come apart must be equal."""
        if checked.is_lone_head:
            follows_other = EMBEDDING not in self.missing
        else:
            follows_other = continues and self._head_came and EMBEDDING in checked.names
        if follows_other and not self._has_embedding(checked):
            if continues:
                raise RequestError(UNTIED)
        elif follows_other and checked.is_lone_head and (continues or not self.missing):
            # It may be the last bucket of an update that is already complete.
            return [name for name in checked.names if name != EMBEDDING]
        return checked.names

    def copy(self, checked: Checked, version: str | None, partial: bool = False) -> None:
        """Begin an update, or go on with the one under way.

        It is whole once every tensor has come, or at once if it is `partial`.
        """
        continues = self._continues(checked, version)
        names = self._names_to_write(checked, continues)
        is_drafter_only = self.model.weights.optional.issuperset(names)
        changes_answers = bool(self.missing) or not is_drafter_only
        if names and not continues:
            self._next_version = None
            self._head_came = False
            if not (partial or is_drafter_only):
                self.missing = set(self.required)
        self.missing.update(names)
        for name in names:
            self.digests.pop(name, None)
        updates = self.origin.updates + 1
        # Until the update is whole, the weights are those of no checkpoint.
        self.origin = self.origin._replace(load_format="tensor", updates=updates)
        self._write(checked.portions(names))
        self.missing.difference_update(names)
        if EMBEDDING in names:
            self._head_came = checked.is_lone_head and not partial
            if self._head_came:  # its other name is still to come, and must not begin an update
                self.missing.add(EMBEDDING)
        if version is not None:
            self._next_version = version
        if not self.missing:
            self.origin = checked.origin._replace(updates=updates)
            self._finish(changes_answers)

    def discard(self) -> None:
        """Take note that the required tensors are gone, so that only a whole update will do."""
        self.missing |= self.required
        self.failure = DISCARDED
        self.digests.clear()
        self.origin = self.origin._replace(load_format="tensor", updates=self.origin.updates + 1)
        self._next_version = None
        self._head_came = False

    def end_as_partial(self) -> None:
        """Let the tensors that the update under way still lacks keep their values."""
        if self.missing and not self.failure:
            self.missing = set()
            self._finish(changes_answers=True)

    def relabel(self, version: str) -> None:
        self.version = version
        self._label = version

    def _finish(self, changes_answers: bool) -> None:
        """New weights never keep the old version: without a label, they get a count after it."""
        if self._next_version is not None:
            self.relabel(self._next_version)
        elif changes_answers:
            self._unlabelled_updates += 1
            self.version = f"{self._label}+{self._unlabelled_updates}"
        self._next_version = None
        self.failure = None
        logger.info("Weights updated; their version is %s", self.version)

    def _write(self, portions: Iterable[Portion]) -> None:
        device = self.model.weights.device
        failure = None
        for table, source, names in portions:
            try:
                for start in range(0, len(names), TENSORS_AT_A_TIME):
                    some = names[start : start + TENSORS_AT_A_TIME]
                    load_weights(table, source, some, progress=False)
                    self.parallel.note_progress()
            except Exception as error:  # whatever it was, the other ranks still expect this one
                failure = failure or f"{type(error).__name__}: {error}"
        if device.type == "cuda":
            # The caller may change its tensors once it has the reply.
            torch.cuda.synchronize(device)
        if failure := next(filter(None, self.parallel.exchange(failure)), None):
            self.failure = "a weight update failed while copying"
            logger.error("A weight update failed while copying: %s", failure)
            raise RequestError(
                f"{self.failure}, and nothing is served until one succeeds: {failure}"
            )
