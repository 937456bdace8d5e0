"""Judges one claimed answer from one prefill.

The claim goes to the engine as drafts. The request ends with the first draw that is not a draft, so
the draws are the true answer as far as the first fault, or one token past the claim.
"""

import itertools
from dataclasses import replace
from os.path import commonprefix

from ...client.client import Client
from ...config.validation import shown
from ...generation.request_output import RequestOutput
from ...scheduler.request import FinishReason, OutputDelta, OutputOptions, Request
from .header import Json
from .lines import TABLES


def replay_request(request: Request, claim: Json, vocab_size: int) -> Request:
    """The drafts stop before an id that no draw can equal."""
    drafts = list(itertools.takewhile(lambda token: 0 <= token < vocab_size, claim["output_ids"]))
    return replace(
        request, drafts=drafts, ends_with_drafts=True, incremental=False, output=OutputOptions()
    )


def true_output(
    client: Client, request: Request, replayed: RequestOutput, aborted_at: int | None
) -> RequestOutput:
    """The draws, ended by the request's own rules, and turned into text by the code that serves."""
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
    output = RequestOutput(request, 0, client.ready, client.tokenizer)
    output.apply(delta)
    return output


def _bits(logprob: float | None) -> str | None:
    """Unlike ==, this tells the zeros apart."""
    return None if logprob is None else float(logprob).hex()


def _other_fault(claim: Json, truth: Json) -> str | None:
    for name in filter(truth.__contains__, (*TABLES, "message")):
        if name not in claim:
            return f"{name} is missing"
        if name != "message" and isinstance(claim[name], list):
            for index, (found, true) in enumerate(zip(claim[name], truth[name], strict=False)):
                if found != true:
                    return f"{name}[{index}] is altered: it is {shown(found)}, not {shown(true)}"
        if claim[name] != truth[name]:
            return f"{name} is altered: it is {shown(claim[name])}, not {shown(truth[name])}"
    return None


def _token(client: Client, token: int) -> str:
    known = client.tokenizer and 0 <= token < client.ready.vocab_size
    return f"id {token}" + (
        f" ({client.tokenizer.decode([token], False)!r})" if client.tokenizer and known else ""
    )


def first_fault(client: Client, claim: Json, truth: Json) -> str | None:
    """Tokens and characters count from 0."""
    ids = claim["output_ids"]
    true_ids = truth["output_ids"]
    claimed = claim["logprobs"]
    for index, (token, true_token) in enumerate(zip(ids, true_ids, strict=False)):
        if token != true_token:
            return (
                f"token {index} is altered: it is {_token(client, token)}, "
                f"not {_token(client, true_token)}"
            )
        if index < len(claimed) and _bits(claimed[index]) != _bits(truth["logprobs"][index]):
            found = claim["logprobs"][index]
            expected = truth["logprobs"][index]
            return f"the log-prob of token {index} is altered: it is {found}, not {expected}"
    if len(ids) < len(true_ids):
        return (
            f"the answer is cut short: token {len(ids)}, {_token(client, true_ids[len(ids)])}, "
            "is missing"
        )
    if len(ids) > len(true_ids):
        return f"the answer is extended: it ends after {len(true_ids)} tokens, not {len(ids)}"
    if len(claim["logprobs"]) != len(ids):
        return f"there are {len(claim['logprobs'])} log-probs for {len(ids)} tokens"
    if claim["finish_reason"] != truth["finish_reason"]:
        return (
            f"finish_reason is altered: it is {claim['finish_reason']}, "
            f"not {truth['finish_reason']}"
        )
    if added := claim.keys() - truth.keys() - {"text"}:
        return f"the answer is altered: it has a key {min(added)!r}, which run never writes"
    if ("text" in claim) != ("text" in truth):
        return (
            "the text is missing"
            if "text" in truth
            else "there is a text, but no tokenizer to have made it"
        )
    if claim.get("text") != truth.get("text"):
        start = len(commonprefix([claim["text"], truth["text"]]))
        found, expected = (answer["text"][start : start + 30] for answer in (claim, truth))
        return f"the text is altered at character {start}: it has {found!r}, not {expected!r}"
    return _other_fault(claim, truth)
