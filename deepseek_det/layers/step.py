"""What a layer may ask of the forward pass that it is part of."""

from enum import Enum
from typing import Protocol

from torch import Tensor


class AttnForwardMethod(Enum):
    """The two forms of latent attention. They round differently, so deterministic mode uses only MLA."""

    MHA = "MHA"  # keys and values are expanded from the latent, per head
    MLA = "MLA"  # the expansion is absorbed into the query and the output


class Step(Protocol):
    """Tensors are [tokens, heads, dim]. For latent attention k is the rotary key and v the latent."""

    @property
    def method(self) -> AttnForwardMethod: ...

    def store(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, v_norm: Tensor | None = None, eps: float = 0.0
    ) -> Tensor:
        """Keep this step's keys, rotated, and values, normalized if `v_norm` is given. Return q rotated."""

    def attend(
        self, layer: int, q: Tensor, scale: float, q_rot: Tensor | None = None, window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Attend to what is stored. With `q_rot`, that meets the stored keys and q meets the latent."""

    def latents(self, layer: int) -> Tensor:
        """MHA only: the stored latents [keys, rank] of every sequence in the step."""

    def attend_expanded(self, layer: int, q: Tensor, q_rot: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """MHA only: attend to keys and values expanded from `latents`."""

    def note_experts(self, layer: int, ids: Tensor) -> None:
        """Hear which routed experts [tokens, top_k] a layer chose."""
