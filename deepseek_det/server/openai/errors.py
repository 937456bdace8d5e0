"""How OpenAI's API words a refusal and ends a stream. SGLang's routes do as it does."""

from ...errors import ContextOverflow
from ...generation.protocol import Json
from ..replies import Dialect, Failure


def _error(failure: Failure) -> Json:
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    error = {"message": failure.message, "type": kind, "param": None, "code": failure.status}
    if isinstance(failure.cause, ContextOverflow):
        # Agents compact their history on this code, and LiteLLM goes by these words.
        limit = f"This model's maximum context length is {failure.cause.most} tokens"
        error |= {"message": f"{failure.message}. {limit}", "code": "context_length_exceeded"}
    return {"error": error}


OPENAI = Dialect(_error, stream_end=b"data: [DONE]\n\n")
