"""From the body of a /generate request to jobs. Nothing reaches the core that it cannot run."""

import secrets
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..engine.messages import Job, Ready
from ..errors import RequestError
from . import limits
from .tokenizer import Tokenizer
from .values import Values, shown

DEFAULT_SEED = 42
GREEDY_BELOW = 1e-6
HOTTEST = 1e6

SAMPLING_KEYS = {
    "max_new_tokens", "min_new_tokens", "temperature", "top_p", "top_k", "min_p", "frequency_penalty",
    "presence_penalty", "repetition_penalty", "stop", "stop_token_ids", "ignore_eos", "no_stop_trim",
    "skip_special_tokens", "spaces_between_special_tokens", "sampling_seed", "n", "logit_bias",
}  # fmt: skip
UNSUPPORTED_SAMPLING_KEYS = (
    "stop_regex", "json_schema", "regex", "ebnf", "structural_tag", "custom_params", "stream_interval",
)  # fmt: skip
UNSUPPORTED_KEYS = (
    "input_embeds", "lora_path", "lora_id", "image_data", "video_data", "audio_data", "return_hidden_states",
    "return_entropy", "return_bytes", "custom_logit_processor", "session_params", "priority", "extra_key", "background",
    "session_id", "cache_salt", "watermark", "token_ids_logprob_rows", "sampling_logprobs_mode", "require_reasoning",
    "max_thinking_tokens", "positional_embed_overrides", "bidir_prefix_len", "multi_item_delimiter_indices",
    "token_indices_to_pool", "bootstrap_host", "bootstrap_port", "bootstrap_room",
)  # fmt: skip
OPENAI_SPELLINGS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
# These are for routers and for whoever keeps accounts, and ask nothing of the model.
LABELS = (
    "model", "user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier", "custom_labels",
    "log_metrics", "no_logs", "routing_key", "conversation_id", "external_trace_header", "received_time",
)  # fmt: skip
# These take one value for the whole batch, or a list with one per prompt.
PER_PROMPT_KEYS = (
    "sampling_params", "rid", "return_logprob", "logprob_start_len", "top_logprobs_num", "logprob_temperature",
    "return_routed_experts", "routed_experts_start_len",
)  # fmt: skip
KEYS = {*PER_PROMPT_KEYS, "text", "input_ids", "token_ids_logprob", "return_text_in_logprobs", "stream"}
OPTIONS = KEYS - {"text", "input_ids"} | set(UNSUPPORTED_KEYS)


@dataclass(frozen=True)
class Question:
    """A job, and how its answer is to be shown. The front end gives the job its id."""

    job: Job
    rid: str
    stops: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special_tokens: bool = True
    text_in_logprobs: bool = False
    routed_experts_start: int = 0


def _stop_strings(sampling: Values) -> tuple[str, ...]:
    stops = sampling.get("stop", [])
    stops = [stops] if isinstance(stops, str) else stops
    if not isinstance(stops, list | tuple) or len(stops) > limits.STOP_STRINGS or "" in stops:
        raise sampling.refuse("stop", f"must be a string or a list of at most {limits.STOP_STRINGS}, none empty")
    return tuple(sampling.holding("stop", stop).text("stop", limits.STOP_LENGTH) for stop in stops)


def _logit_bias(sampling: Values, vocab_size: int) -> list[tuple[int, float]]:
    section = sampling.section("logit_bias")
    if len(section.items) > limits.LISTED_IDS:
        raise sampling.refuse("logit_bias", f"may have at most {limits.LISTED_IDS} entries")
    biases = {}
    for key in section.items:
        if not (str(key).isascii() and str(key).isdigit() and len(str(key)) < 12 and int(key) < vocab_size):
            raise sampling.refuse("logit_bias", f"must have token ids below {vocab_size} as its keys")
        biases[int(key)] = section.number(key, 0, -1e9, 1e9)
    return sorted(biases.items())


def _known_fields(request: object, names: Mapping[str, str]) -> Values:
    """SGLang drops other keys. Here they must be labels or unset, so that a misspelt one cannot pass unseen."""
    if not isinstance(request, Mapping):
        raise RequestError("the request must be a JSON object")
    body, others = Values(request, "", names), [key for key in request if key not in KEYS]
    for key in others:
        ours = OPENAI_SPELLINGS.get(key, key)
        if (ours in SAMPLING_KEYS or ours in UNSUPPORTED_SAMPLING_KEYS) and body.get(key) is not None:
            raise body.refuse(key, "belongs in sampling_params" + f", as {ours}" * (ours != key))
    body.refuse_if_set([key for key in others if key not in LABELS])
    return Values({key: request[key] for key in KEYS if key in request}, "", names)


