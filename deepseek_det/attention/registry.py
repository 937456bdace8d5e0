"""Backends by name. Each is imported only when chosen, since each needs its own library."""

import torch

from ..config.model_config import AttentionConfig, CompressedAttentionConfig
from ..config.server_args import BackendName, ResolvedArgs
from ..layers.ops import Ops
from .backend import Backend
from .sparse import SparseBackend


def backend_class(name: BackendName, is_emulated: bool = False) -> type[Backend]:
    if is_emulated:
        from .emulated_backend import EmulatedFa3, EmulatedTriton

        return EmulatedFa3 if name == "fa3" else EmulatedTriton
    if name == "triton":
        from .triton_backend import TritonBackend

        return TritonBackend
    if name == "fa3":
        from .fa3_backend import Fa3Backend

        return Fa3Backend
    if name == "flashinfer":
        from .flashinfer_backend import FlashInferBackend

        return FlashInferBackend
    from .torch_backend import TorchBackend

    return TorchBackend


def make_backend(
    args: ResolvedArgs,
    shape: AttentionConfig,
    table: torch.Tensor,
    dtype: torch.dtype,
    ops: Ops,
    graph_tokens: int,
) -> Backend | None:
    """Compressed attention has no backend: its layers call their kernels themselves."""
    if isinstance(shape, CompressedAttentionConfig):
        return None
    kind = backend_class(args.attention_backend, args.emulate_hopper)
    backend = kind(shape, table, dtype, args.enable_deterministic_inference)
    return SparseBackend(backend, ops.choose_keys, graph_tokens) if shape.indexer else backend
