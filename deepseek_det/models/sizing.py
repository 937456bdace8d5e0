"""Which layouts a model allows, and what a rank then holds. Only the config is read."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch

from deepseek_det_kernels.weight_formats import Weight, map_tensors, tensors_of

from ..config.model_config import ModelConfig
from ..distributed.layout import Layout
from ..errors import StartupError
from ..layers.cache_spec import CacheSpec
from ..layers.decoder import Decoder, weights_in
from ..layers.mlp import ExpertMlp
from ..weights.formats import Piece, WeightFormat
from ..weights.table import Matrices, WeightTable
from .families import build_decoder, build_drafter, random_source

META = torch.device("meta")


class RankSize(NamedTuple):
    weight_bytes: int
    pools: list[list[CacheSpec]]  # the served model's layers, and then any drafter's
    host_bytes: int  # of the tables that a machine's ranks share


@dataclass
class _CountingTable(WeightTable):
    """Lays out only one matrix of a stack: a large model has tens of thousands."""

    weight_bytes: int = 0

    def allocate(self, pieces: Sequence[Piece], format: WeightFormat) -> Weight:
        weight, _ = format.allocate(pieces, self.device)
        self.weight_bytes += sum(tensor.nbytes for tensor in tensors_of(weight))
        return weight

    def stack(self, matrices: Matrices, format: WeightFormat) -> Weight:
        before = self.weight_bytes
        first = self.allocate(matrices[0], format)
        self.weight_bytes += (self.weight_bytes - before) * (len(matrices) - 1)
        return map_tensors(first, lambda tensor: tensor.expand(len(matrices), *tensor.shape))

    def leave_out(self, matrices: Matrices, format: WeightFormat) -> None:
        pass


def rank_size(
    config: ModelConfig,
    layout: Layout,
    dtype: torch.dtype = torch.bfloat16,
    fp8: bool = False,
    with_drafter: bool = False,
    routed_experts: bool = False,
) -> RankSize:
    """Laying out a shard is what finds each dimension that a size must divide."""
    if layout.ep > 1 and not config.experts:
        raise StartupError(f"--ep-size {layout.ep}: this model has no experts")
    table = _CountingTable(dtype, META, layout.attention(0), expert_shard=layout.experts(0))
    if fp8:
        table.stays_fp8 = random_source(META, config).is_fp8
    decoder = build_decoder(config, table)
    pools = [[layer.cache_spec(dtype, routed_experts) for layer in decoder.layers]]
    if with_drafter:
        _, drafter = build_drafter(config, table, decoder)
        pools.append([layer.cache_spec(dtype) for layer in drafter.layers])
    on_host = table.host_memory.total_bytes
    return RankSize(table.weight_bytes - on_host, pools, on_host)


def active_parameters(decoder: Decoder) -> int:
    """The weights that one token meets, which is about how many multiply-adds it takes."""

    def count(part: object) -> int:
        return sum(weight.shape.numel() for weight in weights_in(part))

    total = count((decoder.layers, decoder.head))
    for layer in decoder.layers:
        if isinstance(mlp := layer.mlp, ExpertMlp):
            unpicked = len(mlp.router) - mlp.routing.top_k
            total -= count(mlp.experts) // mlp.experts.down.shape[0] * unpicked
    return total


def divisors(number: int) -> list[int]:
    return [factor for factor in range(1, number + 1) if number % factor == 0]


def _neighbours(layout: Layout, machines: int) -> Iterator[Layout]:
    """Never with more ranks, and with fewer only when no split of these will do."""

    def distance(other: Layout) -> float:
        return abs(math.log(other.dp / layout.dp)) + abs(math.log(other.ep / layout.ep))

    for tp in range(layout.tp, 0, -1):
        if tp % machines == 0:
            splits = [Layout(tp, dp, ep) for dp in divisors(tp) for ep in divisors(tp)]
            yield from sorted(splits, key=distance)


def _advice(config: ModelConfig, layout: Layout, machines: int) -> str:
    for other in _neighbours(layout, machines):
        with suppress(StartupError):
            rank_size(config, other)
            return f"; the nearest layout that runs is {other}"
    return ""


def check_layout(config: ModelConfig, layout: Layout, machines: int, dp_attention: bool) -> None:
    if layout.dp > 1 and not dp_attention:
        # Sizes that suit DP attention more likely lack its flag than ask for tp × dp ranks.
        wanted = layout._replace(tp=layout.tp * layout.dp) if layout.tp % layout.dp else layout
        raise StartupError(
            f"--dp-size {layout.dp} without --enable-dp-attention asks for whole replicas, which "
            f"are servers of their own behind sglang-router{_advice(config, wanted, machines)}"
        )
    try:
        rank_size(config, layout)
    except StartupError as error:
        wanted = layout._replace(tp=max(layout))  # `--dp-size 8` alone surely means eight ranks
        raise StartupError(f"{error}{_advice(config, wanted, machines)}") from None
