"""What every attention backend provides, and the choice between latent attention's two forms."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.launch import power_of_two
from deepseek_det_kernels.transfer import Uploader

from ..config.model_config import AttentionConfig, LatentAttentionConfig
from ..layers.step import AttnForwardMethod

TABLE_ALIGNMENT = 2048  # a page table's width is a multiple of this
MOST_EXPANDED = 2**29  # elements of expanded keys and values in one step
# Up to so many keys, a decode step has a whole graph. With more, the GPU takes longer over a layer
# than the host does to launch its pieces.
MOST_GRAPH_KEYS = 2**19


class GraphShape(NamedTuple):
    """What decides the launches of attention in a CUDA graph, besides the number of tokens."""

    kernel: str = ""
    capacity: int = 0  # in that kernel's units of keys


class AttentionPlan(Protocol):
    """One step's attention, for every layer to call."""

    def attend(self, operands: Operands) -> Tensor: ...


@dataclass
class Backend(ABC):
    shape: AttentionConfig  # of this rank's heads
    table: Tensor  # int32 [sequences, positions]: the KV slot of each token
    dtype: torch.dtype
    deterministic: bool

    plans_from_table: ClassVar[bool] = False  # whether `plan` reads what the step enters there

    def __post_init__(self) -> None:
        self.longest = self.table.shape[1]  # the most keys that a token attends to

    @abstractmethod
    def plan(
        self, spans: Spans, upload: Uploader, graph: GraphShape | None = None
    ) -> AttentionPlan:
        """Plan attention over the KV pool.

        For a `graph`, each span is one token. The shape and the number of tokens must then decide
        every launch and every address, as the step replays those of another.
        """

    @abstractmethod
    def plan_expanded(self, spans: Spans, upload: Uploader) -> AttentionPlan:
        """Plan the MHA form, whose keys and values lie sequence after sequence, as `spans` do."""

    def enter_prefix(self, table_row: int, slots: np.ndarray) -> None:  # noqa: B027
        """Hear that a request has taken this row, with these slots from the cache."""

    def graph_shapes(self, tokens: int) -> list[GraphShape]:
        """The shapes to capture for so many decodes."""
        return [GraphShape()]

    def graph_shape(self, decodes: Spans) -> GraphShape | None:
        """The shape that these decodes need. It is one of `graph_shapes`, unless they are huge."""
        return GraphShape()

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


def padded_decodes(spans: Spans, size: int) -> Spans:
    """A span for each token, and then padding's."""
    each = spans.each()
    positions = pad_rows(each.positions, size)
    return Spans(np.arange(size), np.ones(size, int), positions, pad_rows(each.table_rows, size))


def capacities(least: int, most: int) -> list[int]:
    """The powers of two that `power_of_two(size, least)` gives for the sizes up to `most`."""
    count = (power_of_two(most, least) // least).bit_length()
    return [least << step for step in range(count)] if most > 0 else []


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
