"""Renders answers as SGLang's /generate does, for that route and for `Engine.generate`."""

import base64
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from ..engine.messages import Ready
from ..sampling.params import TokenLogprobs
from .builder import RequestBuilder
from .native_request import generate_samples, is_batch
from .offload import IDS_PER_UNIT
from .protocol import Json
from .renderer import Renderer
from .request_output import RequestOutput, Update


def as_plain(reply: object) -> Any:
    """Return a rendered reply with lists in the place of its iterators."""
    return msgspec.to_builtins(reply, enc_hook=list)


def _side_tables(
    output: RequestOutput, side: str, positions: list[TokenLogprobs], unscored: Sequence[int] = ()
) -> Json:
    """`unscored` holds the first prompt token that is reported, which has no log-prob."""
    tokenizer = output.tokenizer if output.generation.reports.token_texts else None
    lowest = -math.inf  # JSON has no infinity, so that is null

    def entries(pairs: Iterable[tuple[float, int]]) -> list[list[Any]]:
        return [
            [
                None if logprob == lowest else logprob,
                token,
                tokenizer and tokenizer.token_text(token),
            ]
            for logprob, token in pairs
        ]

    own = entries((lowest, token) for token in unscored)
    own += entries((item.logprob, item.token_id) for item in positions)
    tables: Json = {f"{side}_token_logprobs": own}
    gap = [None] * len(unscored)
    params = output.request.params
    if params.top_logprobs:
        rows = (entries(item.top) for item in positions)
        tables[f"{side}_top_logprobs"] = itertools.chain(gap, rows)
    if params.chosen_token_ids:
        rows = (entries(item.chosen) for item in positions)
        tables[f"{side}_token_ids_logprobs"] = itertools.chain(gap, rows)
    return tables


def logprob_tables(update: Update) -> Json:
    """Return the update's log-prob lists. The prompt's are in the first and last updates."""
    output = update.output
    tables = _side_tables(output, "output", update.logprobs)
    if not (update.is_first or output.finish_reason):
        return tables
    start = output.request.params.logprob_start
    unscored = output.request.prompt[start : start + 1] if start >= 0 else []
    return _side_tables(output, "input", output.input_logprobs, unscored) | tables


def _acceptance(output: RequestOutput) -> Json:
    proposed = output.last_delta.proposed_drafts
    accepted = output.last_delta.accepted_drafts
    return {
        "spec_verify_ct": output.decode_steps,
        "spec_num_proposed_drafts": proposed,
        "spec_num_correct_drafts": accepted,
        "spec_accept_rate": accepted / max(proposed, 1),
        "spec_accept_length": output.drawn / max(output.decode_steps, 1),
    }


def _routed_experts(output: RequestOutput, ready: Ready) -> str | None:
    width = ready.routed_experts_per_token
    start = output.generation.reports.routed_experts_start
    stop = len(output.request.prompt) + len(output.token_ids) - 1
    ids = np.array(output.routed_experts[start * width : stop * width], np.int32)
    if width and ready.args.routed_experts_layers == "all":
        tokens = max(stop - start, 0)
        if len(ids) < tokens * width:  # it was aborted in its prompt, and readers need every token
            return None
        has_experts = ready.has_experts
        top_k = width // sum(has_experts)
        every_layer = np.zeros((tokens, len(has_experts), top_k), np.int32)
        every_layer[:, has_experts] = ids.reshape(tokens, sum(has_experts), top_k)
        ids = every_layer
    return base64.b64encode(ids.tobytes()).decode()


def generate_answer(update: Update, ready: Ready) -> Json:
    """Return what is new in the update, with the answer's counts so far."""
    output = update.output
    request = output.request
    meta = {
        "id": output.sample.rid,
        "finish_reason": output.finish_reason,
        "prompt_tokens": len(request.prompt),
        "completion_tokens": len(output.token_ids),
        "cached_tokens": output.last_delta.cached_tokens,
        "num_retractions": output.last_delta.retractions,
        **output.weight_versions(),
        "sampling_seed": request.params.seed,
        "sample_index": request.params.sample_index,
    }
    if output.finish_reason:
        meta["e2e_latency"] = output.last_heard - output.started
        if ready.args.speculative_algorithm:
            meta |= _acceptance(output)
    if request.params.return_logprob:
        meta |= logprob_tables(update)
        meta["output_token_logprobs_length"] = len(output.output_logprobs)
    if request.return_routed_experts and output.finish_reason:
        meta["routed_experts"] = _routed_experts(output, ready)
    text = {"text": update.text} if output.tokenizer else {}
    return {**text, "output_ids": update.token_ids, "meta_info": meta}


class GenerateRenderer(Renderer):
    def __init__(self, builder: RequestBuilder, body: Mapping[str, Any]) -> None:
        super().__init__(generate_samples(builder, body))
        self.is_list = is_batch(body) or len(self.samples) > 1
        self._ready = builder.ready
        self._is_cumulative = not builder.ready.args.incremental_streaming_output

    def whole(self, updates: list[Update]) -> object:
        answers = (generate_answer(update, self._ready) for update in updates)
        return answers if self.is_list else next(answers)

    def events(self, update: Update) -> list[Json]:
        event = generate_answer(
            Update(update.output) if self._is_cumulative else update, self._ready
        )
        if self.is_list:
            event["index"] = update.output.index
        return [event]

    def cost(self, update: Update) -> int:
        output = update.output
        if self._is_cumulative and output.request.params.return_logprob:
            return Update(output).cost
        return update.cost + self._is_cumulative * len(output.token_ids) // IDS_PER_UNIT
