"""DeepSeek-V4's attention by its definition, in float64 and without a cache."""

import functools

import torch
import torch.nn.functional as F

FP8_GRID = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
FP4_GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def on_grid(x, grid, run, least_peak):
    """Each run is scaled by a power of two to fit the grid, and goes to the nearest point."""
    parts = []
    for part in x.double().split(run, -1):
        peak = part.abs().amax(-1, keepdim=True).clamp(min=least_peak)
        scale = (peak / grid[-1]).log2().ceil().exp2()
        sizes = part.abs() / scale
        middles = (grid[1:] + grid[:-1]) / 2
        low, high = (torch.bucketize(sizes, middles, right=side) for side in (False, True))
        parts.append(grid[torch.where(low % 2 == 0, low, high)] * scale * part.sign())
    return torch.cat(parts, -1).to(x.dtype)


def rounded_key(key, rope_dim):
    return torch.cat([on_grid(key[..., :-rope_dim], FP8_GRID, 64, 1e-4), key[..., -rope_dim:]], -1)


def rounded_for_the_indexer(x):
    two = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / 2**0.5
    hadamard = functools.reduce(torch.kron, [two] * (x.shape[-1].bit_length() - 1))
    return on_grid(x.double() @ hadamard, FP4_GRID, 32, 6 * 2.0**-126).to(x.dtype)


def _wide(x):
    return x.cpu().double()


def _normalized(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight if weight is None else _wide(weight), 1e-6)


def _turned(x, turns):
    """x [tokens, ..., dim], and a complex number for each of a token's last pairs."""
    plain, rotary = x.split([x.shape[-1] - 2 * turns.shape[1], 2 * turns.shape[1]], -1)
    pairs = torch.view_as_complex(rotary.unflatten(-1, (-1, 2)).contiguous())
    turns = turns if x.dim() == 2 else turns[:, None]
    return torch.cat([plain, torch.view_as_real(pairs * turns).flatten(-2)], -1)


def _entries(inputs, pooling, turns):
    bias = _wide(pooling.bias)
    ratio, width = bias.shape
    dim = len(pooling.norm)
    count = len(inputs) // ratio
    groups = inputs[: count * ratio].unflatten(0, (count, ratio))
    values = groups[..., :width]
    gates = groups[..., width : 2 * width] + bias
    entries = []
    for group in range(count):
        parts = [(group, slice(width - dim, width))]
        if width > dim and group:
            parts.append((group - 1, slice(dim)))
        value, gate = (torch.cat([x[at, :, half] for at, half in parts]) for x in (values, gates))
        entries.append((value * gate.softmax(0)).sum(0))
    return _turned(_normalized(torch.stack(entries), pooling.norm), turns[::ratio][:count])


def _best(case, inputs, turns, visible):
    shape = case.shape
    keys = _entries(inputs[:, 4 * shape.head_dim :], case.layer.compressor.indexer, turns)
    q = _turned(_wide(case.index_q).unflatten(1, (shape.index_heads, -1)), turns)
    if shape.rounds_keys:
        q = rounded_for_the_indexer(q)
        keys = rounded_for_the_indexer(keys)
    weights = inputs[:, -shape.index_heads :]
    scores = torch.stack([w @ (own @ keys.T).relu() for w, own in zip(weights, q, strict=True)])
    best = scores.masked_fill(~visible, -torch.inf).argsort(descending=True, stable=True)
    return torch.zeros_like(visible).scatter(1, best[:, : shape.index_top_k], True) & visible


def attention_by_definition(case):
    """For a `Case` of tests/kernels/v4/test_v4.py."""
    shape = case.shape
    layer = case.layer
    cos, sin = (
        _wide(case.rotary.table).unflatten(1, (2, 2, -1))[:, :, int(case.ratio > 0)].unbind(1)
    )
    turns = torch.complex(cos, sin)
    positions = torch.arange(len(turns))[:, None]
    keys = _turned(_normalized(_wide(case.key), layer.key_norm), turns)
    visible = (positions >= positions.T) & (positions < positions.T + shape.window)
    if case.ratio:
        inputs = _wide(case.inputs)
        entries = _entries(inputs, layer.compressor.keys, turns)
        finished = torch.arange(len(entries)) < (positions + 1) // case.ratio
        if layer.compressor.indexer:
            finished = _best(case, inputs, turns, finished)
        keys = torch.cat([keys, entries])
        visible = torch.cat([visible, finished], 1)
    if shape.rounds_keys:
        keys = rounded_key(keys, shape.rope_dim)
    sinks = _wide(layer.sinks)[:, None]
    outputs = []
    for q, seen in zip(_turned(_normalized(_wide(case.q)), turns), visible, strict=True):
        scores = torch.cat([q @ keys[seen].T * shape.head_dim**-0.5, sinks], 1)
        outputs.append(scores.softmax(1)[:, :-1] @ keys[seen])
    return _turned(torch.stack(outputs), turns.conj())
