"""The operations that only DeepSeek-V4 has. Both modes use the same ones."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from deepseek_det_kernels.compressed_format import CompressedLayer, Places, StreamGate
from deepseek_det_kernels.formats import Operands, Streams
from deepseek_det_kernels.mxfp4_format import Mxfp4Weight

from .signatures import Groups


@dataclass(frozen=True, kw_only=True)
class V4Ops:
    """The Triton kernel of the same name documents each operation."""

    read_streams: Callable[[Streams, StreamGate], tuple[Tensor, Streams]]
    clamped_silu_mul: Callable[[Tensor, float], Tensor]
    fp4_expert_linear: Callable[[Tensor, Mxfp4Weight, Groups, float | None], Tensor]
    store_keys: Callable[[Tensor, CompressedLayer, Places], None]
    compress: Callable[[CompressedLayer, Places], None]
    keep_inputs: Callable[[CompressedLayer, Places], None]
    rotate_queries: Callable[[Tensor, CompressedLayer, Places], tuple[Tensor, Tensor | None]]
    choose_entries: Callable[[Tensor, CompressedLayer, Places], Tensor]
    attend: Callable[[Operands, CompressedLayer, Places, Tensor | None], Tensor]


def triton_v4_ops() -> V4Ops:
    from deepseek_det_kernels import streams
    from deepseek_det_kernels.compressed import attention, compressor, indexer, queries
    from deepseek_det_kernels.moe import clamped_experts

    return V4Ops(
        read_streams=streams.read_streams,
        clamped_silu_mul=clamped_experts.clamped_silu_mul,
        fp4_expert_linear=clamped_experts.fp4_expert_linear,
        store_keys=compressor.store_keys,
        compress=compressor.compress,
        keep_inputs=compressor.keep_inputs,
        rotate_queries=queries.rotate_queries,
        choose_entries=indexer.choose_entries,
        attend=attention.attend,
    )


def cpu_v4_ops() -> V4Ops:
    from deepseek_det_kernels.cpu import clamped_experts, compressed_attention, compressor, streams

    return V4Ops(
        read_streams=streams.read_streams,
        clamped_silu_mul=clamped_experts.clamped_silu_mul,
        fp4_expert_linear=clamped_experts.fp4_expert_linear,
        store_keys=compressor.store_keys,
        compress=compressor.compress,
        keep_inputs=compressor.keep_inputs,
        rotate_queries=compressed_attention.rotate_queries,
        choose_entries=compressed_attention.choose_entries,
        attend=compressed_attention.attend,
    )
