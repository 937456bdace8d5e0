"""A set of `Ops` that calls another, and records each result under the checkpoint's names.

What a kernel leaves unwritten, or what follows the parallel layout, is never recorded.
"""

import re
from dataclasses import fields, replace
from typing import Any, cast

import torch
from torch import Tensor

from deepseek_det_kernels.compressed_format import (
    OWN_PAGE,
    POSITION,
    CompressedLayer,
    Compression,
    Entries,
    KeyRows,
    Places,
    Pooling,
    Selection,
)
from deepseek_det_kernels.cpu.minifloats import read_keys
from deepseek_det_kernels.formats import (
    SWIGLU,
    Activation,
    HashRouting,
    HiddenState,
    HyperConnectionWeights,
    Routes,
    Routing,
)

from ..layers.ops import Ops
from .names import WeightNames, module_of
from .tracer import Tracer

_BLOCK = re.compile(r".*?layers\.\d+\.[^.]+")


def stored_keys(keys: KeyRows, rows: Tensor) -> Tensor:
    """Decode some rows of a cache. The decoder runs on the host."""
    rotary, scales = (x if x is None else x[rows].cpu() for x in (keys.rotary, keys.scales))
    some = KeyRows(keys.codes[rows].cpu(), rotary, scales, keys.rounding)
    return read_keys(some, torch.arange(len(rows)), torch.float32)


def first_choices(chosen: Tensor, counts: Tensor) -> Tensor:
    """Zero the columns beyond the keys that each token has to choose from."""
    return chosen * (torch.arange(chosen.shape[1], device=chosen.device) < counts[:, None])


