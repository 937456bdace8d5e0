"""Checks generations against the model and the limits, and makes the engine's requests."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..engine.messages import Ready
from ..errors import ContextOverflow, RequestError
from ..sampling.params import GREEDY_BELOW, SamplingParams
from ..scheduler.request import Request
from ..tokenizer.tokenizer import Tokenizer
from . import limits
from .generation import Generation, Reports, Sample
from .protocol import Sampling, refusal
from .repeats import DEFAULT_SEED, derived_seed, repeat_key


@contextmanager
def naming_prompt(index: int, is_batch: bool) -> Iterator[None]:
    """Make a refusal say which prompt of a batch it is about."""
    try:
        yield
    except RequestError as error:
        if is_batch:
            error.args = (f"prompt {index}: {error}",)
        raise


def too_many_characters(field: str, longest_text: int, value: object) -> ContextOverflow:
    message = str(refusal(field, f"may have at most {longest_text} characters", value))
    return ContextOverflow(message, longest_text // limits.CHARACTERS_PER_TOKEN)


def _check_at_most(field: str, value: int, least: int, most: int) -> None:
    if value > most:
        raise refusal(field, f"must be an integer from {least} to {most}", value)


class Totals:
    """Limits what a body asks for in all, since fields in range can multiply out of range."""

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, generation: Generation, prompt: int, new_tokens: int, times: int = 1) -> None:
        sampling = generation.sampling
        reports = generation.reports
        answers = sampling.n * times
        listed = len(sampling.stop_token_ids) + len(sampling.logit_bias) + len(reports.chosen_ids)
        if grammar := generation.grammar:
            listed += len(grammar.start_ids) + len(grammar.source) // limits.CHARACTERS_PER_ID
        ids = answers * (prompt + listed + len(sampling.stop))
        # A prompt's samples share the characters of its stop strings.
        ids += times * sum(map(len, sampling.stop)) // limits.CHARACTERS_PER_ID
        fields = generation.prompt_field
        self._add("answers", answers, limits.ANSWERS, fields)
        self._add("prompt tokens and listed ids", ids, limits.TOTAL_IDS, fields)
        if not reports.logprobs:
            return
        scored = max(prompt - reports.logprob_start, 0) if reports.logprob_start >= 0 else 0
        count = answers * (scored + new_tokens) * (reports.top_logprobs + len(reports.chosen_ids))
        limit = sampling.spelling("max_new_tokens")
        fields += f", {reports.top_field if reports.top_logprobs else 'token_ids_logprob'}, {limit}"
        advice = f"set {limit}, which counts as {new_tokens} if unset"
        is_unset = sampling.max_new_tokens is None
        self._add(
            "top and chosen log-probs", count, limits.TOTAL_LOGPROBS, fields, advice * is_unset
        )

    def _add(self, what: str, count: int, most: int, fields: str, advice: str = "") -> None:
        self._counts[what] += count
        if self._counts[what] > most:
            advice = advice or "send smaller requests"
            raise RequestError(f"{fields} and n together may make at most {most} {what}; {advice}")


@dataclass(frozen=True)
class RequestBuilder:
    """Nothing that this class lets through is too large or out of range for the engine."""

    ready: Ready
    tokenizer: Tokenizer | None
    random_seed: int
    preferred: Mapping[str, Any]  # --preferred-sampling-params

    @property
    def longest(self) -> int:
        """The most tokens, prompt and output together, that a request may have."""
        return min(self.ready.args.context_length, self.ready.max_total_tokens)

    @property
    def longest_text(self) -> int:
        """The most characters in a text. A longer one is refused without being tokenized."""
        return self.longest * limits.CHARACTERS_PER_TOKEN

    @property
    def eos_ids(self) -> list[int]:
        eos_ids = set(self.ready.eos_token_ids)
        eos_id = self.tokenizer.eos_id if self.tokenizer else None
        if eos_id is not None and eos_id < self.ready.vocab_size:
            eos_ids.add(eos_id)
        return sorted(eos_ids)

    def tokenizer_for(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{what} needs a tokenizer, and --skip-tokenizer-init is set; "
                "send input_ids to /generate"
            )
        return self.tokenizer

    def check_text(self, field: str, text: str) -> None:
        if len(text) > self.longest_text:
            raise too_many_characters(field, self.longest_text, text)

    def check_ids(self, field: str, token_ids: Sequence[int]) -> None:
        last = self.ready.vocab_size - 1
        if token_ids and max(token_ids) > last:
            index = next(index for index, token in enumerate(token_ids) if token > last)
            _check_at_most(f"{field}[{index}]", token_ids[index], 0, last)

    def samples(self, generations: Sequence[Generation], is_batch: bool = False) -> list[Sample]:
        """Return the samples of one body's generations, prompt by prompt."""
        generations = list(map(self._with_defaults, generations))
        least = Totals()
        for index, generation in enumerate(generations):
            with naming_prompt(index, is_batch):
                self._check_before_tokenizing(generation, least)
        totals = Totals()
        samples: list[Sample] = []
        for index, generation in enumerate(generations):
            with naming_prompt(index, is_batch):
                first = self._first_sample(generation)
            totals.add(generation, len(first.request.prompt), first.request.params.max_new_tokens)
            samples += _numbered(first) if generation.sampling.n > 1 else [first]
        return samples

    def _with_defaults(self, generation: Generation) -> Generation:
        defaults = {**generation.defaults, **self.preferred}
        if not defaults:
            return generation
        return replace(generation, sampling=generation.sampling.with_defaults(defaults))

    def _check_before_tokenizing(self, generation: Generation, totals: Totals) -> None:
        length = 0
        if isinstance(generation.prompt, str):
            self.check_text(generation.prompt_field, generation.prompt)
        else:
            length = len(generation.prompt)
            self._new_tokens(generation, length)
        totals.add(generation, length, min(generation.sampling.max_new_tokens or 0, self.longest))

    def _too_long(self, cause: str, tokens: int | None = None) -> ContextOverflow:
        limit = "context length" if self.longest == self.ready.args.context_length else "KV pool"
        message = f"{cause}, but the {limit} is {self.longest} tokens"
        return ContextOverflow(message, self.longest, tokens)

    def _prompt_ids(self, generation: Generation) -> list[int]:
        field = generation.prompt_field
        prompt = generation.prompt
        if isinstance(prompt, str):
            tokenizer = self.tokenizer_for(field)
            if tokenizer.exceeds(prompt, self.longest):
                raise self._too_long(f"{field} has more than {self.longest} tokens")
            prompt = tokenizer.encode(
                prompt, generation.conversation is None, generation.cache_salt, generation.quoted
            )
        if not prompt:
            raise refusal(field, "is empty", prompt)
        self.check_ids(field, prompt)
        return prompt

    def _new_tokens(self, generation: Generation, prompt: int) -> int:
        asked = generation.sampling.max_new_tokens
        if asked and generation.may_end_early and prompt + asked > self.longest:
            asked = None
        count = max(self.longest - prompt, 1) if asked is None else asked
        if prompt + count > self.longest:
            limit = generation.sampling.spelling("max_new_tokens")
            cause = f"{generation.prompt_field} has {prompt} tokens"
            cause += "" if asked is None else f" and {limit} is {count}"
            raise self._too_long(cause, prompt + count)
        return count

    def _stop_ids(self, generation: Generation) -> list[int]:
        sampling = generation.sampling
        field = sampling.path("stop_token_ids")
        self.check_ids(field, sampling.stop_token_ids)
        stop_ids = set(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stop_ids.update(generation.end_ids)
        if generation.grammar or not sampling.ignore_eos:  # nothing may follow a grammar's end
            stop_ids.update(self.eos_ids)
        if sampling.min_new_tokens and len(stop_ids) == self.ready.vocab_size:
            rule = f"leaves no token for {sampling.spelling('min_new_tokens')}"
            raise refusal(field, rule, sampling.stop_token_ids)
        return sorted(stop_ids)

    def _biases(self, sampling: Sampling) -> list[tuple[int, float]]:
        biases = {int(token): bias for token, bias in sampling.logit_bias.items()}
        if max(biases, default=0) >= self.ready.vocab_size:
            rule = f"must have token ids below {self.ready.vocab_size} as its keys"
            raise refusal(sampling.path("logit_bias"), rule, sampling.logit_bias)
        return sorted(biases.items())

    def _params(self, generation: Generation, prompt: int) -> SamplingParams:
        sampling = generation.sampling
        grammar = generation.grammar
        new_tokens = self._new_tokens(generation, prompt)
        _check_at_most(sampling.path("min_new_tokens"), sampling.min_new_tokens, 0, new_tokens)
        if sampling.stop:
            self.tokenizer_for(sampling.path("stop"))
        if grammar:
            self.check_ids(sampling.path("grammar_start_ids"), grammar.start_ids)
        if grammar and sampling.min_new_tokens:
            rule = f"cannot go with {grammar.field}, which decides where the answer may end"
            raise refusal(sampling.path("min_new_tokens"), rule, sampling.min_new_tokens)
        self._check_reports(generation.reports, prompt)
        reports = generation.reports if generation.reports.logprobs else Reports()
        return SamplingParams(
            max_new_tokens=new_tokens,
            min_new_tokens=sampling.min_new_tokens,
            stop_token_ids=self._stop_ids(generation),
            temperature=sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0,
            top_k=sampling.top_k if 0 < sampling.top_k < self.ready.vocab_size else -1,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=DEFAULT_SEED if sampling.sampling_seed is None else sampling.sampling_seed,
            sample_index=sampling.sample_index or 0,
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=self._biases(sampling),
            grammar=grammar.source if grammar else "",
            grammar_start=list(grammar.start_ids) if grammar else [],
            return_logprob=reports.logprobs,
            logprob_start=reports.logprob_start,
            logprob_temperature=reports.logprob_temperature,
            top_logprobs=reports.top_logprobs,
            chosen_token_ids=list(reports.chosen_ids),
        )

    def _check_reports(self, reports: Reports, prompt: int) -> None:
        _check_at_most("logprob_start_len", reports.logprob_start, -1, prompt)
        _check_at_most(reports.top_field, reports.top_logprobs, 0, self.ready.vocab_size)
        self.check_ids("token_ids_logprob", reports.chosen_ids)
        _check_at_most("routed_experts_start_len", reports.routed_experts_start, 0, prompt)
        if reports.routed_experts and not self.ready.args.enable_return_routed_experts:
            rule = "needs a server started with --enable-return-routed-experts"
            raise refusal("return_routed_experts", rule, True)

    def _first_sample(self, generation: Generation) -> Sample:
        sampling = generation.sampling
        prompt = self._prompt_ids(generation)
        params = self._params(generation, len(prompt))
        has_index = sampling.sample_index is not None
        is_seed_obeyed = has_index or not self.ready.args.independent_samples
        key = ""
        if params.temperature and (sampling.sampling_seed is None or not is_seed_obeyed):
            key = repeat_key(generation, prompt, params)
            params = replace(params, seed=derived_seed(self.random_seed, key))
        request = Request(
            id=0,  # the client gives it one
            prompt=prompt,
            params=params,
            incremental=generation.stream or bool(sampling.stop),
            return_routed_experts=generation.reports.routed_experts,
            cache_salt=generation.cache_salt,
        )
        return Sample(request, generation, generation.rid, "" if has_index else key)


def _numbered(first: Sample) -> Iterator[Sample]:
    params = first.request.params
    for index in range(first.generation.sampling.n):
        own = replace(params, sample_index=params.sample_index + index)
        yield first._replace(request=replace(first.request, params=own), rid=f"{first.rid}_{index}")
