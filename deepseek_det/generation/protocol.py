"""The body of /generate, which `Engine.generate` takes too, and the rules of each field.

The rules that depend on the model or on other fields are in `parsing.py`.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator

from ..config.server_args import ServerArgs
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
from ..sampling.params import GREEDY_BELOW
from . import limits

HOTTEST = 1e6
SLICE = 2**14  # ids that are checked in one call, which holds the GIL

UNSUPPORTED_SAMPLING_KEYS = ["stop_regex", "custom_params", "stream_interval"]
UNSUPPORTED_KEYS = """input_embeds lora_path lora_id image_data video_data audio_data
    return_hidden_states return_entropy return_bytes custom_logit_processor session_params priority
    extra_key background session_id watermark token_ids_logprob_rows
    sampling_logprobs_mode require_reasoning max_thinking_tokens positional_embed_overrides
    bidir_prefix_len multi_item_delimiter_indices token_indices_to_pool bootstrap_host
    bootstrap_port bootstrap_room""".split()  # noqa: SIM905
# These are for routers and for whoever keeps accounts, and ask nothing of the model.
LABELS = """model user metadata safety_identifier prompt_cache_key service_tier custom_labels
    log_metrics no_logs routing_key conversation_id external_trace_header
    received_time""".split()  # noqa: SIM905
# SGLang's, OpenAI's and vLLM's switches for what this server never does, so false or 0 is obeyed.
# So it is of every `return_` key. Of any other key, they may ask for something.
ALWAYS_OFF = """background require_reasoning priority use_audio_in_video routed_experts_start_len
    store echo use_beam_search include_stop_str_in_output torch_empty_cache""".split()  # noqa: SIM905
OPENAI_SPELLINGS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}


@dataclass(frozen=True)
class FieldNames:
    """How a refusal calls fields: by the user's words, where a route has translated them."""

    prefix: str = ""  # which prompt of a batch
    renamed: Mapping[str, str] = field(default_factory=dict)

    def of(self, path: str) -> str:
        """A part that is renamed to nothing is left out."""
        parts = [part.partition("[") for part in path.split(".")]
        own = [self.renamed.get(name, name) + bracket + rest for name, bracket, rest in parts]
        return self.prefix + ".".join(filter(None, own))

    def refuse(self, path: str, rule: str, value: object) -> RequestError:
        return RequestError(f"{self.of(path)} {rule}; got {shown(value)}")


OWN_NAMES = FieldNames()


def _is_set(value: object, is_always_off: bool) -> bool:
    """Clients spell out unused fields: as null or empty, or with a null for each prompt."""
    if isinstance(value, list):
        return any(item is not None and not (is_always_off and item is False) for item in value)
    if isinstance(value, str | dict) or (is_always_off and isinstance(value, int | float)):
        return bool(value)
    return value is not None


class Body(Document):
    """SGLang drops other keys. Here they must be labels or unset, so that no misspelling passes."""

    labels: ClassVar[list[str]] = []
    always_off: ClassVar[list[str]] = ALWAYS_OFF

    @classmethod
    def check_other_key(cls, key: Any, value: object) -> None:
        is_always_off = key in cls.always_off or str(key).startswith("return_")
        if key not in cls.labels and _is_set(value, is_always_off):
            raise Invalid("is not supported", key)

    @classmethod
    def read(cls, values: Mapping[str, Any], names: FieldNames = OWN_NAMES) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            refusal = first_refusal(error)
            raise names.refuse(refusal.field, refusal.rule, refusal.value) from None


def listing(what: str, least: int = 0, most: int | None = None) -> BeforeValidator:
    """A list or tuple. Its length is checked before any of its items."""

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
    """Passes a long, valid list slice by slice. Any other value goes on to the field's rules."""

    def check(value: object, rules: Callable[[object], list[int]]) -> list[int]:
        if not isinstance(value, list) or not SLICE < len(value) <= (most or len(value)):
            return rules(value)
        ids: list[int] = []
        for start in range(0, len(value), SLICE):
            part = value[start : start + SLICE]
            if set(map(type, part)) != {int} or min(part) < 0:
                return rules(value)
            ids += part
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
DecodedIds = Annotated[
    _Ids, listing("token ids", most=limits.TOKENIZED_IDS), _long_ids(limits.TOKENIZED_IDS)
]
PromptIds = Annotated[_Ids, listing("token ids", least=1), _long_ids()]
ListedIds = Annotated[_Ids, listing("token ids", most=limits.LISTED_IDS)]
PromptText = Annotated[str, text(empty=False)]
GrammarText = Annotated[str, text(limits.GRAMMAR_LENGTH)]
TokenCount = Annotated[int, integer(0, 2**31)]
Seed = Annotated[int, integer(-(2**63), 2**63 - 1)]
Rid = Annotated[str, text(limits.RID_LENGTH)]
CacheSalt = Annotated[str, text(limits.SALT_LENGTH)]
TopLogprobs = Annotated[int, integer(0, limits.TOP_LOGPROBS)]


