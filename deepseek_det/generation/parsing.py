"""From the body of /generate to requests. Nothing reaches the core that it cannot run."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ..engine.messages import Ready
from ..errors import RequestError
from ..sampling.params import GREEDY_BELOW, SamplingParams
from ..scheduler.request import Request
from ..tokenizer.tokenizer import Tokenizer
from . import limits
from .batching import Totals, has_an_entry_per_prompt, is_batch, split_batch
from .grammars import read_grammar
from .origin import Origin
from .protocol import (
    KEYS,
    OWN_NAMES,
    FieldNames,
    GenerateRequest,
    GenerateSampling,
    preferred_sampling,
)
from .repeats import DEFAULT_SEED, choose_random_seed, derived_seed, repeat_key

# The parameters that make two requests different ones, beside their prompts.
KEYED_PARAMS = """min_new_tokens stop_token_ids temperature top_k top_p min_p frequency_penalty
    presence_penalty repetition_penalty logit_bias grammar grammar_start""".split()  # noqa: SIM905


class Parsed(NamedTuple):
    requests: list[Request]  # prompt by prompt; the client gives them their ids
    is_list: bool  # whether their answers make a list
    stream: bool


class _Prompt(NamedTuple):
    body: GenerateRequest
    names: FieldNames


def _check_at_most(names: FieldNames, path: str, value: int, least: int, most: int) -> None:
    if value > most:
        raise names.refuse(path, f"must be an integer from {least} to {most}", value)


def _samples(request: Request, n: int) -> list[Request]:
    if n == 1:
        return [request]
    return [
        replace(
            request,
            params=replace(request.params, sample_index=request.params.sample_index + index),
            output=replace(request.output, rid=f"{request.output.rid}_{index}"),
        )
        for index in range(n)
    ]


@dataclass(frozen=True)
class Parser:
    ready: Ready
    tokenizer: Tokenizer | None

    @property
    def longest(self) -> int:
        """The most tokens, prompt and output together, that a request may have."""
        return min(self.ready.args.context_length, self.ready.max_total_tokens)

    @property
    def longest_text(self) -> int:
        """In characters. A longer text is refused without the work of tokenizing it."""
        return self.longest * limits.CHARACTERS_PER_TOKEN

    def check_text(self, names: FieldNames, path: str, text: str) -> None:
        if len(text) > self.longest_text:
            raise names.refuse(path, f"may have at most {self.longest_text} characters", text)

    def encode(
        self, names: FieldNames, path: str, text: str, add_special_tokens: bool
    ) -> list[int]:
        """A prompt's ids. One that is far too long is refused before most of it is tokenized."""
        if self.tokenizer is None:
            raise RequestError(
                "text needs a tokenizer, and --skip-tokenizer-init is set; send input_ids"
            )
        self.check_text(names, path, text)
        if self.tokenizer.exceeds(text, self.longest):
            raise self._too_long(f"{names.of(path)} has more than {self.longest} tokens")
        return self.tokenizer.encode(text, add_special_tokens)

    def _too_long(self, cause: str) -> RequestError:
        limit = "context length" if self.longest == self.ready.args.context_length else "KV pool"
        return RequestError(f"{cause}, but the {limit} is {self.longest} tokens")

    def check_ids(self, names: FieldNames, path: str, token_ids: list[int]) -> None:
        last = self.ready.vocab_size - 1
        if token_ids and max(token_ids) > last:
            index = next(index for index, token in enumerate(token_ids) if token > last)
            _check_at_most(names, f"{path}[{index}]", token_ids[index], 0, last)

    def parse(
        self, body: object, names: FieldNames = OWN_NAMES, chat: Mapping[str, Any] | None = None
    ) -> Parsed:
        """`chat` holds the fields that the body was made of, if it stands for a chat."""
        if not isinstance(body, Mapping):
            raise RequestError("the request must be a JSON object")
        if others := {name: body[name] for name in body if name not in KEYS}:
            GenerateRequest.read(others, names)  # once, not for each prompt
            body = {name: body[name] for name in body if name in KEYS}
        if (body.get("text") is None) == (body.get("input_ids") is None):
            raise RequestError("give either text or input_ids")
        key = "input_ids" if body.get("text") is None else "text"
        is_list = is_batch(key, body[key])
        totals = Totals(names, key)
        requests: list[Request] = []
        for prompt in self._read(body, names, key, is_list):
            request = self._request(prompt.body, prompt.names, key, totals, chat)
            requests += _samples(request, prompt.body.sampling_params.n)
        return Parsed(requests, is_list or len(requests) > 1, stream=bool(body.get("stream")))

    def _read(
        self, body: Mapping[str, Any], names: FieldNames, key: str, is_list: bool
    ) -> list[_Prompt]:
        """Refuses all that it can before any text is tokenized."""
        is_uniform = is_list and not any(
            has_an_entry_per_prompt(name, body[name]) for name in body if name != key
        )
        least = Totals(names, key)
        prompts: list[_Prompt] = []
        for fields, own_names in split_batch(body, key, names) if is_list else [(body, names)]:
            ids = fields.get("input_ids")
            if isinstance(ids, list | tuple) and len(ids) > self.longest:
                raise self._too_long(f"{own_names.of(key)} has {len(ids)} tokens")
            own = GenerateRequest.read(self._with_preferred(fields), own_names)
            if own.text is not None:
                self.check_text(own_names, key, own.text)
            length = len(own.input_ids or ())
            asked = own.sampling_params.max_new_tokens
            if asked is not None and own.input_ids:
                self._new_tokens(asked, length, own_names, key)
            new_tokens = min(asked or 0, self.longest)
            if is_uniform and not prompts:
                Totals(names, key).add(own, 0, new_tokens, times=len(body[key]))
            least.add(own, length, new_tokens)
            prompts.append(_Prompt(own, own_names))
        return prompts

    def _prompt(self, body: GenerateRequest, names: FieldNames, key: str) -> list[int]:
        prompt = body.input_ids if body.text is None else self.encode(names, key, body.text, True)
        if not prompt:
            raise names.refuse(key, "is empty", prompt)
        self.check_ids(names, key, prompt)
        return prompt

    def _new_tokens(self, asked: int | None, prompt: int, names: FieldNames, key: str) -> int:
        count = max(self.longest - prompt, 1) if asked is None else asked
        if prompt + count > self.longest:
            name = names.renamed.get("max_new_tokens", "max_new_tokens")
            raise self._too_long(f"{names.of(key)} has {prompt} tokens and {name} is {count}")
        return count

    @property
    def eos_ids(self) -> list[int]:
        eos_ids = set(self.ready.eos_token_ids)
        eos_id = self.tokenizer.eos_id if self.tokenizer else None
        if eos_id is not None and eos_id < self.ready.vocab_size:
            eos_ids.add(eos_id)
        return sorted(eos_ids)

    def _stop_ids(self, sampling: GenerateSampling, names: FieldNames) -> list[int]:
        path = "sampling_params.stop_token_ids"
        self.check_ids(names, path, sampling.stop_token_ids)
        stop_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stop_ids.update(self.eos_ids)
        if sampling.min_new_tokens and len(stop_ids) == self.ready.vocab_size:
            raise names.refuse(path, "leaves no token for min_new_tokens", sampling.stop_token_ids)
        return sorted(stop_ids)

    @cached_property
    def random_seed(self) -> int:
        return choose_random_seed(self.ready.args)

    @cached_property
    def preferred(self) -> dict[str, Any]:
        return preferred_sampling(self.ready.args)

    def _with_preferred(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        given = fields.get("sampling_params")
        if not self.preferred or not isinstance(given, Mapping | None):
            return fields
        given = given or {}
        unset = {name: value for name, value in self.preferred.items() if given.get(name) is None}
        return {**fields, "sampling_params": {**given, **unset}}

    def _seeded(
        self, params: SamplingParams, body: GenerateRequest, prompt: list[int]
    ) -> tuple[SamplingParams, str]:
        """Return the parameters with their seed, and the key under which repeats are counted."""
        sampling = body.sampling_params
        has_index = sampling.sample_index is not None
        keeps_seed = has_index or not self.ready.args.independent_samples
        if not params.temperature or (sampling.sampling_seed is not None and keeps_seed):
            return params, ""
        settings = [
            sampling.sampling_seed,
            sampling.max_new_tokens,  # as it was asked: unset, it follows the size of the KV pool
            sorted(sampling.stop),
            body.cache_salt,
            *(getattr(params, name) for name in KEYED_PARAMS),
        ]
        key = repeat_key(prompt, settings)
        return replace(params, seed=derived_seed(self.random_seed, key)), "" if has_index else key

    def _params(
        self, sampling: GenerateSampling, new_tokens: int, names: FieldNames
    ) -> SamplingParams:
        vocab_size = self.ready.vocab_size
        path = "sampling_params.min_new_tokens"
        _check_at_most(names, path, sampling.min_new_tokens, 0, new_tokens)
        biases = {int(token): bias for token, bias in sampling.logit_bias.items()}
        if max(biases, default=0) >= vocab_size:
            rule = f"must have token ids below {vocab_size} as its keys"
            raise names.refuse("sampling_params.logit_bias", rule, sampling.logit_bias)
        return SamplingParams(
            max_new_tokens=new_tokens,
            min_new_tokens=sampling.min_new_tokens,
            stop_token_ids=self._stop_ids(sampling, names),
            temperature=sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
            top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else -1,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=DEFAULT_SEED if sampling.sampling_seed is None else sampling.sampling_seed,
            sample_index=sampling.sample_index or 0,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=sorted(biases.items()),
        )

    def _with_logprobs(
        self, params: SamplingParams, body: GenerateRequest, prompt: int, names: FieldNames
    ) -> SamplingParams:
        _check_at_most(names, "logprob_start_len", body.logprob_start_len, -1, prompt)
        _check_at_most(names, "top_logprobs_num", body.top_logprobs_num, 0, self.ready.vocab_size)
        self.check_ids(names, "token_ids_logprob", body.token_ids_logprob)
        if not body.return_logprob:
            return params
        return replace(
            params,
            return_logprob=True,
            logprob_start=body.logprob_start_len,
            logprob_temperature=body.logprob_temperature,
            top_logprobs=body.top_logprobs_num,
            chosen_token_ids=body.token_ids_logprob,
        )

    def _output(self, body: GenerateRequest, prompt: int, names: FieldNames) -> Origin:
        sampling = body.sampling_params
        if sampling.stop and self.tokenizer is None:
            rule = "needs a tokenizer, and --skip-tokenizer-init is set"
            raise names.refuse("sampling_params.stop", rule, sampling.stop)
        if body.return_routed_experts and not self.ready.args.enable_return_routed_experts:
            rule = "needs a server started with --enable-return-routed-experts"
            raise names.refuse("return_routed_experts", rule, True)
        _check_at_most(names, "routed_experts_start_len", body.routed_experts_start_len, 0, prompt)
        return Origin(
            body=body,
            rid=uuid.uuid4().hex if body.rid is None else body.rid,
            stop_strings=tuple(sampling.stop),
            keep_stop=sampling.no_stop_trim,
            skip_special_tokens=sampling.skip_special_tokens,
            text_in_logprobs=body.return_text_in_logprobs,
            routed_experts_start=body.routed_experts_start_len,
        )

    def _request(
        self,
        body: GenerateRequest,
        names: FieldNames,
        key: str,
        totals: Totals,
        chat: Mapping[str, Any] | None,
    ) -> Request:
        sampling = body.sampling_params
        prompt = self._prompt(body, names, key)
        new_tokens = self._new_tokens(sampling.max_new_tokens, len(prompt), names, key)
        params = self._params(sampling, new_tokens, names)
        grammar = read_grammar(sampling, self.tokenizer, names)
        if grammar.source:
            self.check_ids(names, "sampling_params.grammar_start_ids", sampling.grammar_start_ids)
            params = replace(
                params,
                grammar=grammar.source,
                grammar_start=sampling.grammar_start_ids,
                # Nothing may follow a grammar's end, even with `ignore_eos`.
                stop_token_ids=sorted({*params.stop_token_ids, *self.eos_ids}),
            )
        params, repeats = self._seeded(params, body, prompt)
        origin = self._output(body, len(prompt), names)
        request = Request(
            id=0,
            prompt=prompt,
            params=self._with_logprobs(params, body, len(prompt), names),
            incremental=body.stream or bool(sampling.stop),
            return_routed_experts=body.return_routed_experts,
            cache_salt=body.cache_salt,
            output=replace(origin, grammar_field=grammar.field, chat=chat, repeat_key=repeats),
        )
        totals.add(body, len(prompt), new_tokens)
        return request
