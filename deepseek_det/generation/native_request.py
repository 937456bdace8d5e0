"""Reads the body of /generate, which `Engine.generate` takes too."""

import uuid
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field

from ..config.validation import Invalid, integer, number, shown
from ..errors import RequestError
from ..sampling.params import GREEDY_BELOW
from . import limits
from .builder import RequestBuilder, Totals, naming_prompt
from .generation import Generation, Grammar, Reports, Sample
from .grammars import GRAMMAR_FIELDS, read_grammar
from .protocol import (
    HOTTEST,
    LABELS,
    Body,
    CacheSalt,
    GrammarText,
    Json,
    ListedIds,
    PromptIds,
    PromptText,
    Rid,
    Sampling,
    TopLogprobs,
    refusal,
)

UNSUPPORTED_SAMPLING_KEYS = ["stop_regex", "custom_params", "stream_interval"]
UNSUPPORTED_KEYS = """input_embeds lora_path lora_id image_data video_data audio_data
    return_hidden_states return_entropy return_bytes custom_logit_processor session_params priority
    extra_key background session_id watermark token_ids_logprob_rows sampling_logprobs_mode
    require_reasoning max_thinking_tokens positional_embed_overrides bidir_prefix_len
    multi_item_delimiter_indices token_indices_to_pool bootstrap_host bootstrap_port
    bootstrap_room""".split()  # noqa: SIM905
OPENAI_SPELLINGS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}


class GenerateSampling(Sampling):
    place = "sampling_params."
    meaningful_nulls = ("max_new_tokens",)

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

    def grammar(self, builder: RequestBuilder) -> Grammar | None:
        kinds = [kind for kind in GRAMMAR_FIELDS if getattr(self, kind)]
        if not kinds:
            return None
        if len(kinds) > 1:
            raise RequestError(f"give only one of {' and '.join(map(self.path, kinds))}")
        field = self.path(kinds[0])
        tokenizer = builder.tokenizer_for(field)
        grammar = read_grammar(kinds[0], getattr(self, kinds[0]), field, tokenizer)
        return grammar._replace(start_ids=self.grammar_start_ids)


class GenerateRequest(Body):
    """The fields of one prompt. In a batch, most may be a list with an entry for each prompt."""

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

    def generation(self, builder: RequestBuilder) -> Generation:
        return Generation(
            prompt=self.text or self.input_ids or [],
            prompt_field="text" if self.text else "input_ids",
            sampling=self.sampling_params,
            rid=uuid.uuid4().hex if self.rid is None else self.rid,
            stream=self.stream,
            cache_salt=self.cache_salt,
            grammar=self.sampling_params.grammar(builder),
            reports=Reports(
                logprobs=self.return_logprob,
                logprob_start=self.logprob_start_len,
                top_logprobs=self.top_logprobs_num,
                chosen_ids=self.token_ids_logprob,
                logprob_temperature=self.logprob_temperature,
                token_texts=self.return_text_in_logprobs,
                routed_experts=self.return_routed_experts,
                routed_experts_start=self.routed_experts_start_len,
            ),
        )


KEYS = set(GenerateRequest.model_fields)
SAMPLING_KEYS = set(GenerateSampling.model_fields)
PER_PROMPT = KEYS - {"stream", "return_text_in_logprobs"}
OPTIONS = KEYS - {"text", "input_ids"} | set(UNSUPPORTED_KEYS)  # of `Engine.generate`


def is_nested(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], list | tuple)


def is_batch(body: Mapping[str, Any]) -> bool:
    texts = body.get("text")
    return is_nested(body.get("input_ids")) or (isinstance(texts, list | tuple) and bool(texts))


def _has_an_entry_per_prompt(key: str, value: object) -> bool:
    if key not in PER_PROMPT or not isinstance(value, list):
        return False
    return key != "token_ids_logprob" or any(isinstance(item, list) for item in value)


def _batch(body: Json, key: str, builder: RequestBuilder) -> Iterator[Generation]:
    count = len(body[key])
    if count > limits.ANSWERS:
        raise RequestError(f"{key} may have at most {limits.ANSWERS} prompts; got {count}")
    lists = {name: value for name, value in body.items() if _has_an_entry_per_prompt(name, value)}
    lists[key] = body[key]
    for name, values in lists.items():
        if len(values) != count:
            raise refusal(name, f"must have one entry for each of the {count} prompts", values)
    least = Totals()  # a field that the prompts share is checked again for each, so stop early
    for index in range(count):
        own = body | {name: values[index] for name, values in lists.items()}
        if isinstance(body.get("rid"), str):
            own["rid"] = f"{body['rid']}_{index}"
        with naming_prompt(index, is_batch=True):
            if own[key] is None:
                raise refusal(key, "is empty", None)
            generation = GenerateRequest.read(own).generation(builder)
        if index == 0 and len(lists) == 1:
            Totals().add(generation, 0, 0, times=count)
        least.add(generation, 0 if key == "text" else len(generation.prompt), 0)
        yield generation


def generate_samples(builder: RequestBuilder, body: Mapping[str, Any]) -> list[Sample]:
    if others := {name: body[name] for name in body if name not in KEYS}:
        GenerateRequest.read(others)  # once, not for each prompt
    fields = {name: body[name] for name in body if name in KEYS}
    if (fields.get("text") is None) == (fields.get("input_ids") is None):
        raise RequestError("give either text or input_ids")
    if not is_batch(fields):
        return builder.samples([GenerateRequest.read(fields).generation(builder)])
    key = "input_ids" if fields.get("text") is None else "text"
    return builder.samples(list(_batch(fields, key, builder)), is_batch=True)
