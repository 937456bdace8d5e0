"""Plain records that the Triton kernels and their CPU mirrors both take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from .compressed_format import Entries

HC_COPIES = 4  # of the residual, with hyper-connections
IN_FLIGHT = -1  # stands for a token that the device has drawn and the host has not yet read
LEAVES = 8  # equal ranges of expert ids, each of which is summed and rounded by itself
MASS_UNIT = 2.0**40  # top-p sums probabilities as integers, of which the largest is this


class Activation(NamedTuple):
    """A gated activation: gate * sigmoid(slope * gate) * (up + up_offset)."""

    limit: float = 0.0  # if not 0, the gate is first clamped from above, and up from both sides
    slope: float = 1.0
    up_offset: float = 0.0
    interleaved: bool = False  # whether gate and up columns alternate; if not, the gate's are first


SWIGLU = Activation()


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


class Routes(NamedTuple):
    """Each token's picks: its routed experts by rising id, and then the shared parts."""

    weights: Tensor  # [tokens, picks], float32
    ids: Tensor  # [tokens, picks], int32
    ranked: Tensor  # [tokens, top_k]: the routed ids again, best first


class Mixture(NamedTuple):
    """A sum over each token's picks that has yet to be taken.

    A routed pick is in leaf `id * LEAVES // experts`, and a shared part is a leaf of its own. The
    leaves' sums are rounded, so that the ranks which hold them can send them in the model's dtype.
    """

    outputs: Tensor  # [tokens * picks, width]
    weights: Tensor  # [tokens, picks], float32
    ids: Tensor | None = None  # as in `Routes`. Without them, all picks are in one leaf.
    experts: int = 0  # how many are routed
    shared: Tensor | None = None  # added to the rounded sum

    def operands(self) -> tuple[Tensor | None, ...]:
        """The tensors as a kernel takes them."""
        tensors = self.outputs, self.weights, self.ids, self.shared
        return tuple(x if x is None else x.contiguous() for x in tensors)


class HiddenState(NamedTuple):
    """What a block hands to the next. Its output waits, so that the next kernel can fuse it."""

    residual: Tensor  # [tokens, hidden], or with hyper-connections [tokens, HC_COPIES, hidden]
    pending: Tensor | Mixture | None = None
    # float32 [tokens, HC_COPIES * (1 + HC_COPIES)]: how that output joins the copies. In V4.1
    # HC_COPIES more follow, with which the next block reads them.
    gates: Tensor | None = None
    entries: Entries | None = None  # of the latest layer that made or chose any
    taps: tuple[Tensor, ...] = ()  # the mean of the copies at each point that a drafter reads

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> "HiddenState":
        """Change each tensor that has a row per token. The pending output and entries are lost."""
        gates = None if self.gates is None else change(self.gates)
        return HiddenState(change(self.residual), gates=gates, taps=tuple(map(change, self.taps)))

    def with_copies(self) -> "HiddenState":
        """Start every copy from the embedding, if the residual is still that."""
        if self.residual.dim() == 3:
            return self
        return HiddenState(self.residual[:, None].repeat(1, HC_COPIES, 1))

    def tapped(self) -> "HiddenState":
        return self._replace(taps=(*self.taps, self.residual.mean(1)))


class HyperConnectionWeights(NamedTuple):
    """Give the gates that read a block's input from the copies, and that add its output to them."""

    # float32 [gates, HC_COPIES * hidden]. The gates weigh the copies as they are read; then, except
    # before the head, the output as it is added, and each copy as it flows into each.
    projection: Tensor | None  # V4.1's head has no gates of its own
    bias: Tensor | None
    scales: Tensor | None  # one for each kind of gate
    norm: Tensor | None
    norm_eps: float
    eps: float
    iterations: int  # of Sinkhorn's balancing
    hands_on: bool = False  # V4.1: a block reads with the gates of the block before it


class NgramTable(NamedTuple):
    """One Engram layer's rows, and the hashes of a token's last n-grams that look them up."""

    values: Tensor  # [rows, dim]: E4M3 bytes, or the model's dtype. It may lie in host memory.
    scales: Tensor | None  # uint8 [rows, dim / 32]: biased exponents
    multipliers: Tensor  # int64, for the token and for each of those before it
    primes: Tensor  # int64: the rows of each head, for n-grams of 2 tokens first
    offsets: Tensor  # int64: where each head's rows start
    pad_id: int  # the token that stands for those before the first


class HashRouting(NamedTuple):
    """A token's experts follow from its id. One that is listed twice counts twice."""

    table: Tensor  # int32 [vocabulary, top_k]
    token_ids: Tensor


class Rotary(NamedTuple):
    table: Tensor  # [positions, rope_dim] float32: the cosines, then the sines
    interleaved: bool  # pairs are (2i, 2i + 1), not (i, i + rope_dim / 2)


class StepTokens(NamedTuple):
    """The tokens of a step. All are int32 [tokens]."""

    ids: Tensor  # some may be IN_FLIGHT
    positions: Tensor
    slots: Tensor
    table_rows: Tensor


class History(NamedTuple):
    """The token ids that a model has read, and the latest draws, on the device."""

    table: Tensor  # the page table
    token_ids: Tensor  # by slot
    drawn: Tensor  # [table rows, width]: the draw for position p is in column p mod width
    lead: int = 0  # an MTP layer reads token p + 1 at position p, so its lead is 1

    def tokens_at(self, table_rows: Tensor, positions: Tensor) -> Tensor:
        return self.token_ids[self.table[table_rows, positions - self.lead]]


class Contexts(NamedTuple):
    """The tokens before each draw, of which the host has hashed the first. All are [rows]."""

    hashes: Tensor  # int64
    hashed_lengths: Tensor  # int32, as are the next
    lengths: Tensor
    table_rows: Tensor


class Penalties(NamedTuple):
    """Each row is penalized for its sequence's tokens from `starts` to `stops`. All are [rows]."""

    table_rows: Tensor  # int32, as are the next two
    starts: Tensor
    stops: Tensor
    frequency: Tensor  # float32, as are the next two
    presence: Tensor
    repetition: Tensor


class DrawSettings(NamedTuple):
    """What decides each row's draw, besides its logits. All are [rows]."""

    scales: Tensor  # float32, 1 / temperature
    greedy: Tensor  # int32
    seeds: Tensor  # int64
    context_hashes: Tensor  # int64, of all tokens before the one being drawn
    sample_indices: Tensor  # int32


class Filters(NamedTuple):
    """Top-k, top-p and min-p, each of which sees the unfiltered distribution. All are [rows]."""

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

    def take(self, tokens: slice | Tensor) -> "IndexOperands":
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
