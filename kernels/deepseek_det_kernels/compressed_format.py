"""The records that the kernels of compressed attention, DeepSeek-V4's and V4.1's, take.

A page is a run of tokens that starts at a multiple of its length, and has consecutive slots. A
group is `ratio` tokens, and its entry is the number `slot // ratio` of its last token's slot.
A window page is room for what only a page's next tokens need.
"""

from typing import NamedTuple

from torch import Tensor

# A run of at most this many tokens overwrites no input that it reads, and can be taken back.
SHORT_RUN = 16
# The columns of `Places.tokens`. A run is a request's tokens in one step.
TABLE_ROW, POSITION, RUN_START, RUN_STOP, OWN_PAGE, EARLIER_PAGE = range(6)
PLACE_FIELDS = 6


class Minifloat(NamedTuple):
    """A sign, an exponent and a mantissa. Each `run` of values shares a scale of one byte."""

    mantissa_bits: int
    least_exponent: int  # of a normal number
    largest: float
    run: int
    least_peak: float  # a run's largest magnitude counts as at least this
    has_fp8_scales: bool = False  # if not, a scale is a power of two, kept as its biased exponent

    @property
    def codes_per_byte(self) -> int:
        """How many codes a byte holds. The first of two is its low half."""
        return 2 if self.mantissa_bits == 1 else 1


E4M3 = Minifloat(3, -6, 448.0, run=64, least_peak=1e-4)
E2M1 = Minifloat(1, 0, 6.0, run=32, least_peak=6 * 2.0**-126)
MXFP8 = E4M3._replace(run=32)
NVFP4 = E2M1._replace(run=16, least_peak=6 * 2.0**-9, has_fp8_scales=True)


class Places(NamedTuple):
    """Where a step's tokens are."""

    tokens: Tensor  # int32 [tokens, PLACE_FIELDS]; the two pages are window pages
    table: Tensor
    longest: int  # no token has more positions than this, its own included
    has_long_run: bool  # whether a run may be longer than SHORT_RUN


class KeyRows(NamedTuple):
    """Stored keys, one to a row. In attention they are the values too."""

    codes: Tensor  # bytes, or the model's dtype if there is no rounding
    rotary: Tensor | None  # the last columns, if they are kept apart and are not rounded
    scales: Tensor | None  # uint8 [rows, at least as many as runs]
    rounding: Minifloat | None

    @property
    def coded_dim(self) -> int:
        return self.codes.shape[1] * (self.rounding.codes_per_byte if self.rounding else 1)

    @property
    def dim(self) -> int:
        return self.coded_dim + (0 if self.rotary is None else self.rotary.shape[1])

    def unfilled(self, count: int) -> "KeyRows":
        """New rows in the same format."""
        rotary, scales = (
            x if x is None else x.new_empty(count, x.shape[1]) for x in (self.rotary, self.scales)
        )
        return KeyRows(
            self.codes.new_empty(count, self.codes.shape[1]), rotary, scales, self.rounding
        )


class Entries(NamedTuple):
    """What tokens attend to beyond their windows. V4.1's layers hand it on to later ones."""

    ratio: int
    keys: KeyRows
    index_keys: KeyRows | None = None
    chosen: Tensor | None = None  # [tokens, top_k]: the last slots of the best groups, by position
    candidates: Tensor | None = None  # [tokens, blocks]: the blocks that later indexers score

    def take(self, tokens: Tensor) -> "Entries":
        chosen, candidates = (x if x is None else x[tokens] for x in (self.chosen, self.candidates))
        return self._replace(chosen=chosen, candidates=candidates)


class Selection(NamedTuple):
    """How an indexer chooses. V4.1 has two levels: blocks of entries, and entries within those."""

    top_k: int
    block_size: int = 0  # 0 for one level
    top_blocks: int = 0  # if not 0, it scores every entry, and picks this many candidate blocks

    @property
    def reads_candidates(self) -> bool:
        return self.block_size > 0 and self.top_blocks == 0


class Pooling(NamedTuple):
    """A compressor's weights. Its inputs are values and then, unless the ratio is 1, gates."""

    bias: Tensor | None  # of the gates: float32 [ratio, dim], or [ratio, 2 * dim] if groups overlap
    norm: Tensor


class Compression(NamedTuple):
    """A layer's compressors, and the inputs that they keep for unfinished groups."""

    ratio: int
    inputs: Tensor  # float32 [tokens, width]: the keys' compressor's, and then the indexer's
    # float32 [rows, width]; None for a ratio of 1. If groups overlap, first come the last
    # group's inputs of each window page. Then each table row has a ring of all others.
    kept: Tensor | None
    keys: Pooling
    indexer: Pooling | None = None  # V4's. V4.1 projects its index keys from the entries

    @property
    def overlaps(self) -> bool:
        """Whether an entry pools the group before its own too."""
        return self.indexer is not None

    @property
    def ring(self) -> int:
        return ring_length(self.ratio, self.overlaps)


def ring_length(ratio: int, overlaps: bool) -> int:
    return ratio * (1 + overlaps) + SHORT_RUN


class CompressedLayer(NamedTuple):
    """All that one layer's attention reads, besides its queries and this step's keys."""

    sinks: Tensor  # [heads] logits that join the softmax and have no value
    scale: float
    window: int
    key_norm: Tensor
    eps: float
    angles: Tensor  # float32 [positions, 2, rope_dim / 2]: cosines and sines
    page: int
    window_pages: int  # padding's included
    keys: KeyRows  # the window pages
    normalizes_queries: bool  # each head's, before RoPE
    uses_hadamard: bool  # on the indexer's queries and keys, before they are rounded
    entries: Entries | None = None
    compression: Compression | None = None  # if the layer makes its entries itself
    # DSpark's pass: a token sees the window before its run, and then the whole run. The entries
    # are the step's keys, by token, and the places' pages are those of the token before the run.
    is_draft_block: bool = False

    @property
    def rope_dim(self) -> int:
        return 2 * self.angles.shape[2]
