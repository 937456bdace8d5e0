"""What every attention backend provides, and the choice between the two forms of latent attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention_plan import Spans
from deepseek_det_kernels.formats import Operands

from ..layers.step import AttnForwardMethod
from ..models.config import AttentionConfig

Attend = Callable[[Operands], Tensor]
Upload = Callable[..., list[Tensor]]  # numpy arrays in, their copies on the device out

TABLE_ALIGNMENT = 2048  # a page table's width is a multiple of this
MOST_EXPANDED = 2**29  # elements of expanded keys and values in one step


@dataclass
class Backend(ABC):
    shape: AttentionConfig  # of this rank's heads
    table: Tensor  # int32 [sequences, positions]: the KV slot of each token
    dtype: torch.dtype
    deterministic: bool

    @abstractmethod
    def plan(self, spans: Spans, upload: Upload, graphed: bool = False) -> Attend:
        """Prepare one step's attention over the KV pool, for every layer to call.

        A `graphed` step has one token per span, and replays the calls of any earlier step whose uploads had the same
        shapes. Those shapes must therefore decide every launch, and should take few distinct values.
        """

    @abstractmethod
    def plan_expanded(self, spans: Spans, upload: Upload) -> Attend:
        """The same for the MHA form, whose keys and values lie sequence after sequence, in the order of `spans`."""

    def fits_graph(self, spans: Spans) -> bool:
        """Whether the tokens, each as a span of its own, may be planned as `graphed`."""
        return True

    def method(self, spans: Spans) -> AttnForwardMethod:
        """Normal mode takes the form with less arithmetic, which makes a token's bits depend on its neighbours."""
        shape = self.shape
        if self.deterministic or not shape.is_latent or spans.counts.max() == 1:
            return AttnForwardMethod.MLA
        expanded_dim, cached = shape.nope_dim + shape.expanded_value_dim, int(spans.positions.sum())
        pairs = float((spans.counts * (spans.positions + spans.counts / 2)).sum())
        saves = pairs * (2 * shape.value_dim - expanded_dim) >= cached * shape.value_dim * expanded_dim
        fits = (cached + int(spans.counts.sum())) * shape.heads * expanded_dim <= MOST_EXPANDED
        return AttnForwardMethod.MHA if saves and fits else AttnForwardMethod.MLA


def offsets(counts: np.ndarray) -> np.ndarray:
    """[0, c0, c0 + c1, ...]"""
    return np.concatenate([[0], np.cumsum(counts)])


def pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def concatenated(operands: Operands) -> tuple[Tensor, Tensor]:
    """Whole queries and keys, for kernels that take no separate rotary part."""
    q, k = operands.q, operands.k
    if operands.q_rot is None or operands.k_rot is None:
        return q, k
    return torch.cat([q, operands.q_rot], 2), torch.cat([k, operands.k_rot.expand(-1, k.shape[1], -1)], 2)
