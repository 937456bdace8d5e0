"""What every attention backend provides, and the choice between latent attention's two forms."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import AttentionConfig, LatentAttentionConfig
from ..layers.step import AttnForwardMethod

TABLE_ALIGNMENT = 2048  # a page table's width is a multiple of this
MOST_EXPANDED = 2**29  # elements of expanded keys and values in one step


class AttentionPlan(Protocol):
    """One step's attention, for every layer to call."""

    @property
    def graph_key(self) -> Hashable:
        """Of a plan made for a graph: with the token count, it decides every launch and address."""

    def attend(self, operands: Operands) -> Tensor: ...


@dataclass
class Backend(ABC):
    shape: AttentionConfig  # of this rank's heads
    table: Tensor  # int32 [sequences, positions]: the KV slot of each token
    dtype: torch.dtype
    deterministic: bool

    plans_from_table: ClassVar[bool] = False  # whether `plan` reads what the step enters there

    @abstractmethod
    def plan(self, spans: Spans, upload: Uploader, graphed: bool = False) -> AttentionPlan:
        """Attention over the KV pool.

        A `graphed` step has one token per span. It replays the launches of any earlier step with
        its graph key, so keys should take few distinct values.
        """

    @abstractmethod
    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        """For the MHA form, whose keys and values lie sequence after sequence, as `spans` do."""

    def fits_graph(self, spans: Spans) -> bool:
        """Whether the tokens, each as a span of its own, may be planned as `graphed`."""
        return True

    def method(self, spans: Spans) -> AttnForwardMethod:
        """Normal mode takes the form with less arithmetic, so a token's bits follow its batch."""
        shape = self.shape
        has_choice = not self.deterministic and spans.counts.max() > 1
        if not (has_choice and isinstance(shape, LatentAttentionConfig)):
            return AttnForwardMethod.MLA
        expanded_dim = shape.qk_nope_head_dim + shape.v_head_dim
        cached = int(spans.positions.sum())
        pairs = float((spans.counts * (spans.positions + spans.counts / 2)).sum())
        saved = pairs * (2 * shape.kv_lora_rank - expanded_dim)
        spent = cached * shape.kv_lora_rank * expanded_dim
        elements = (cached + int(spans.counts.sum())) * shape.heads * expanded_dim
        if saved >= spent and elements <= MOST_EXPANDED:
            return AttnForwardMethod.MHA
        return AttnForwardMethod.MLA


def table_width(positions: int) -> int:
    return -(-positions // TABLE_ALIGNMENT) * TABLE_ALIGNMENT


def pad_rows(array: np.ndarray, rows: int) -> np.ndarray:
    if len(array) == rows:
        return array
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def output_of(operands: Operands) -> Tensor:
    if operands.out is not None:
        return operands.out
    return operands.q.new_empty(*operands.q.shape[:2], operands.v.shape[2])


def attend_into(plan: AttentionPlan, operands: Operands) -> None:
    """Leave the result in `operands.out`, even if the plan made it elsewhere."""
    found = plan.attend(operands)
    if operands.out is not None and found.data_ptr() != operands.out.data_ptr():
        operands.out.copy_(found)


def concatenated(operands: Operands) -> tuple[Tensor, Tensor]:
    """Whole queries and keys, for kernels that take no separate rotary part."""
    if operands.q_rot is None or operands.k_rot is None:
        return operands.q, operands.k
    k_rot = operands.k_rot.expand(-1, operands.k.shape[1], -1)
    return torch.cat([operands.q, operands.q_rot], 2), torch.cat([operands.k, k_rot], 2)
