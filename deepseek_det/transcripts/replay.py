"""Judges a claimed answer from one prefill.

The claim goes to the engine as drafts. The request ends with the first draw that is not a draft, so
the draws are the true answer as far as the first fault, or one token past the claim.
"""

import itertools
from dataclasses import replace
from os.path import commonprefix

from ..client.client import Client
from ..config.validation import shown
from ..generation.generation import Sample
from ..generation.request_output import RequestOutput
from ..scheduler.request import FinishReason, OutputDelta
from .format import TABLES, StoredAnswer, exact


def replay_sample(sample: Sample, claim: StoredAnswer, vocab_size: int) -> Sample:
    """Return the sample with the claim as its drafts, up to the first id that is no token."""
    drafts = list(itertools.takewhile(lambda token: 0 <= token < vocab_size, claim.output_ids))
    request = replace(sample.request, drafts=drafts, ends_with_drafts=True, incremental=False)
    return sample._replace(request=request, is_recorded=False)


def true_output(
    client: Client, sample: Sample, replayed: RequestOutput, aborted_at: int | None
) -> RequestOutput:
    """End the draws by the request's own rules, and make their text as the server would."""
    request = sample.request
    drawn = replayed.token_ids[:aborted_at]
    finish: FinishReason | None = replayed.last_delta.finish
    if aborted_at is not None:
        finish = "abort"
    elif finish == "length" and len(drawn) < request.params.max_new_tokens:
        finish = None  # only the drafts have ended
    delta = OutputDelta(
        id=request.id,
        token_ids=drawn,
        output_logprobs=replayed.output_logprobs[:aborted_at],
        input_logprobs=replayed.input_logprobs,
        finish=finish,
    )
    output = RequestOutput(sample, 0, client.tokenizer)
    output.apply(delta)
    return output


def _token(client: Client, token: int) -> str:
    if client.tokenizer and 0 <= token < client.ready.vocab_size:
        return f"id {token} ({client.tokenizer.decode([token], False)!r})"
    return f"id {token}"


def _token_fault(client: Client, claim: StoredAnswer, truth: StoredAnswer) -> str | None:
    ids = claim.output_ids
    true_ids = truth.output_ids
    logprobs = list(zip(claim.logprobs or [], truth.logprobs or [], strict=False))
    for index, (token, true_token) in enumerate(zip(ids, true_ids, strict=False)):
        if token != true_token:
            return (
                f"token {index} is altered: it is {_token(client, token)}, "
                f"not {_token(client, true_token)}"
            )
        found, expected = logprobs[index] if index < len(logprobs) else (None, None)
        if exact(found) != exact(expected):
            return f"the log-prob of token {index} is altered: it is {found}, not {expected}"
    if len(ids) < len(true_ids):
        missing = _token(client, true_ids[len(ids)])
        return f"the answer is cut short: token {len(ids)}, {missing}, is missing"
    if len(ids) > len(true_ids):
        return f"the answer is extended: it ends after {len(true_ids)} tokens, not {len(ids)}"
    if claim.logprobs is not None and len(claim.logprobs) != len(ids):
        return f"there are {len(claim.logprobs)} log-probs for {len(ids)} tokens"
    return None


def _text_fault(text: str | None, true_text: str | None) -> str | None:
    if text == true_text:
        return None
    if text is None:
        return "the text is missing"
    if true_text is None:
        return "there is a text, but no tokenizer to have made it"
    start = len(commonprefix([text, true_text]))
    found = text[start : start + 30]
    expected = true_text[start : start + 30]
    return f"the text is altered at character {start}: it has {found!r}, not {expected!r}"


def _field_fault(name: str, found: object, expected: object) -> str | None:
    if found == expected:
        return None
    if found is None:
        return f"{name} is missing"
    if isinstance(found, list) and isinstance(expected, list):
        for index, (item, true_item) in enumerate(zip(found, expected, strict=False)):
            if item != true_item:
                return f"{name}[{index}] is altered: it is {shown(item)}, not {shown(true_item)}"
    return f"{name} is altered: it is {shown(found)}, not {shown(expected)}"


def first_fault(client: Client, claim: StoredAnswer, truth: StoredAnswer) -> str | None:
    """Say where a claim first departs from the truth. Tokens and characters count from 0."""
    if fault := _token_fault(client, claim, truth):
        return fault
    if claim.other_keys:
        return (
            f"the answer is altered: it has a key {claim.other_keys[0]!r}, which run never writes"
        )
    for name in ("finish_reason", "packed_logprobs", *TABLES, "message"):
        if fault := _field_fault(name, getattr(claim, name), getattr(truth, name)):
            return fault
    return _text_fault(claim.text, truth.text)