def _check_totals(totals: Counter[str], samples: list[Question], name: str) -> None:
    """Add one prompt's samples to what the request asks for. Each field may be in range and their product not."""
    job = samples[0].job
    listed = len(job.stop_token_ids) + len(job.logit_bias) + len(job.chosen_token_ids) + len(samples[0].stops)
    positions = job.max_new_tokens + (len(job.prompt) - job.logprob_start if job.logprob_start >= 0 else 0)
    for what, count, most in (
        ("answers", 1, limits.ANSWERS),
        ("prompt tokens and listed ids", len(job.prompt) + listed, limits.TOTAL_IDS),
        ("top and chosen log-probs", positions * (job.top_logprobs + len(job.chosen_token_ids)), limits.TOTAL_LOGPROBS),
    ):
        totals[what] += count * len(samples)
        if totals[what] > most:
            raise RequestError(f"{name} and n together may make at most {most} {what}; send smaller requests")


def is_batch(key: str, prompts: object) -> bool:
    return (
        isinstance(prompts, list | tuple) and bool(prompts) and (key == "text" or isinstance(prompts[0], list | tuple))
    )


def _per_prompt(body: Values, count: int) -> Iterator[dict[str, Any]]:
    lists = {key: body.items[key] for key in PER_PROMPT_KEYS if isinstance(body.get(key), list)}
    chosen = body.get("token_ids_logprob")
    if isinstance(chosen, list) and any(isinstance(item, list) for item in chosen):
        lists["token_ids_logprob"] = chosen
    for key, values in lists.items():
        if len(values) != count:
            raise body.refuse(key, f"must have one entry for each of the {count} prompts")
    for index in range(count):
        own = {**body.items, **{key: values[index] for key, values in lists.items()}}
        yield own | {"rid": f"{own['rid']}_{index}"} if isinstance(body.get("rid"), str) else own


