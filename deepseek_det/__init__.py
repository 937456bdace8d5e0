"""A deterministic inference server for DeepSeek models. The names below are the package's whole public API."""

from .errors import EngineError, RequestError, StartupError
from .offline import Engine
from .version import __version__

__all__ = ["Engine", "EngineError", "RequestError", "StartupError", "__version__"]
