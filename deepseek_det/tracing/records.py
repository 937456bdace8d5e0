"""The record of a traced forward pass, which needs no torch to be read."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from msgspec import Struct

MOST_TOKENS = 8192
MOST_POSITIONS = 8  # whose values one trace returns
MOST_TENSORS = 4096  # whose digests are asked for at a time

EMBEDDING_STAGE = "embedding"
LOGITS_STAGE = "logits"


def layer_stage(index: int) -> str:
    return f"layer {index}"


class Operation(Struct):
    """One intermediate value. It is the same in every parallel layout."""

    name: str  # the checkpoint's module, and after a colon the part of its work
    layer: int | None
    width: int  # values for each token
    weights: list[str]  # the checkpoint's tensors that it reads
    # The embedding, each layer's output and the logits are stages, which any model's code has.
    stage: str = ""
    hashes: bytes = b""  # a little-endian uint32 for each token
    values: bytes = b""  # little-endian float32 [positions, width], if they were asked for

    @property
    def key(self) -> str:
        """The name under which another trace has the same value."""
        return self.stage or self.name

    def token_hashes(self) -> np.ndarray:
        return np.frombuffer(self.hashes, "<u4")

    def kept_values(self) -> np.ndarray:
        return np.frombuffer(self.values, "<f4").reshape(-1, self.width)


class Trace(Struct):
    operations: list[Operation]  # in the order in which they ran
    fingerprint: str | None = None  # an unpatched transformers model has none
    # The operations are rank 0's. By rank, the first in which another has other bits.
    stray_ranks: list[tuple[int, str]] = []


class Side(Protocol):
    """A model that can be traced: an `Engine`, a server, or a transformers model."""

    def trace(
        self, input_ids: Sequence[int], positions: Sequence[int] = (), operation: str | None = None
    ) -> Trace:
        """Run one prefill. At `positions`, keep the values of the stages and of `operation`."""

    def weight_digests(self, names: Sequence[str]) -> dict[str, str]:
        """Hash these tensors as they are in memory. Those that cannot be hashed are left out."""
