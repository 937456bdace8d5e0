"""The types of a request's line. Whether its values are right is for `replay.py` to say."""

from typing import Any

from pydantic import model_validator

from ...config.validation import Document, Invalid
from .lines import LOGPROB_FIELDS


class RequestForm(Document):
    meaningful_nulls = ("text", "input_ids", "messages")

    text: str = ""
    input_ids: list[int] = []
    sampling_params: dict[Any, Any] = {}
    messages: list[dict[Any, Any]] = []

    @model_validator(mode="before")
    @classmethod
    def _has_one_prompt(cls, values: Any) -> Any:
        keys = values.keys() - set(LOGPROB_FIELDS) if isinstance(values, dict) else set()
        forms = ({"text", "sampling_params"}, {"input_ids", "sampling_params"})
        is_chat = "messages" in keys and keys.isdisjoint({"text", "input_ids", "sampling_params"})
        if not is_chat and (keys not in forms or values["sampling_params"] is None):
            raise Invalid("must be a chat, or hold only sampling_params and text or input_ids")
        return values


class _Answer(Document):
    meaningful_nulls = ("text",)

    output_ids: list[int]
    logprobs: list[float | None]
    finish_reason: dict[Any, Any]
    text: str = ""
    input_token_logprobs: list[list[float | None]] = []


class LineForm(Document):
    index: int
    prompt_ids: list[int]
    request: RequestForm
    answers: list[_Answer]
    llguidance: str = ""
    spans_update: bool = False
