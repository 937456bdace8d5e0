"""Backends by name. Each is imported only when chosen, since each needs its own library."""

from ..config.server_args import BackendName
from .backend import Backend


def backend_class(name: BackendName) -> type[Backend]:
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