@dataclass(frozen=True)
class Parser:
    ready: Ready
    tokenizer: Tokenizer | None

    @property
    def longest(self) -> int:
        """The most tokens, prompt and output together, that a request may have."""
        return min(self.ready.args["context_length"], self.ready.max_total_tokens)

    @property
    def longest_text(self) -> int:
        """In characters. A longer text is refused without the work of tokenizing it."""
        return self.longest * limits.CHARACTERS_PER_TOKEN

    def parse(self, request: object, names: Mapping[str, str] | None = None) -> tuple[list[Question], bool]:
        """The questions, prompt by prompt, and whether their answers make a list. Errors call fields by `names`."""
        body = _known_fields(request, names or {})
        if (body.get("text") is None) == (body.get("input_ids") is None):
            raise RequestError("give either text or input_ids")
        key = "input_ids" if body.get("text") is None else "text"
        prompts, parts = body.get(key), iter([body])
        if isinstance(prompts, list | tuple) and not prompts:
            raise body.refuse(key, "is empty")
        if is_batch(key, prompts):
            if len(prompts) > limits.ANSWERS:
                raise RequestError(f"{body.name(key)} may have at most {limits.ANSWERS} prompts; got {len(prompts)}")
            parts = (
                Values(own | {key: prompts[index]}, f"prompt {index}: ", body.names)
                for index, own in enumerate(_per_prompt(body, len(prompts)))
            )
        questions: list[Question] = []
        totals = Counter[str]()
        for part in parts:
            samples = self._samples(part, key)
            _check_totals(totals, samples, body.name(key))
            questions += samples
        return questions, is_batch(key, prompts) or len(questions) > 1

    def _prompt(self, body: Values, key: str) -> list[int]:
        if key == "text":
            if self.tokenizer is None:
                raise RequestError("text needs a tokenizer, and --skip-tokenizer-init is set; send input_ids")
            if not (text := body.text(key, self.longest_text)):
                raise body.refuse(key, "is empty")
            body = body.holding(key, self.tokenizer.encode(text))
        prompt = body.token_ids(key, self.ready.vocab_size)
        if not prompt:
            raise body.refuse(key, "is empty")
        return prompt

    def _new_tokens(self, sampling: Values, name: str, prompt: int) -> int:
        if sampling.items.get("max_new_tokens", 0) is None:  # an explicit null runs to the limit
            count = max(self.longest - prompt, 1)
        else:
            count = sampling.integer("max_new_tokens", 128, 0, 2**31)
        if prompt + count > self.longest:
            limit = "context length" if prompt + count > self.ready.args["context_length"] else "KV pool"
            size = self.ready.max_total_tokens if limit == "KV pool" else self.ready.args["context_length"]
            raise RequestError(
                f"{name} has {prompt} tokens and {sampling.names.get('max_new_tokens', 'max_new_tokens')} is {count}, "
                f"but the {limit} is {size} tokens"
            )
        return count

    def _samples(self, body: Values, key: str) -> list[Question]:
        sampling, vocab, args = body.section("sampling_params"), self.ready.vocab_size, self.ready.args
        if unknown := set(sampling.items) - SAMPLING_KEYS - set(UNSUPPORTED_SAMPLING_KEYS):
            raise RequestError(f"{body.prefix}sampling_params has the unknown key {min(map(shown, unknown))}")
        sampling.refuse_if_set(UNSUPPORTED_SAMPLING_KEYS)
        sampling.flag("spaces_between_special_tokens")  # as in SGLang, it has no effect on a tokenizer.json
        prompt = self._prompt(body, key)
        new_tokens = self._new_tokens(sampling, body.name(key), len(prompt))
        stop_ids = set(sampling.token_ids("stop_token_ids", vocab, limits.LISTED_IDS))
        if not sampling.flag("ignore_eos"):
            stop_ids.update(self.ready.eos_token_ids)
            if self.tokenizer and self.tokenizer.eos_id is not None and self.tokenizer.eos_id < vocab:
                stop_ids.add(self.tokenizer.eos_id)
        temperature, top_k = sampling.number("temperature", 1, 0, HOTTEST), sampling.integer("top_k", -1, -1, 2**63)
        if top_k == 0:
            raise sampling.refuse("top_k", "must be -1 (off) or at least 1")
        seed = (
            DEFAULT_SEED if args["enable_deterministic_inference"] and not args["fresh_seeds"] else secrets.randbits(53)
        )
        job = Job(
            id=0,
            prompt=prompt,
            max_new_tokens=new_tokens,
            temperature=temperature if temperature >= GREEDY_BELOW else 0.0,
            top_k=top_k if top_k < vocab else -1,
            top_p=sampling.number("top_p", 1, 0, 1, above=True),
            min_p=sampling.number("min_p", 0, 0, 1),
            seed=sampling.integer("sampling_seed", seed, -(2**63), 2**63 - 1),
            frequency_penalty=sampling.number("frequency_penalty", 0, -2, 2),
            presence_penalty=sampling.number("presence_penalty", 0, -2, 2),
            repetition_penalty=sampling.number("repetition_penalty", 1, 1e-6, 2),
            logit_bias=_logit_bias(sampling, vocab),
            min_new_tokens=sampling.integer("min_new_tokens", 0, 0, new_tokens),
            stop_token_ids=sorted(stop_ids),
            return_routed_experts=body.flag("return_routed_experts"),
        )
        question = Question(
            self._with_logprobs(job, body),
            uuid.uuid4().hex if body.get("rid") is None else body.text("rid", limits.RID_LENGTH),
            _stop_strings(sampling),
            sampling.flag("no_stop_trim"),
            sampling.flag("skip_special_tokens", True),
            body.flag("return_text_in_logprobs"),
            body.integer("routed_experts_start_len", 0, 0, len(prompt)),
        )
        if question.stops and self.tokenizer is None:
            raise sampling.refuse("stop", "needs a tokenizer, and --skip-tokenizer-init is set")
        if job.return_routed_experts and not args["enable_return_routed_experts"]:
            raise body.refuse("return_routed_experts", "needs a server started with --enable-return-routed-experts")
        if job.min_new_tokens and len(stop_ids) == vocab:
            raise sampling.refuse("stop_token_ids", "leaves no token for min_new_tokens")
        count, incremental = sampling.integer("n", 1, 1, limits.SAMPLES), body.flag("stream") or bool(question.stops)
        question.job.incremental = incremental
        if count == 1:
            return [question]
        return [
            replace(question, job=replace(question.job, sample_index=index), rid=f"{question.rid}_{index}")
            for index in range(count)
        ]

    def _with_logprobs(self, job: Job, body: Values) -> Job:
        vocab = self.ready.vocab_size
        scored = replace(
            job,
            return_logprob=True,
            logprob_start=body.integer("logprob_start_len", -1, -1, len(job.prompt)),
            top_logprobs=body.integer("top_logprobs_num", 0, 0, min(limits.TOP_LOGPROBS, vocab)),
            chosen_token_ids=body.token_ids("token_ids_logprob", vocab, limits.LISTED_IDS),
        )
        if body.get("logprob_temperature") is not None:
            scored.logprob_temperature = body.number("logprob_temperature", 1, GREEDY_BELOW, HOTTEST)
        return scored if body.flag("return_logprob") else job
