"""How Anthropic's API words a refusal, ends a stream and sends a key."""

from ...errors import ContextOverflow
from ...generation.protocol import Json
from ..replies import Dialect, Failure

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def _error(failure: Failure) -> Json:
    message = failure.message
    if isinstance(overflow := failure.cause, ContextOverflow):
        # Claude Code compacts its history on these words, and reads the two numbers.
        counts = f"{overflow.tokens} tokens > {overflow.most} maximum; " if overflow.tokens else ""
        message = f"prompt is too long: {counts}{message}"
    kind = "invalid_request_error" if failure.status < 500 else "api_error"
    error = {"type": _TYPES.get(failure.status, kind), "message": message}
    return {"type": "error", "error": error}


ANTHROPIC = Dialect(_error, stream_end=b"", key_header=b"x-api-key")
