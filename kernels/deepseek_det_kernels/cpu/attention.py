"""Paged causal attention.

Reduction order, in float32: a row's scores lose their maximum over all its keys. Weights and
weighted values are summed within blocks of 64 keys from position 0, and the blocks are added from
left to right, starting from zero. Products are tiles of exactly 4 rows by one block. A key that a
row cannot see adds a zero.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..attention.plan import Spans
from ..formats import Operands
from .attention_tiles import Shape, Slab, gathers
from .library import require_true_float32
from .primitives import row_sum, steady_bmm

LEAST_SCORE = -64  # below the peak. Its weight is 2e-28; underflow and denormals would be slow


def _aligned(x: Tensor) -> Tensor:
    """Dense float32 in which every tile starts on a cache line: a BLAS may follow the alignment."""
    x = x.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    return pad(x, (0, -x.shape[-1] % 4)) if x.shape[-1] % 4 else x


def _picked(cache: Tensor, slots: Tensor) -> Tensor:
    """Gather [slots, kv_heads, dim] at [blocks, tiles, KEYS] to [blocks, tiles, kv_heads, KEYS,
    dim].
    """
    return (
        cache.index_select(0, slots.view(-1)).view(*slots.shape, *cache.shape[1:]).transpose(2, 3)
    )


def _keys_and_values(operands: Operands, slots: Tensor) -> tuple[Tensor, Tensor]:
    k = _picked(operands.k, slots)
    v = _aligned(k if operands.v is operands.k else _picked(operands.v, slots))
    if operands.k_rot is not None:
        k = torch.cat([k, _picked(operands.k_rot, slots).expand(*k.shape[:-1], -1)], -1)
    return _aligned(k), v


def _products(a: Tensor, b: Tensor) -> Tensor | Iterable[Tensor]:
    """Each block's a @ b, for [blocks, tiles, heads, ., .].

    One b may serve all tiles, if there is one head.
    """
    if a.shape[1] == b.shape[1]:
        return steady_bmm(a.flatten(0, 2), b.flatten(0, 2)).view(*a.shape[:-1], -1)
    if a.shape[1] < a.shape[0]:  # whichever takes fewer calls
        return torch.stack([steady_bmm(x, b[:, 0, 0]) for x in a[:, :, 0].unbind(1)], 1)[:, :, None]
    pairs = zip(a[:, :, 0], b[:, :, 0].expand(-1, a.shape[1], -1, -1), strict=True)
    return (steady_bmm(x, y)[:, None] for x, y in pairs)


def _attend_slab(
    operands: Operands, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, slab: Slab
) -> Tensor:
    """Attend for those `rows` of q. The result is [tiles, heads, ROWS, v_dim]."""
    window = operands.window
    tiles = q.index_select(0, rows.flatten()).view(*rows.shape, -1)
    scores = _products(tiles.expand(k.shape[0], -1, -1, -1, -1), k.mT)
    scores = (scores if isinstance(scores, Tensor) else torch.stack(list(scores))).mul_(
        operands.scale
    )
    keys = slab.keys[slab.open_blocks :, :, None, None]
    unseen = (
        (keys > slab.positions) | (keys <= slab.positions - window)
        if window
        else keys > slab.positions
    )
    edge = scores[slab.open_blocks :].masked_fill_(unseen, -torch.inf)
    peak = scores.amax(0).amax(3, keepdim=True)
    weights = scores.sub_(peak).clamp_(min=LEAST_SCORE).exp_()
    edge.masked_fill_(unseen, 0)
    total = torch.zeros_like(peak)
    values = q.new_zeros(*rows.shape, v.shape[-1])
    for block_total, block_values in zip(row_sum(weights), _products(weights, v), strict=True):
        total += block_total
        values += block_values
    if operands.sinks is not None:
        total += (operands.sinks.float()[rows % len(operands.sinks), None] - peak).exp()
    return values.div_(total)


def attend(operands: Operands, table: Tensor, spans: Spans) -> Tensor:
    """Attend for the tokens of `spans`, which cover the batch. Returns [tokens, heads, v_dim]."""
    require_true_float32()
    q = operands.q if operands.q_rot is None else torch.cat([operands.q, operands.q_rot], -1)
    tokens, heads, dim = q.shape
    _, kv_heads, v_dim = operands.v.shape
    q = _aligned(q).flatten(0, 1)
    out = q.new_empty(tokens * heads, v_dim + -v_dim % 4)
    for cells, slabs in gathers(spans, Shape(heads // kv_heads, kv_heads, dim, operands.window)):
        k, v = _keys_and_values(operands, table[cells])
        for blocks, slab in slabs:
            parts: Iterable[tuple[Tensor, Tensor, Tensor]] = [(k[blocks], v[blocks], slab.rows)]
            if k.shape[1] < slab.rows.shape[0]:  # shared keys, head by head
                parts = zip(
                    k[blocks].split(1, 2), v[blocks].split(1, 2), slab.rows.split(1, 1), strict=True
                )
            for own_k, own_v, rows in parts:
                out.index_copy_(
                    0,
                    rows.flatten(),
                    _attend_slab(operands, q, own_k, own_v, rows, slab).flatten(0, 2),
                )
    return out.view(tokens, heads, -1)[..., :v_dim].to(operands.q.dtype).contiguous()
