"""V4's and V4.1's attention, and the pooling of its entries.

Reduction order: an entry is an online softmax over its tokens, one at a time. Attention is
`softmax.py`'s, in blocks that are counted along the window, and then along the entries. A score has
one accumulator, in which a rotary part that is kept apart comes first.
"""

import torch
from torch import Tensor

from ..compressed_format import POSITION, CompressedLayer, KeyRows, Places
from ..cpu.compressed.attention import entry_rows, window_rows
from ..cpu.compressed.compressor import rotated
from ..cpu.minifloats import read_keys
from .softmax import NO_PEAK, Softmax, key_block
from .special import LOG2_E, exp
from .tensor_core import dot

TILE_TOKENS = 128  # that attend at a time. It moves no bit


def pool(gates: Tensor, values: Tensor) -> Tensor:
    """The sum of softmax(gates) * values over the last dimension, which is kept."""
    peak = torch.tensor(NO_PEAK)
    total = torch.zeros(())
    pooled = torch.zeros(())
    for gate, value in zip(gates.split(1, -1), values.split(1, -1), strict=True):
        new_peak = torch.maximum(peak, gate)
        decay = exp(peak - new_peak)
        weight = exp(gate - new_peak)
        total = total * decay + weight
        pooled = pooled * decay + value * weight
        peak = new_peak
    return pooled / total


def _with_keys(
    state: Softmax, q: Tensor, scale: float, stored: KeyRows, rows: Tensor, counts: Tensor
) -> Softmax:
    """Attend to the first `counts` [tokens] of the `rows` [tokens, any]."""
    coded = stored.coded_dim
    for keys in torch.arange(int(counts.max())).split(key_block(q.dtype)):
        is_key = keys < counts[:, None]
        k = torch.zeros(*is_key.shape, stored.dim, dtype=q.dtype)
        k[is_key] = read_keys(stored, rows[:, keys][is_key], q.dtype)
        scores = dot(q[..., :coded], k[..., :coded].mT, dot(q[..., coded:], k[..., coded:].mT))
        scores *= torch.tensor(scale) * LOG2_E
        state = state.with_block(scores.masked_fill(~is_key[:, None], -torch.inf), k)
    return state


def attend(q: Tensor, layer: CompressedLayer, places: Places) -> Tensor:
    outputs = []
    for start in range(0, len(places.tokens), TILE_TOKENS):
        own = slice(start, start + TILE_TOKENS)
        window = window_rows(layer, places, own)
        state = _with_keys(Softmax(), q[own], layer.scale, layer.keys, *window)
        if layer.entries:
            rows, counts = entry_rows(layer, places, own)
            if counts.any():
                state = _with_keys(state, q[own], layer.scale, layer.entries.keys, rows, counts)
        outputs.append(state.output(q.dtype, layer.sinks[:, None]))
    return rotated(torch.cat(outputs), layer.angles, places.tokens[:, POSITION], sign=-1)
