"""Judges one claimed answer from one prefill.

The prefill makes each draw after the claimed tokens before it. Up to the first draw that differs from the claim, those
are the true answer's tokens, so the draws so far are the true answer's too.
"""

from dataclasses import replace
from os.path import commonprefix

from ..engine.messages import Update
from ..frontend.answer import Answer
from ..frontend.client import Client
from ..frontend.parsing import Question
from ..samples import Sample
from .format import Json, answer_json


def replay_question(question: Question, claim: Json, vocab_size: int) -> Question:
    """One draw more than claimed shows whether the answer goes on. An id that no draw can equal becomes any other."""
    claimed = [token if 0 <= token < vocab_size else 0 for token in [*claim["output_ids"], 0]]
    claimed = claimed[: question.job.max_new_tokens]
    job = replace(question.job, replay=claimed, max_new_tokens=len(claimed), incremental=False)
    return replace(question, job=job, stops=())


def true_answer(client: Client, question: Question, replayed: Answer) -> Json:
    """The draws, ended by the request's own rules, and turned into text by the code that serves."""
    job, drawn = question.job, replayed.token_ids
    stop_ids = set(job.stop_token_ids)
    stop = next((count for count, token in enumerate(drawn, 1) if token in stop_ids), None)
    finish = "stop" if stop else "length" if len(drawn) == job.max_new_tokens else None
    if not finish and (replayed.finish_reason or {}).get("type") == "abort":
        finish = "error"
    answer = Answer(question, 0, client.ready, client.tokenizer)
    answer.apply(Update(job.id, drawn[:stop], replayed.output_scores[:stop], finish=finish))
    return answer_json(answer)


def _token(client: Client, token: int) -> str:
    known = client.tokenizer and 0 <= token < client.ready.vocab_size
    return f"id {token}" + (f" ({client.tokenizer.decode([token], False)!r})" if client.tokenizer and known else "")


def first_fault(client: Client, claim: Json, truth: Json) -> str | None:
    """Tokens and characters count from 0."""
    ids, true_ids = claim["output_ids"], truth["output_ids"]
    claimed, true = (Sample.of(zip(a["logprobs"], a["output_ids"], strict=False)) for a in (claim, truth))
    for index, (token, true_token) in enumerate(zip(ids, true_ids, strict=False)):
        if token != true_token:
            return f"token {index} is altered: it is {_token(client, token)}, not {_token(client, true_token)}"
        if index < len(claimed.bits) and claimed.bits[index] != true.bits[index]:
            found, expected = claim["logprobs"][index], truth["logprobs"][index]
            return f"the log-prob of token {index} is altered: it is {found}, not {expected}"
    if len(ids) < len(true_ids):
        return f"the answer is cut short: token {len(ids)}, {_token(client, true_ids[len(ids)])}, is missing"
    if len(ids) > len(true_ids):
        return f"the answer is extended: it ends after {len(true_ids)} tokens, not {len(ids)}"
    if len(claim["logprobs"]) != len(ids):
        return f"there are {len(claim['logprobs'])} log-probs for {len(ids)} tokens"
    if claim["finish_reason"] != truth["finish_reason"]:
        return f"finish_reason is altered: it is {claim['finish_reason']}, not {truth['finish_reason']}"
    if ("text" in claim) != ("text" in truth):
        return "the text is missing" if "text" in truth else "there is a text, but no tokenizer to have made it"
    if claim.get("text") != truth.get("text"):
        start = len(commonprefix([claim["text"], truth["text"]]))
        found, expected = (answer["text"][start : start + 30] for answer in (claim, truth))
        return f"the text is altered at character {start}: it has {found!r}, not {expected!r}"
    return None
