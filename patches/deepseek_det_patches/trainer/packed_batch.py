"""From a padded or packed batch to the server's view of it:
sequences, end to end, each from position 0.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from deepseek_det.attention.backend import table_width
from deepseek_det.attention.registry import backend_class
from deepseek_det.attention.sparse import SparseBackend
from deepseek_det.config.model_config import CompressedAttentionConfig
from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.attention.plan import Spans, offsets, unroll
from deepseek_det_kernels.compressed_format import Entries
from deepseek_det_kernels.transfer import Uploader

from .backward.attention import PackedSequences
from .compressed.pages import Pages, lay_out
from .numerics import Numerics


def _real_tokens(mask: Any, batch: int, width: int) -> np.ndarray:
    if mask is None:
        return np.ones((batch, width), bool)
    if not isinstance(mask, Tensor) or mask.shape != (batch, width):
        found = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask must have shape {(batch, width)}, not {found}; pack with position_ids"
        )
    values = mask.detach().cpu().float().numpy()
    if not np.isin(values, (0, 1)).all():
        raise ValueError("attention_mask must hold only 0 and 1; pack with position_ids")
    return values == 1


def _spans(real: np.ndarray, past: int, position_ids: Tensor | None) -> Spans:
    """The new tokens' sequences. `table_rows` holds the row of the batch."""
    shape = (len(real), real.shape[1] - past)
    rows, columns = real[:, past:].nonzero()
    starts = np.diff(rows, prepend=-1) > 0
    cached = real[:, :past].sum(1)
    if position_ids is not None:
        if tuple(position_ids.shape) not in (shape, (1, shape[1])):
            raise ValueError(
                f"position_ids must have shape {shape}, not {tuple(position_ids.shape)}"
            )
        given = position_ids.cpu().expand(shape).numpy()[rows, columns]
        jumps = (np.diff(given, prepend=0) != 1) & ~starts
        if (given[jumps] != 0).any():
            raise ValueError(
                "position_ids must rise by 1 from token to token, "
                "or return to 0 to start a sequence"
            )
        # Scores depend on distances only,
        # so a row may be numbered from its first column or from its first token.
        if past and (jumps | (starts & (given != cached[rows]) & (given != past + columns))).any():
            raise ValueError(
                "position_ids must continue from past_key_values; "
                "a cache cannot hold packed sequences"
            )
        starts |= jumps
    (tokens,) = starts.nonzero()
    return Spans(tokens, np.diff(tokens, append=len(rows)), cached[rows[tokens]], rows[tokens])


class PackedBatch:
    """One forward pass's plan, shared by its layers.

    Not a dataclass, since FSDP would cast the tensors in one.
    """

    def __init__(
        self,
        numerics: Numerics,
        shape: tuple[int, int],
        past: int,
        mask: Any,
        position_ids: Tensor | None,
        token_ids: Tensor | None = None,
    ) -> None:
        self.choices: dict[int, Tensor] = {}  # the keys that each layer's indexer chose
        self.entries: dict[int, Entries | None] = {}  # as each layer of V4.1 hands them on
        self.numerics = numerics
        self.shape = shape
        self.past = past
        real = _real_tokens(mask, shape[0], past + shape[1])
        spans = _spans(real, past, position_ids)
        lengths = spans.stops
        if not len(lengths):
            raise ValueError(
                "the batch holds no token: it is empty, or attention_mask is 0 everywhere"
            )
        if lengths.max() > numerics.context_length:
            raise ValueError(
                f"a sequence has {lengths.max()} tokens, "
                f"but the context is {numerics.context_length}"
            )

        upload = Uploader(numerics.device)
        self.cells = (
            None if real[:, past:].all() else upload(np.flatnonzero(real[:, past:]))[0].long()
        )
        self.token_ids = None if token_ids is None else self.pack(token_ids).int()
        self.pages: Pages | None = None
        if isinstance(attention := numerics.config.attention, CompressedAttentionConfig):
            self.pages = lay_out(spans, attention.page, numerics.device)
        else:
            self._plan(spans, upload)
        if past:
            rows, columns = real[spans.table_rows].nonzero()
            self.key_rows, self.key_columns = upload(spans.table_rows[rows], columns)
            self.has_gaps = bool((real[:, :-1] & ~real[:, 1:]).any())

    def _plan(self, spans: Spans, upload: Uploader) -> None:
        """Plan the backend's attention. Keys lie in slots 1, 2, ..., sequence after sequence."""
        numerics = self.numerics
        lengths = spans.stops
        owners, steps = unroll(spans.counts)
        ends = 1 + offsets(lengths)
        longest_first = np.argsort(-lengths, kind="stable")
        self.positions, self.slots, first_slots, end_slots = upload(
            spans.positions[owners] + steps,
            1 + np.arange(len(steps)),
            ends[longest_first],
            ends[longest_first + 1],
        )
        self.sequences = PackedSequences(
            ends[longest_first] - 1, lengths[longest_first], first_slots, end_slots
        )
        width = table_width(int(lengths.max()))
        table = first_slots[:, None] + torch.arange(
            width, dtype=torch.int32, device=numerics.device
        )
        table.masked_fill_(table >= end_slots[:, None], 0)
        backend = backend_class(numerics.backend)(
            numerics.config.attention, table, numerics.dtype, True
        )
        if numerics.config.attention.indexer:
            choose_keys = pick_ops(numerics.device.type, True).choose_keys
            backend = SparseBackend(backend, choose_keys, graph_tokens=0)
        self.attention = backend.plan(spans._replace(table_rows=np.argsort(longest_first)), upload)

    def pack(self, x: Tensor) -> Tensor:
        """Pack the real tokens of [batch, length, ...] into [tokens, ...]."""
        return (
            x.flatten(0, 1) if self.cells is None else x.flatten(0, 1).index_select(0, self.cells)
        )

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse, with zeros for padding."""
        if self.cells is not None:
            x = x.new_zeros(self.shape[0] * self.shape[1], *x.shape[1:]).index_copy_(
                0, self.cells, x
            )
        return x.unflatten(0, self.shape)