class TracedOps:
    """A method here stands in for the operation of the same name. `as_ops` gives the whole set."""

    def __init__(self, inner: Ops, tracer: Tracer, names: WeightNames, kv_heads: int) -> None:
        self.inner = inner
        self.tracer = tracer
        self.names = names
        self.ranks = tracer.parallel.shard.size
        self.key_shares = min(kv_heads, self.ranks)
        self.block = ""  # the attention or MLP that is running, such as model.layers.0.mlp
        self.sees_experts = True  # False if the picks travel to other ranks
        self._module = ""  # that holds the latest projection
        self._top_k = 0

    def as_ops(self) -> Ops:
        own = [item.name for item in fields(Ops) if hasattr(self, item.name)]
        return replace(self.inner, **{name: getattr(self, name) for name in own})

    def record_at(self, value: Tensor, *weights: Any, part: str = "", shares: int = 1) -> None:
        """Record a value under the module of the first weight."""
        names = self.names.of(*weights)
        name = module_of(names[0]) + (f": {part}" if part else "")
        self.tracer.record(name, value, names, shares)

    def linear(
        self, x: Any, weight: Any, bias: Tensor | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        out = self.inner.linear(x, weight, bias, out_dtype)
        pieces = self.names.pieces(weight)
        biases = self.names.of(bias)
        # Expanded attention projects the earlier chunks' keys again.
        own_rows = out[-len(self.tracer.chunk) :]
        parts = own_rows.split([len(piece.ranges[0]) for piece in pieces], 1)
        for piece, part in zip(pieces, parts, strict=True):
            module = module_of(piece.name)
            weights = [piece.name, *(name for name in biases if module_of(name) == module)]
            self.tracer.record(module, part, weights, shares=piece.shape[0] // part.shape[1])
        self._module = module_of(module_of(pieces[0].name))
        self.block = cast(re.Match[str], _BLOCK.match(pieces[0].name))[0]
        return out

    def head_product(self, x: Tensor, matrices: Tensor) -> Tensor:
        out = self.inner.head_product(x, matrices)
        part = "queries" if matrices.stride(2) == 1 else "values"  # the latter's are transposed
        self.record_at(out, matrices, part=part, shares=self.ranks)
        return out

    def group_linear(self, x: Tensor, weight: Any) -> Tensor:
        out = self.inner.group_linear(x, weight)
        self.record_at(out, weight, shares=self.ranks)
        return out

    def activate(self, gate_up: Tensor, activation: Activation = SWIGLU) -> Tensor:
        out = self.inner.activate(gate_up, activation)
        self.tracer.record(f"{self._module}: activation", out, shares=self.ranks)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.inner.rms_norm(x, weight, eps)
        shares = 1
        if x.dim() == 3:  # it norms each of this rank's heads
            is_of_keys = module_of(self.names.of(weight)[0]).endswith("k_norm")
            shares = self.key_shares if is_of_keys else self.ranks
        self.record_at(out, weight, shares=shares)
        return out

    def add_rms_norm(
        self, x: Any, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        out, total = self.inner.add_rms_norm(x, residual, weight, eps)
        self.record_at(out, weight)
        return out, total

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = self.inner.layer_norm(x, weight, bias, eps)
        self.record_at(out, weight, bias)
        return out

    def hyper_connect(
        self, state: HiddenState, weights: HyperConnectionWeights
    ) -> tuple[Tensor, HiddenState]:
        """The kernel fuses the norm. So it runs once more without, to tell the two apart."""
        unnormed, _ = self.inner.hyper_connect(state, weights._replace(norm=None))
        x, joined = self.inner.hyper_connect(state, weights)
        names = self.names.of(weights.projection, weights.bias, weights.scales)
        name = names[0].removesuffix("_fn") if names else "hc_head"
        parts = [joined.residual.flatten(1), unnormed, joined.gates]
        value = torch.cat([part.float() for part in parts if part is not None], 1)
        self.tracer.record(name, value, names)
        self.record_at(x, weights.norm)
        return x, joined

    def store_keys(self, key: Tensor, layer: CompressedLayer, places: Places) -> None:
        self.inner.store_keys(key, layer, places)
        rows = places.tokens[:, OWN_PAGE] * layer.page + places.tokens[:, POSITION] % layer.page
        self.record_at(stored_keys(layer.keys, rows), layer.key_norm)

    def _new_entries(self, keys: KeyRows | None, ratio: int, places: Places) -> Tensor:
        """Return each group's entry in the row of its last token, and zeros in the others."""
        slots = places.tokens[:, POSITION] + 1
        ends_group = slots % ratio == 0
        entries = stored_keys(cast(KeyRows, keys), slots // ratio * ends_group)
        return entries.masked_fill(~ends_group[:, None].cpu(), 0)

    def _record_pooled(self, entries: Tensor, pooling: Pooling) -> None:
        names = self.names.of(pooling.norm, pooling.bias)
        self.tracer.record(module_of(module_of(names[0])), entries, names)

    def compress(self, layer: CompressedLayer, places: Places, latents: Tensor | None) -> None:
        self.inner.compress(layer, places, latents)
        ratio, keys, index_keys, *_ = cast(Entries, layer.entries)
        compression = cast(Compression, layer.compression)
        entries = self._new_entries(keys, ratio, places)
        if latents is not None:  # the next projection reads every row, also the unwritten ones
            latents.masked_fill_((places.tokens[:, POSITION, None] + 1) % ratio != 0, 0)
            entries = torch.cat([entries, latents.float().cpu()], 1)
        self._record_pooled(entries, compression.keys)
        if compression.indexer:
            self._record_pooled(self._new_entries(index_keys, ratio, places), compression.indexer)

    def store_index_keys(
        self, key: Tensor, norm: Tensor, layer: CompressedLayer, places: Places
    ) -> None:
        self.inner.store_index_keys(key, norm, layer, places)
        entries = cast(Entries, layer.entries)
        self.record_at(self._new_entries(entries.index_keys, entries.ratio, places), norm)

    def rotate_queries(
        self, q: Tensor, index_q: Tensor | None, layer: CompressedLayer, places: Places
    ) -> tuple[Tensor, Tensor | None]:
        q, index_q = self.inner.rotate_queries(q, index_q, layer, places)
        self.tracer.record(f"{self.block}: RoPE of queries", q, shares=self.ranks)
        if index_q is not None:
            self.tracer.record(f"{self.block}.indexer: RoPE", index_q)
        return q, index_q

    def choose_entries(
        self, q: Tensor, weights: Tensor, entries: Entries, selection: Selection, places: Places
    ) -> Entries:
        entries = self.inner.choose_entries(q, weights, entries, selection, places)
        counts = (places.tokens[:, POSITION] + 1) // entries.ratio
        chosen = first_choices(cast(Tensor, entries.chosen), counts)
        self.tracer.record(f"{self.block}.indexer: choice", chosen)
        return entries

    def attend_compressed(self, q: Tensor, layer: CompressedLayer, places: Places) -> Tensor:
        out = self.inner.attend_compressed(q, layer, places)
        self.record_attention(out, layer.sinks)
        return out

    def record_attention(self, out: Tensor, sinks: Tensor | None = None) -> None:
        self.tracer.record(f"{self.block}: attention", out, self.names.of(sinks), self.ranks)

    def add_memory(
        self, copies: Tensor, projected: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float
    ) -> Tensor:
        out = self.inner.add_memory(copies, projected, q_weight, k_weight, eps)
        self.record_at(out, q_weight, k_weight)
        return out

    def route(
        self,
        logits: Tensor,
        bias: Tensor | None,
        routing: Routing,
        hashed: HashRouting | None = None,
    ) -> Routes:
        weights, ids, ranked = self.inner.route(logits, bias, routing, hashed)
        names = self.names.of(bias, hashed.table if hashed else None)
        self.tracer.record(f"{self.block}: routing", torch.cat([ids.float(), weights], 1), names)
        self._top_k = routing.top_k
        return Routes(weights, ids, ranked)

    def expert_linear(
        self,
        x: Any,
        weight: Any,
        groups: Any,
        activation: Activation | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        out = self.inner.expert_linear(x, weight, groups, activation, bias)
        if self.sees_experts:
            self._record_picks(out, "gate and up" if activation else "down", weight, bias)
        return out

    def _record_picks(self, out: Tensor | list[Tensor], part: str, *weights: Any) -> None:
        """Record the routed picks, and then the shared ones. A trainer keeps the two in a list."""
        tokens = len(self.tracer.chunk)
        stacks = [out] if isinstance(out, Tensor) else out
        picks = torch.cat([stack.unflatten(0, (tokens, -1)) for stack in stacks], 1)
        kinds = {"experts": picks[:, : self._top_k], "shared_experts": picks[:, self._top_k :]}
        names = self.names.of(*weights)
        for kind, own in kinds.items():
            if own.shape[1]:
                module = f"{self.block}.{kind}"
                read = (name for name in names if name.startswith(f"{module}."))
                # With the picks last, the ranks' columns join as any other value's do.
                self.tracer.record(f"{module}: {part}", own.mT, read, self.ranks)
