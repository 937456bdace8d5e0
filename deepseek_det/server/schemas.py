"""The bodies, as /openapi.json describes them.

They validate nothing: `frontend/parsing.py` does that, for every route and for `Engine`. Routes other than /generate
do take their list of known fields from here.
"""

from typing import Any

from ..frontend import limits
from ..frontend.chat import ROLES
from ..frontend.parsing import GREEDY_BELOW, HOTTEST

Schema = dict[str, Any]

BOOLEAN, STRING, OBJECT = {"type": "boolean"}, {"type": "string"}, {"type": "object"}


def integer(least: int, most: int | None = None) -> Schema:
    return {"type": "integer", "minimum": least} | ({} if most is None else {"maximum": most})


def number(least: float, most: float) -> Schema:
    return {"type": "number", "minimum": least, "maximum": most}


def array(item: Schema, least: int = 0, most: int | None = None) -> Schema:
    return {"type": "array", "items": item, "minItems": least} | ({} if most is None else {"maxItems": most})


def either(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def fields(*required: str, **properties: Schema) -> Schema:
    """An optional field may also be null."""
    nullable = {key: item if key in required else either(item, {"type": "null"}) for key, item in properties.items()}
    return {"type": "object", "properties": nullable, "required": list(required)}


def _per_prompt(item: Schema) -> Schema:
    return either(item, array(item, 1, limits.ANSWERS))


_ERROR = fields("error", error=fields("message", message=STRING, type=STRING, code=integer(400, 599)))
_REFUSAL = {"description": "Refused; the message says why", "content": {"application/json": {"schema": _ERROR}}}


def taking(body: Schema, required: bool = True) -> Schema:
    """A route's `openapi_extra`."""
    content = {"application/json": {"schema": body}}
    return {"requestBody": {"required": required, "content": content}, "responses": {"4XX": _REFUSAL, "5XX": _REFUSAL}}


def asking(**query: Schema) -> Schema:
    parameters = [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()]
    return {"parameters": parameters, "responses": {"4XX": _REFUSAL, "5XX": _REFUSAL}}


_TEXT, _IDS = STRING | {"minLength": 1}, array(integer(0), 1)
_LISTED_IDS, _STOP = array(integer(0), 0, limits.LISTED_IDS), _TEXT | {"maxLength": limits.STOP_LENGTH}
_SEED, _RID = integer(-(2**63), 2**63 - 1), STRING | {"maxLength": limits.RID_LENGTH}
_TOP = integer(0, limits.TOP_LOGPROBS)

# Spelled the same on every route.
SHARED_SAMPLING = {
    "temperature": number(0, HOTTEST),
    "top_p": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    "top_k": either({"const": -1}, integer(1)),
    "min_p": number(0, 1),
    "frequency_penalty": number(-2, 2),
    "presence_penalty": number(-2, 2),
    "repetition_penalty": number(1e-6, 2),
    "logit_bias": OBJECT | {"propertyNames": {"pattern": "^[0-9]+$"}, "additionalProperties": number(-1e9, 1e9)},
    "stop": either(_STOP, array(_STOP, 0, limits.STOP_STRINGS)),
    "stop_token_ids": _LISTED_IDS,
    "ignore_eos": BOOLEAN,
    "no_stop_trim": BOOLEAN,
    "skip_special_tokens": BOOLEAN,
    "spaces_between_special_tokens": BOOLEAN,
    "n": integer(1, limits.SAMPLES),
}
SAMPLING = fields(max_new_tokens=integer(0), min_new_tokens=integer(0), sampling_seed=_SEED, **SHARED_SAMPLING)
GENERATE = fields(
    text=_per_prompt(_TEXT),
    input_ids=_per_prompt(_IDS),
    sampling_params=_per_prompt(SAMPLING | {"additionalProperties": False}),
    rid=_per_prompt(_RID),
    stream=BOOLEAN,
    return_logprob=_per_prompt(BOOLEAN),
    logprob_start_len=_per_prompt(integer(-1)),
    top_logprobs_num=_per_prompt(_TOP),
    token_ids_logprob=_per_prompt(_LISTED_IDS),
    logprob_temperature=_per_prompt(number(GREEDY_BELOW, HOTTEST)),
    return_text_in_logprobs=BOOLEAN,
    return_routed_experts=_per_prompt(BOOLEAN),
    routed_experts_start_len=_per_prompt(integer(0)),
) | {"examples": [{"text": "The capital of France is", "sampling_params": {"max_new_tokens": 8}}]}

STREAM_OPTIONS = fields(include_usage=BOOLEAN, continuous_usage_stats=BOOLEAN)
_OPENAI = SHARED_SAMPLING | {
    "model": STRING, "max_tokens": integer(0), "min_tokens": integer(0), "seed": _SEED, "rid": _RID, "stream": BOOLEAN,
    "stream_options": STREAM_OPTIONS, "response_format": fields("type", type={"const": "text"}),
}  # fmt: skip
COMPLETION = fields(
    "prompt", prompt=either(_per_prompt(_TEXT), _per_prompt(_IDS)), echo=BOOLEAN, logprobs=_TOP,
    best_of=integer(1, limits.SAMPLES), **_OPENAI,
)  # fmt: skip
_PART = fields("type", "text", type={"const": "text"}, text=STRING)
_MESSAGE = fields("role", role={"enum": list(ROLES)}, content=either(STRING, array(_PART)))
CHAT = fields(
    "messages", messages=array(_MESSAGE, 1, limits.MESSAGES), max_completion_tokens=integer(0), logprobs=BOOLEAN,
    top_logprobs=_TOP, chat_template_kwargs=OBJECT, continue_final_message=BOOLEAN, separate_reasoning=BOOLEAN,
    stream_reasoning=BOOLEAN, tool_choice={"enum": ["none", "auto"]}, parallel_tool_calls=BOOLEAN, **_OPENAI,
)  # fmt: skip

ABORT = fields(rid=STRING, abort_all=BOOLEAN)
TOKENIZE = fields("prompt", prompt=_per_prompt(STRING), add_special_tokens=BOOLEAN, model=STRING)
DETOKENIZE = fields("tokens", tokens=_per_prompt(array(integer(0))), skip_special_tokens=BOOLEAN, model=STRING)
UPDATE_WEIGHTS = fields(
    "model_path", model_path=_TEXT, load_format=STRING, weight_version=STRING, abort_all_requests=BOOLEAN,
    flush_cache=BOOLEAN,
)  # fmt: skip
PAUSE = fields(mode={"const": "abort"})
