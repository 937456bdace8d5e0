"""What a layer may ask of the forward pass that it is part of."""

from enum import Enum
from typing import NamedTuple, Protocol

from torch import Tensor

from ..distributed.parallel import Parallel
from .ops import Ops


class AttnForwardMethod(Enum):
    """The two forms of latent attention. They round differently, so determinism pins MLA."""

    MHA = "MHA"  # keys and values are expanded from the latent, per head
    MLA = "MLA"  # the expansion is absorbed into the query and the output


class Step(Protocol):
    """One layer's view of the engine's step, and of its own cache. Each layer gets its own.

    Tensors are [tokens, heads, dim]. For latent attention k is the rotary key and v the latent.
    """

    ops: Ops
    parallel: Parallel
    method: AttnForwardMethod
    wanted: "WantedRows | None"

    @property
    def token_ids(self) -> Tensor: ...

    def store(
        self, q: Tensor, k: Tensor, v: Tensor, v_norm: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        """Keep the keys, rotated, and the values, normalized by `v_norm`. Return q rotated."""

    def attend(
        self, q: Tensor, scale: float, q_rot: Tensor | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        """Attend to what is stored. With `q_rot`, that meets the keys and q meets the latent."""

    def latents(self) -> Tensor:
        """MHA only: the stored latents [keys, kv_lora_rank] of every sequence in the step."""

    def attend_expanded(
        self, q: Tensor, q_rot: Tensor, k: Tensor, v: Tensor, scale: float
    ) -> Tensor:
        """MHA only: attend to keys and values expanded from `latents`."""

    def note_experts(self, ids: Tensor) -> None:
        """Hear which routed experts [tokens, top_k] the layer chose."""


class WantedRows(NamedTuple):
    """The only rows of a layer's output that anything reads, and a step of those alone."""

    rows: Tensor
    step: Step
