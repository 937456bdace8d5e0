"""A body with several prompts or samples: its parts, and their size together."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..errors import RequestError
from . import limits
from .offload import is_small
from .protocol import PER_PROMPT, FieldNames, GenerateRequest

# A request within these is parsed in a few milliseconds.
LIGHT_VALUES = 1024
LIGHT_CHARACTERS_PER_VALUE = 4
LIGHT_SAMPLES = 16
CHARACTERS_PER_ID = 4  # of a grammar, which take as much room


def is_batch(key: str, prompts: object) -> bool:
    if not isinstance(prompts, list | tuple) or not prompts:
        return False
    return key == "text" or isinstance(prompts[0], list | tuple)


def is_light(body: Mapping[str, Any]) -> bool:
    """Whether a body of any route, not yet checked, is quick to parse."""
    for fields in (body, body.get("sampling_params")):
        n = fields.get("n") if isinstance(fields, Mapping) else None
        if n is not None and not (type(n) is int and n <= LIGHT_SAMPLES):
            return False
    for key in ("text", "input_ids", "prompt"):
        prompts = body.get(key)
        if is_batch("text", prompts) and isinstance(body[key][0], str | list | tuple):
            return False
    return is_small(body, LIGHT_VALUES, LIGHT_CHARACTERS_PER_VALUE)


def has_an_entry_per_prompt(key: str, value: object) -> bool:
    if key not in PER_PROMPT or not isinstance(value, list):
        return False
    return key != "token_ids_logprob" or any(isinstance(item, list) for item in value)


def split_batch(
    body: Mapping[str, Any], key: str, names: FieldNames
) -> Iterator[tuple[dict[str, Any], FieldNames]]:
    count = len(body[key])
    if count > limits.ANSWERS:
        raise RequestError(
            f"{names.of(key)} may have at most {limits.ANSWERS} prompts; got {count}"
        )
    lists = {name: body[name] for name in body if has_an_entry_per_prompt(name, body[name])}
    for name, values in lists.items():
        if len(values) != count:
            raise names.refuse(name, f"must have one entry for each of the {count} prompts", values)
    lists[key] = body[key]
    for index in range(count):
        own = {**body, **{name: values[index] for name, values in lists.items()}}
        if isinstance(body.get("rid"), str):
            own["rid"] = f"{body['rid']}_{index}"
        if own[key] is None:
            own[key] = 0  # so that it is refused as this field, and not taken for absent
        yield own, replace(names, prefix=f"prompt {index}: ")


class Totals:
    """Each field may be in range, and their product not."""

    def __init__(self, names: FieldNames, key: str) -> None:
        self._names = names
        self._key = key
        self._counts = Counter[str]()

    def add(self, body: GenerateRequest, prompt: int, new_tokens: int, times: int = 1) -> None:
        sampling = body.sampling_params
        answers = sampling.n * times
        listed = len(sampling.stop_token_ids) + len(sampling.logit_bias) + len(sampling.stop)
        grammars = (sampling.json_schema, sampling.regex, sampling.ebnf, sampling.structural_tag)
        listed += len(sampling.grammar_start_ids) + sum(map(len, grammars)) // CHARACTERS_PER_ID
        logprobs = 0
        if body.return_logprob:
            listed += len(body.token_ids_logprob)
            scored = max(prompt - body.logprob_start_len, 0) if body.logprob_start_len >= 0 else 0
            logprobs = (scored + new_tokens) * (body.top_logprobs_num + len(body.token_ids_logprob))
        self._add("answers", answers, limits.ANSWERS, [self._key])
        ids = answers * (prompt + listed)
        self._add("prompt tokens and listed ids", ids, limits.TOTAL_IDS, [self._key])
        table = "top_logprobs_num" if body.top_logprobs_num else "token_ids_logprob"
        advice = "send smaller requests"
        if sampling.max_new_tokens is None:
            advice = (
                f"set {self._names.of('max_new_tokens')}, which counts as {new_tokens} if unset"
            )
        fields = [self._key, table, "max_new_tokens"]
        self._add(
            "top and chosen log-probs", answers * logprobs, limits.TOTAL_LOGPROBS, fields, advice
        )

    def _add(
        self,
        what: str,
        count: int,
        most: int,
        fields: list[str],
        advice: str = "send smaller requests",
    ) -> None:
        self._counts[what] += count
        if self._counts[what] > most:
            named = ", ".join(map(self._names.of, fields))
            raise RequestError(f"{named} and n together may make at most {most} {what}; {advice}")
