"""POST /v1/completions."""

from typing import Annotated, Any, NamedTuple

from pydantic import Field, PlainValidator

from ...chat.chat import Chat
from ...chat.tools import schema_rule
from ...config.validation import Invalid, integer
from ...generation import limits
from ...generation.builder import RequestBuilder, naming_prompt
from ...generation.generation import Generation, Grammar, Reports, Sample
from ...generation.native_request import is_nested
from ...generation.protocol import (
    Body,
    Json,
    PromptIds,
    PromptText,
    TokenCount,
    TopLogprobs,
    refusal,
)
from ...generation.request_output import Update
from ...sampling.params import TokenLogprobs
from ...tokenizer.detokenizer import Detokenizer
from .choices import ChoicesRenderer, ChoicesRequest, finite


class _TextPrompt(Body):
    prompt: PromptText


class _IdsPrompt(Body):
    prompt: PromptIds


def _prompts(value: object) -> object:
    if not isinstance(value, str | list):
        raise Invalid("must be a text, a list of token ids, or a list of either")
    return value  # each prompt is checked later, so that a refusal can name it


_Prompts = PromptText | list[PromptText] | PromptIds | list[PromptIds]


class CompletionRequest(ChoicesRequest):
    max_new_tokens: TokenCount | None = Field(16, alias="max_tokens")
    prompt: Annotated[Any, PlainValidator(_prompts, json_schema_input_type=_Prompts)]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    best_of: Annotated[int, integer(1, limits.SAMPLES)] = 1

    def samples(self, builder: RequestBuilder, rid: str) -> list[Sample]:
        if self.best_of not in (1, self.n):
            raise refusal("best_of", "must be 1 or n", self.best_of)
        is_texts = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str)
        is_batch = bool(is_texts) or is_nested(self.prompt)
        prompts = self.prompt if is_batch else [self.prompt]
        if len(prompts) > limits.ANSWERS:
            raise refusal("prompt", f"may have at most {limits.ANSWERS} prompts", len(prompts))
        grammar = None
        if self.response_format and (schema := self.response_format.enforced) is not None:
            grammar = Grammar(f"start: {schema_rule(schema, 'response_format')}", "response_format")
        reports = Reports(
            logprobs=self.logprobs is not None,
            logprob_start=0 if self.echo else -1,
            top_logprobs=self.logprobs or 0,
            top_field="logprobs",
        )
        kind = _TextPrompt if isinstance(prompts[0], str) else _IdsPrompt
        generations = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, is_batch):
                checked = kind.read({"prompt": prompt}).prompt
            generation = Generation(
                prompt=checked,
                prompt_field="prompt",
                sampling=self,
                rid=f"{rid}_{index}" if is_batch else rid,
                stream=self.stream,
                cache_salt=self.cache_salt,
                reports=reports,
                grammar=grammar,
            )
            generations.append(generation)
        return builder.samples(generations, is_batch)


class _Echo(NamedTuple):
    """A prompt's text, and where in it each token starts."""

    text: str
    offsets: list[int]


class _Row(NamedTuple):
    token: str
    logprob: float | None
    top: dict[str, float] | None


class CompletionRenderer(ChoicesRenderer):
    reply_object = "text_completion"
    chunk_object = "text_completion"
    ids_key = "token_ids"

    def __init__(self, builder: RequestBuilder, chat: Chat, fields: Json) -> None:
        body = CompletionRequest.read(fields)
        self._tokenizer = builder.tokenizer_for("this route")
        head = body.head(builder, "cmpl-")
        super().__init__(body.samples(builder, head["id"]), body, head)
        firsts = self.samples[:: body.n]
        self._echoes = [self._echo(first) if body.echo else None for first in firsts]
        self._placers: dict[int, Detokenizer] = {}  # by answer; they find each token's offset

    def _echo(self, sample: Sample) -> _Echo:
        request = sample.request
        if isinstance(text := sample.generation.prompt, str):
            needs_offsets = request.params.return_logprob
            return _Echo(
                text, self._tokenizer.offsets(text, request.prompt) if needs_offsets else []
            )
        detokenizer = Detokenizer(self._tokenizer, sample.generation.sampling.skip_special_tokens)
        offsets = [detokenizer.place(token) for token in request.prompt]
        return _Echo(detokenizer.text(final=True), offsets)

    def text_fields(self, update: Update) -> Json:
        echo = self._echoes[update.output.index // self._body.n]
        return {"text": echo.text + update.text if echo and update.is_first else update.text}

    def logprobs(self, update: Update) -> Json:
        output = update.output
        prompt = output.request.prompt
        if update.is_first:
            skips = output.generation.sampling.skip_special_tokens
            self._placers[output.index] = Detokenizer(self._tokenizer, skips, prompt)
        echo = self._echoes[output.index // self._body.n]
        start = len(echo.text) if echo else 0
        offsets = [start + self._placers[output.index].place(token) for token in update.token_ids]
        rows = list(map(self._row, update.logprobs))
        if echo and update.is_first:
            # An abort may come before the whole prompt is scored.
            offsets[:0] = echo.offsets[: len(output.input_logprobs) + 1]
            unscored = _Row(self._name(prompt[0]), None, None)
            rows[:0] = [unscored, *map(self._row, output.input_logprobs)]
        return {
            "tokens": [row.token for row in rows],
            "token_logprobs": [row.logprob for row in rows],
            "top_logprobs": (row.top for row in rows),
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # OpenAI spells part of a character in this way
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _row(self, score: TokenLogprobs) -> _Row:
        own = self._name(score.token_id)
        table: dict[str, float] = {}
        for logprob, token in score.top:
            name = self._name(token)
            # Two tokens may have the same bytes, or none.
            if token != score.token_id and (name == own or name in table):
                name = f"token_id:{token}"
            table[name] = finite(logprob)
        table.setdefault(own, finite(score.logprob))
        return _Row(own, finite(score.logprob), table)
