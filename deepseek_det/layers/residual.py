"""The forms of the residual stream. Each block reads its input from it through one of these."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from deepseek_det_kernels.formats import HC_COPIES, HiddenState, HyperConnectionWeights

from .ops import Ops


@dataclass(frozen=True)
class PreNorm:
    """The usual residual: a block reads its norm, and the block's output is added to it."""

    weight: Tensor
    eps: float
    copies: ClassVar = 0

    def block_input(self, ops: Ops, state: HiddenState) -> tuple[Tensor, HiddenState]:
        """The block's input, and the state once the pending output has joined it."""
        if state.pending is None:
            return ops.rms_norm(state.residual, self.weight, self.eps), state
        x, residual = ops.add_rms_norm(state.pending, state.residual, self.weight, self.eps)
        return x, HiddenState(residual)


@dataclass(frozen=True)
class HyperConnection:
    """mHC: the residual has several copies, which gates mix around every block."""

    weights: HyperConnectionWeights
    copies: ClassVar = HC_COPIES

    def block_input(self, ops: Ops, state: HiddenState) -> tuple[Tensor, HiddenState]:
        return ops.hyper_connect(state.with_copies(), self.weights)


Residual = PreNorm | HyperConnection
