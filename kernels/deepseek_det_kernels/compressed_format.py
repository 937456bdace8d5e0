"""The records that the kernels of compressed attention, DeepSeek-V4's, take.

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
    """A sign, an exponent and a mantissa. Each `run` of values shares a power-of-two scale."""

    mantissa_bits: int
    least_exponent: int  # of a normal number
    largest: float
    run: int
    least_peak: float  # a run's largest magnitude counts as at least this


E4M3 = Minifloat(3, -6, 448.0, run=64, least_peak=1e-4)
E2M1 = Minifloat(1, 0, 6.0, run=32, least_peak=6 * 2.0**-126)


class Places(NamedTuple):
    """Where a step's tokens are."""

    tokens: Tensor  # int32 [tokens, PLACE_FIELDS]; the two pages are window pages
    table: Tensor
    longest: int  # no token has more positions than this, its own included
    has_long_run: bool  # whether a run may be longer than SHORT_RUN


class KeyRows(NamedTuple):
    """Keys, which are the values too: first the window pages, and then the entries."""

    plain: Tensor  # [rows, dim - rope_dim]: E4M3 codes, or the model's dtype if there are no scales
    rotary: Tensor  # [rows, rope_dim]
    scales: Tensor | None  # uint8 [rows, at least as many as runs]: biased exponents


class IndexRows(NamedTuple):
    """The indexer's keys, by entry."""

    values: Tensor  # pairs of E2M1 codes, the low half first; or the model's dtype, likewise
    scales: Tensor | None


class Pooling(NamedTuple):
    """A compressor's weights. Its inputs are values and then gates, each as wide as `bias`."""

    bias: Tensor  # float32 [ratio, dim], or [ratio, 2 * dim] if groups overlap
    norm: Tensor


class Compression(NamedTuple):
    """A layer's compressors, and the inputs that they keep for unfinished groups."""

    inputs: Tensor  # float32 [tokens, width]: the keys' compressor's, the indexer's, head weights
    # float32 [rows, width without the head weights]. If groups overlap, first come the last
    # group's inputs of each window page. Then each table row has a ring of all others.
    kept: Tensor
    keys: Pooling
    indexer: Pooling | None = None

    @property
    def ratio(self) -> int:
        return len(self.keys.bias)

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
    keys: KeyRows
    compression: Compression | None = None
    index_keys: IndexRows | None = None
    top_k: int = 0

    @property
    def first_entry(self) -> int:
        return self.window_pages * self.page
