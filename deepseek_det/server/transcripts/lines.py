"""Requests and answers, as a transcript's lines hold them."""

import json
import math
from functools import cache
from importlib import metadata

from ...generation.origin import Origin
from ...generation.request_output import RequestOutput
from ...scheduler.request import Request
from ..protocol import ChatRequest
from .header import Json

# With any of these, the client gets log-probs besides those of the answer's own tokens, or others.
LOGPROB_FIELDS = (
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
    "logprob_temperature",
)
TABLES = (
    "input_token_logprobs",
    "input_top_logprobs",
    "input_token_ids_logprobs",
    "output_top_logprobs",
    "output_token_ids_logprobs",
)
# How a reply is sent changes no answer.
_DELIVERY = {"model", "rid", "stream", "stream_options", "stream_reasoning", "return_token_ids"}
CHAT_FIELDS = ChatRequest.model_fields.keys() - _DELIVERY - {"cache_salt"}

encoder = json.JSONEncoder(separators=(",", ":"))


def encode(value: Json) -> bytes:
    """One line, in ASCII. A float's shortest decimal form gives back every bit."""
    return encoder.encode(value).encode() + b"\n"


@cache
def llguidance_version() -> str:
    return metadata.version("llguidance")


def request_json(request: Request, origin: Origin, samples: int = 1) -> Json:
    """A chat, or a body for /generate, that asks for `samples` answers from this one on.

    It spells out the seed, and the limit, which could otherwise follow the size of the KV pool.
    """
    params = request.params
    body = origin.body
    if origin.chat is None:
        settings = body.sampling_params.model_dump(exclude_unset=True)
        settings["max_new_tokens"] = params.max_new_tokens
        settings["sampling_seed"] = params.seed
    else:
        names = CHAT_FIELDS - {"max_completion_tokens"}
        settings = {name: value for name, value in origin.chat.items() if name in names}
        settings["max_tokens"] = params.max_new_tokens
        settings["seed"] = params.seed
    settings["n"] = samples if samples > 1 else None
    settings["sample_index"] = params.sample_index or None
    settings = {name: value for name, value in settings.items() if value is not None}
    if origin.chat is not None:
        return settings
    prompt = {"input_ids": request.prompt} if body.text is None else {"text": body.text}
    asked = set(LOGPROB_FIELDS) if body.return_logprob else set()
    scores = body.model_dump(include=asked, exclude_defaults=True)
    return {**prompt, "sampling_params": settings, **scores}


def grammar_json(request: Request) -> Json:
    """Another version of the library may allow other tokens."""
    return {"llguidance": llguidance_version()} if request.params.grammar else {}


def _tables(output: RequestOutput) -> Json:
    params = output.request.params
    if params.logprob_start < 0 and not params.top_logprobs and not params.chosen_token_ids:
        return {}
    meta = output.as_dict()["meta_info"]

    def pairs(entries: list[list[object]] | None) -> object:
        return entries and [entry[:2] for entry in entries]

    return {
        name: pairs(meta[name]) if name == "input_token_logprobs" else list(map(pairs, meta[name]))
        for name in TABLES
        if meta.get(name)
    }


def answer_json(output: RequestOutput, logprobs: Json, has_text: bool) -> Json:
    """Leaves out all that follows the load, such as times and cache hits."""
    finish = output.finish_reason or {}
    return {
        **({"text": output.text} if has_text else {}),
        "output_ids": output.token_ids,
        **logprobs,
        "finish_reason": {
            key: finish[key] for key in ("type", "matched", "length") if key in finish
        },
        # An abort may come before the whole prompt is scored.
        **({} if finish.get("type") == "abort" else _tables(output)),
    }


def full_answer(output: RequestOutput, has_text: bool) -> Json:
    """Of an output that holds its log-probs. JSON has no infinity, so that is null."""
    values = [entry.logprob for entry in output.output_logprobs]
    logprobs = [None if value == -math.inf else value for value in values]
    return answer_json(output, {"logprobs": logprobs}, has_text)