class SharedSampling(Body):
    """Spelt the same on every route."""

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
    stop: Annotated[
        list[_Stop],
        listing("strings", most=limits.STOP_STRINGS),
        BeforeValidator(_one_or_more, json_schema_input_type=_Stop | list[_Stop]),
    ] = Field(default_factory=list)
    stop_token_ids: ListedIds = Field(default_factory=list)
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    # As in SGLang, it has no effect on a tokenizer.json.
    spaces_between_special_tokens: bool = True
    n: Annotated[int, integer(1, limits.SAMPLES)] = 1
    sample_index: Annotated[int | None, integer(0, limits.SAMPLE_INDEX)] = None  # of the first


class GenerateSampling(SharedSampling):
    meaningful_nulls = ("max_new_tokens",)

    max_new_tokens: TokenCount | None = 128  # null runs to the limit
    min_new_tokens: TokenCount = 0
    sampling_seed: Seed | None = None
    json_schema: GrammarText = ""
    regex: GrammarText = ""
    ebnf: GrammarText = ""
    structural_tag: GrammarText = ""
    grammar_start_ids: ListedIds = Field(default_factory=list)

    @classmethod
    def check_other_key(cls, key: Any, value: object) -> None:
        if key not in UNSUPPORTED_SAMPLING_KEYS:
            raise Invalid(f"has the unknown key {shown(key)}")
        super().check_other_key(key, value)


class GenerateRequest(Body):
    """One prompt's. In a batch, a field of PER_PROMPT may be a list with an entry for each."""

    labels = LABELS

    text: PromptText | None = None
    input_ids: PromptIds | None = None
    sampling_params: GenerateSampling = Field(default_factory=GenerateSampling)
    rid: Rid | None = None
    cache_salt: CacheSalt = ""
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, integer(-1)] = -1
    top_logprobs_num: TopLogprobs = 0
    token_ids_logprob: ListedIds = Field(default_factory=list)
    logprob_temperature: Annotated[float | None, number(GREEDY_BELOW, HOTTEST)] = None
    return_text_in_logprobs: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: Annotated[int, integer(0)] = 0

    @classmethod
    def check_other_key(cls, key: Any, value: object) -> None:
        ours = OPENAI_SPELLINGS.get(key, key)
        if value is not None and (ours in SAMPLING_KEYS or ours in UNSUPPORTED_SAMPLING_KEYS):
            spelling = "" if ours == key else f", as {ours}"
            raise Invalid(f"belongs in sampling_params{spelling}", key)
        super().check_other_key(key, value)


KEYS = set(GenerateRequest.model_fields)
SAMPLING_KEYS = set(GenerateSampling.model_fields)
PER_PROMPT = KEYS - {"stream", "return_text_in_logprobs"}
OPTIONS = KEYS - {"text", "input_ids"} | set(UNSUPPORTED_KEYS)  # of `Engine.generate`


def preferred_sampling(args: ServerArgs) -> dict[str, Any]:
    """Return --preferred-sampling-params, checked as a request's would be."""
    values = json.loads(args.preferred_sampling_params or "{}")
    names = FieldNames("--preferred-sampling-params: ")
    try:
        given = GenerateSampling.read(values, names).model_dump(exclude_unset=True)
    except RequestError as error:
        raise StartupError(str(error)) from None
    # These change the form of a reply, or would clash with a request's own grammar.
    for name in ("n", "json_schema", "regex", "ebnf", "structural_tag", "grammar_start_ids"):
        if name in given:
            raise StartupError(f"{names.of(name)} can be set only by a request")
    return given
