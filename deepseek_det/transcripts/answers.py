"""Turns the engine's outputs into a transcript's answers."""

from functools import cache
from importlib import metadata

from ..generation.native_reply import as_plain, logprob_tables
from ..generation.request_output import RequestOutput, Update
from ..scheduler.request import Request
from .format import TABLES, Json, StoredAnswer, finite


@cache
def llguidance_version() -> str:
    return metadata.version("llguidance")


def grammar_library(request: Request) -> str | None:
    """Return llguidance's version if the request has a grammar. Another may allow other tokens."""
    return llguidance_version() if request.params.grammar else None


def _tables(output: RequestOutput) -> Json:
    params = output.request.params
    if params.logprob_start < 0 and not params.top_logprobs and not params.chosen_token_ids:
        return {}
    meta = as_plain(logprob_tables(Update(output)))

    def pairs(entries: list[list[object]] | None) -> object:
        return entries and [entry[:2] for entry in entries]

    return {
        name: pairs(meta[name]) if name == "input_token_logprobs" else list(map(pairs, meta[name]))
        for name in TABLES
        if meta.get(name)
    }


def stored_answer(output: RequestOutput, has_text: bool) -> StoredAnswer:
    """Return the answer without all that follows the load, such as times and cache hits."""
    finish = output.finish_reason or {}
    return StoredAnswer(
        text=output.text if has_text else None,
        output_ids=output.token_ids,
        logprobs=[finite(entry.logprob) for entry in output.output_logprobs],
        finish_reason={key: finish[key] for key in ("type", "matched", "length") if key in finish},
        # An abort may come before the whole prompt is scored.
        **({} if finish.get("type") == "abort" else _tables(output)),
    )
