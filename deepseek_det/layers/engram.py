"""Engram, V4.1's memory of n-grams. A rank looks up its own columns of a token's rows."""

from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import Tensor

from deepseek_det_kernels.formats import HiddenState, NgramTable
from deepseek_det_kernels.weight_formats import Weight

from .step import Step


class EngramStep(Step, Protocol):
    def look_up_ngrams(self, table: NgramTable, runs: range, dtype: torch.dtype) -> Tensor:
        """These runs of 32 columns, of the rows that each token's last n-grams pick."""


@dataclass(frozen=True, kw_only=True)
class Engram:
    table: NgramTable
    runs: range  # this rank's
    projection: Weight  # gives a key for each copy of the residual, and a value
    q_weight: Tensor
    k_weight: Tensor
    norm_eps: float

    def forward(self, step: Step, state: HiddenState) -> HiddenState:
        ops = step.ops
        parallel = step.parallel
        copies = ops.join_copies(state.with_copies())
        rows = cast(EngramStep, step).look_up_ngrams(self.table, self.runs, copies.dtype)
        projected = parallel.gather_output(ops.linear(parallel.gather(rows), self.projection))
        copies = ops.add_memory(copies, projected, self.q_weight, self.k_weight, self.norm_eps)
        return state._replace(residual=copies, pending=None)
