"""A deterministic inference server for DeepSeek models. These names are its whole public API."""

from typing import TYPE_CHECKING, Any

from .errors import EngineError, RequestError, StartupError
from .version import __version__

if TYPE_CHECKING:
    from .client.engine import Engine
    from .tracing.locating import locate

__all__ = ["Engine", "EngineError", "RequestError", "StartupError", "__version__", "locate"]


def __getattr__(name: str) -> Any:
    """The patches use this package's layers, and should not pay for its front end."""
    if name == "locate":
        from .tracing.locating import locate

        return locate
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .client.engine import Engine

    return Engine
