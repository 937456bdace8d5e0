"""Plain records that the Triton kernels and their CPU mirrors both take."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .compressed_format import CompressedLayer

FP8_BLOCK = 128
FP8_MAX = 448.0
MASS_UNIT = 2.0**40  # top-p sums probabilities as integers, of which the largest is this


@dataclass(frozen=True)
class Fp8Weight:
    """A matrix, or a stack of them, in e4m3:
    W[i, j] = values[i, j] * scales[i // block_rows, j // 128].

    `block_rows` is under 128 when matrices were stacked or sharded off the checkpoint's grid;
    scales then repeat.
    """

    values: Tensor
    scales: Tensor
    block_rows: int = FP8_BLOCK
    # How the activations that meet this weight are scaled (ue8m0).
    power_of_two_scales: bool = False

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        rows, columns = self.shape[-2:]
        scales = self.scales.repeat_interleave(self.block_rows, -2)[..., :rows, :]
        return (self.values.float() * scales.repeat_interleave(FP8_BLOCK, -1)[..., :columns]).to(
            dtype
        )


Weight = Tensor | Fp8Weight


@dataclass(frozen=True)
class Routing:
    """How a router's logits become experts and weights."""

    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    groups: int = 1
    kept_groups: int = 1
    group_scored_by: Literal[1, 2] = 1  # the sum of this many of the group's best experts
    normalize: bool = False
    scale: float = 1.0
    # Experts that every token takes with weight 1; their ids follow the routed ones.
    shared: int = 0


class Mixture(NamedTuple):
    """A sum over each token's picks that has yet to be taken."""

    outputs: Tensor  # [tokens * picks, width]
    weights: Tensor  # [tokens, picks], float32


class Streams(NamedTuple):
    """Several residual streams. A block's output waits, so that the next read can fuse it."""

    values: Tensor  # [tokens, STREAMS, hidden]
    gates: Tensor | None = None  # float32 [tokens, STREAMS + STREAMS * STREAMS], for that output
    output: Tensor | Mixture | None = None
    shared: Tensor | None = None  # the shared expert's, which is added to it


class ListedExperts(NamedTuple):
    """A token's experts follow from its id. One that is listed twice counts twice."""

    table: Tensor  # int32 [vocabulary, top_k]
    token_ids: Tensor


class Rotary(NamedTuple):
    table: Tensor  # [positions, rope_dim] float32: the cosines, then the sines
    interleaved: bool  # pairs are (2i, 2i + 1), not (i, i + rope_dim / 2)


class History(NamedTuple):
    """The token ids that a model has read, on the device."""

    table: Tensor  # the page table
    token_ids: Tensor  # by slot
    lead: int = 0  # an MTP layer reads token p + 1 at position p, so its lead is 1

    def tokens_at(self, table_rows: Tensor, positions: Tensor) -> Tensor:
        return self.token_ids[self.table[table_rows, positions - self.lead]]


class Contexts(NamedTuple):
    """The tokens before each draw, of which the host has hashed the first. All are [rows]."""

    hashes: Tensor  # int64
    hashed_lengths: Tensor  # int32, as are the next
    lengths: Tensor
    table_rows: Tensor


class DrawSettings(NamedTuple):
    """What decides each row's draw, besides its logits. All are [rows]."""

    scales: Tensor  # float32, 1 / temperature
    greedy: Tensor  # int32
    seeds: Tensor  # int64
    context_hashes: Tensor  # int64, of all tokens before the one being drawn
    sample_indices: Tensor  # int32


class Filters(NamedTuple):
    """Each keeps a head of a row's tokens, judged before any of them. All are [rows]."""

    top_k: Tensor  # int32; the vocabulary's size keeps everything
    top_p: Tensor
    min_p: Tensor


class Cutoffs(NamedTuple):
    """The last token that each row keeps, in the order (higher logit, then lower id).

    Both are [rows].
    """

    logits: Tensor
    ids: Tensor


class Normalizer(NamedTuple):
    """A row's log-probs are (logits * scale - peak) - log_total. Both are [rows]."""

    peak: Tensor
    log_total: Tensor


class IndexOperands(NamedTuple):
    """An indexer's. A key's score is the sum over heads of weight * relu(q . k + q_rot . k_rot)."""

    q: Tensor  # [tokens, heads, dim]
    q_rot: Tensor  # likewise, and contiguous
    weights: Tensor  # [tokens, heads], float32
    k: Tensor  # [slots, 1, dim]
    k_rot: Tensor  # with the same stride

    def take(self, tokens: slice) -> "IndexOperands":
        q, q_rot, weights = (x[tokens] for x in (self.q, self.q_rot, self.weights))
        return self._replace(q=q, q_rot=q_rot, weights=weights)


class Operands(NamedTuple):
    """Scores are scale * (q . k + q_rot . k_rot).

    Queries are [tokens, heads, dim], the rest [slots, kv_heads, dim].
    """

    q: Tensor
    k: Tensor
    v: Tensor  # `k` itself for absorbed MLA
    scale: float
    q_rot: Tensor | None = None
    k_rot: Tensor | None = None  # one head, shared by all
    window: int = 0  # a query sees this many keys, its own included; 0 for all
    sinks: Tensor | None = None  # [heads] logits that join the softmax and have no value
    out: Tensor | None = None  # where the result is wanted; a backend may return another tensor
    indexed: IndexOperands | None = None  # for sparse attention
    # For DeepSeek-V4. q is then not yet rotated, and k and v are the step's own, not yet stored.
    compressed: CompressedLayer | None = None
