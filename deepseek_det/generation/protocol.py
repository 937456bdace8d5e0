"""What the bodies of all routes share: the rule for unknown keys, field types, and sampling.

The rules that depend on the model or on other fields are in `builder.py`.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

import msgspec
from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

from ..config.validation import (
    Document,
    Invalid,
    as_int,
    first_refusal,
    integer,
    number,
    shown,
    text,
)
from ..errors import RequestError, StartupError
from . import limits

Json = dict[str, Any]

HOTTEST = 1e6
SLICE = 2**14  # ids that are checked in one call, which holds the GIL
PLAIN_IDS = list[Annotated[int, msgspec.Meta(ge=0)]]

# These are for routers and for whoever keeps accounts, and ask nothing of the model.
LABELS = """model user metadata safety_identifier prompt_cache_key service_tier custom_labels
    log_metrics no_logs routing_key conversation_id external_trace_header
    received_time""".split()  # noqa: SIM905
# These switches of SGLang's, OpenAI's and vLLM's, and all `return_` keys, turn on something that
# this server never does, so false and 0 are obeyed. For any other key, false may ask for something.
ALWAYS_OFF = """background require_reasoning priority use_audio_in_video routed_experts_start_len
    store echo use_beam_search include_stop_str_in_output torch_empty_cache""".split()  # noqa: SIM905


def refusal(field: str, rule: str, value: object) -> RequestError:
    return RequestError(f"{field} {rule}; got {shown(value)}")


def _is_set(value: object, is_always_off: bool) -> bool:
    """Return whether a field asks for anything. Clients send unused ones as null or empty."""
    if isinstance(value, list):
        return any(item is not None and not (is_always_off and item is False) for item in value)
    if isinstance(value, str | dict) or (is_always_off and isinstance(value, int | float)):
        return bool(value)
    return value is not None


class Body(Document):
    """A request's object. An unknown key must be a label or unset, so no misspelling passes."""

    labels: ClassVar[list[str]] = []
    always_off: ClassVar[list[str]] = ALWAYS_OFF

    @classmethod
    def check_other_key(cls, key: Any, value: object) -> None:
        is_always_off = key in cls.always_off or str(key).startswith("return_")
        if key not in cls.labels and _is_set(value, is_always_off):
            raise Invalid("is not supported", key)

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = first_refusal(error)
            raise refusal(first.field, first.rule, first.value) from None


def listing(what: str, least: int = 0, most: int | None = None) -> BeforeValidator:
    """Take a list or a tuple, and check its length before any of its items."""

    def check(value: object) -> list[Any]:
        if not isinstance(value, list | tuple):
            raise Invalid(f"must be a list of {what}")
        if len(value) < least:
            raise Invalid(f"must be a list of {what}, and is empty")
        if most is not None and len(value) > most:
            raise Invalid(f"may have at most {most} {what}")
        is_plain = set(map(type, value)) == {int}  # long lists of ids pass at C's speed
        return list(value if is_plain else map(as_int, value))

    return BeforeValidator(check)


def _long_ids(most: int | None = None) -> WrapValidator:
    """Pass a valid list slice by slice. Any other value goes on to the field's slower rules."""

    def check(value: object, rules: Callable[[object], list[int]]) -> list[int]:
        if not isinstance(value, list) or not 0 < len(value) <= (most or len(value)):
            return rules(value)
        ids: list[int] = []
        try:
            for start in range(0, len(value), SLICE):
                ids += msgspec.convert(value[start : start + SLICE], PLAIN_IDS)
        except msgspec.ValidationError:
            return rules(value)
        return ids

    return WrapValidator(check)


def _one_or_more(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _biases_by_id(value: object) -> dict[str, object]:
    if not isinstance(value, Mapping):
        raise Invalid("must be an object")
    if len(value) > limits.LISTED_IDS:
        raise Invalid(f"may have at most {limits.LISTED_IDS} entries")
    biases = {str(key): 0 if bias is None else bias for key, bias in value.items()}
    if not all(key.isascii() and key.isdigit() and len(key) < 12 for key in biases):
        raise Invalid("must have token ids as its keys")
    return biases


_Ids = Annotated[list[Annotated[int, integer(0, exact=True)]], Field(fail_fast=True)]
_Stop = Annotated[str, text(limits.STOP_LENGTH, empty=False)]
Stops = Annotated[
    list[_Stop],
    listing("strings", most=limits.STOP_STRINGS),
    BeforeValidator(_one_or_more, json_schema_input_type=_Stop | list[_Stop]),
]
DecodedIds = Annotated[
    _Ids, listing("token ids", most=limits.TOKENIZED_IDS), _long_ids(limits.TOKENIZED_IDS)
]
PromptIds = Annotated[_Ids, listing("token ids", least=1), _long_ids()]
ListedIds = Annotated[_Ids, listing("token ids", most=limits.LISTED_IDS)]
Text = Annotated[str, text()]
PromptText = Annotated[str, text(empty=False)]
GrammarText = Annotated[str, text(limits.GRAMMAR_LENGTH)]
TokenCount = Annotated[int, integer(0, 2**31)]
Seed = Annotated[int, integer(-(2**63), 2**63 - 1)]
Rid = Annotated[str, text(limits.RID_LENGTH)]
CacheSalt = Annotated[str, text(limits.SALT_LENGTH)]
TopLogprobs = Annotated[int, integer(0, limits.TOP_LOGPROBS)]


class Sampling(Body):
    """The sampling parameters. A route's subclass has aliases for its own spellings."""

    place: ClassVar[str] = ""  # the path to these fields in the route's body

    max_new_tokens: TokenCount | None = 128  # None runs to the limit
    min_new_tokens: TokenCount = 0
    sampling_seed: Seed | None = None
    temperature: Annotated[float, number(0, HOTTEST)] = 1.0
    top_p: Annotated[float, number(0, 1, above=True)] = 1.0
    top_k: Annotated[int, integer(-1, 2**63)] = -1  # 0 is off too, as in transformers
    min_p: Annotated[float, number(0, 1)] = 0.0
    frequency_penalty: Annotated[float, number(-2, 2)] = 0.0
    presence_penalty: Annotated[float, number(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, number(1e-6, 2)] = 1.0
    logit_bias: Annotated[
        dict[str, Annotated[float, number(-1e9, 1e9)]], BeforeValidator(_biases_by_id)
    ] = Field(default_factory=dict)
    stop: Stops = Field(default_factory=list)
    stop_token_ids: ListedIds = Field(default_factory=list)
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    # As in SGLang, it has no effect on a tokenizer.json.
    spaces_between_special_tokens: bool = True
    n: Annotated[int, integer(1, limits.SAMPLES)] = 1
    sample_index: Annotated[int | None, integer(0, limits.SAMPLE_INDEX)] = None  # of the first

    def spelling(self, name: str) -> str:
        """Return the route's name for a field."""
        field = type(self).model_fields.get(name)
        return (field and field.alias) or name

    def path(self, name: str) -> str:
        return self.place + self.spelling(name)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        unset = defaults.keys() - self.model_fields_set
        return self.model_copy(update={name: defaults[name] for name in unset})


def sampling_defaults(values: Mapping[str, Any], source: str) -> Json:
    """Check default sampling parameters at the start, so that no request is refused for them."""
    try:
        defaults = Sampling.read(values).model_dump(exclude_unset=True)
    except RequestError as error:
        raise StartupError(f"{source}: {error}") from None
    if "n" in defaults:
        raise StartupError(f"{source}: n can be set only by a request")
    return defaults
