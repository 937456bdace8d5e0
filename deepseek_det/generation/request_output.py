"""Gathers a request's deltas into SGLang's /generate answer."""

import base64
import copy
import math
import time
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ..engine.messages import Ready
from ..sampling.params import TokenLogprobs
from ..scheduler.request import OutputDelta, Request
from ..tokenizer.detokenizer import Detokenizer, whole_text
from ..tokenizer.tokenizer import Tokenizer

Tables = dict[str, list[Any]]

IDS_PER_LOGPROB = 16  # that take as long to show
# What the event loop takes on in one turn; each is some milliseconds' work.
LIGHT_OUTPUTS = 64
LIGHT_COST = 1024  # see `RequestOutput.cost`


class Sent(NamedTuple):
    """How much of an answer a stream's earlier events have held."""

    tokens: int
    characters: int


def _abort(message: str, status_code: int | None, err_type: str | None) -> dict[str, Any]:
    return {"type": "abort", "message": message, "status_code": status_code, "err_type": err_type}


class RequestOutput:
    def __init__(
        self, request: Request, index: int, ready: Ready, tokenizer: Tokenizer | None
    ) -> None:
        self.request = request
        self.index = index  # among the outputs of its call
        self.token_ids: list[int] = []
        self.input_logprobs: list[TokenLogprobs] = []
        self.output_logprobs: list[TokenLogprobs] = []
        self.finish_reason: dict[str, Any] | None = None
        self.unrecorded = ""  # why it is not in the server's transcript, if it should be
        self.last_delta = OutputDelta(request.id)
        self.started = time.perf_counter()
        self.last_heard = self.started
        self._ready = ready
        self._tokenizer = tokenizer
        self._routed_experts = array("i")
        self._versions: tuple[tuple[int, str], ...] = ()  # each with the first token that it drew
        self._hides_last = False
        self._drawn = 0  # tokens, counting those behind a stop string
        # By the number of positions in them. Snapshots share it, so a stream builds them once.
        self._input_tables: dict[int, Tables] = {}
        self._final_text: str | None = None
        self._detokenizer = None
        if tokenizer and request.incremental:
            shown = request.output
            self._detokenizer = Detokenizer(
                tokenizer,
                shown.skip_special_tokens,
                request.prompt,
                shown.stop_strings,
                shown.keep_stop,
            )

    def apply(self, delta: OutputDelta) -> None:
        self.last_delta = delta
        self.last_heard = time.perf_counter()
        tokens = delta.token_ids
        start = len(self.token_ids)
        if tokens and not (self._versions and self._versions[-1][1] == delta.weight_version):
            self._versions += ((start, delta.weight_version),)
        self.token_ids += tokens
        self._drawn += len(tokens)
        if delta.input_logprobs:
            self.input_logprobs += delta.input_logprobs
        if delta.output_logprobs:
            self.output_logprobs += delta.output_logprobs
        if delta.routed_experts:
            self._routed_experts.fromlist(delta.routed_experts)
        self._hides_last = delta.finish == "stop" and not self.request.output.keep_stop
        if detokenizer := self._detokenizer:
            kept = start
            for token in tokens[:-1] if self._hides_last else tokens:
                kept += 1
                detokenizer.push(token)
                if detokenizer.matched is not None:
                    # The core may have run on; what it drew since is dropped.
                    del self.token_ids[kept:]
                    del self.output_logprobs[kept:]
                    self.finish_reason = {"type": "stop", "matched": detokenizer.matched}
                    return
        if delta.finish is None:
            return
        if delta.finish == "stop":
            self.finish_reason = {"type": "stop", "matched": self.token_ids[-1]}
        elif delta.finish == "length":
            self.finish_reason = {"type": "length", "length": len(self.token_ids)}
        elif delta.finish == "abort":
            self.finish_reason = _abort("aborted", None, None)
        elif delta.finish == "error":
            self.finish_reason = _abort(delta.error, 500, "InternalServerError")

    def snapshot(self) -> "RequestOutput":
        """What another thread may read while deltas go on arriving."""
        if self.finish_reason:
            return self
        frozen = copy.copy(self)
        frozen.token_ids = self.token_ids.copy()
        frozen.input_logprobs = self.input_logprobs.copy()
        frozen.output_logprobs = self.output_logprobs.copy()
        frozen._detokenizer = copy.copy(self._detokenizer)
        return frozen

    def cost(self, sent_tokens: int | None = None) -> int:
        """Of showing it, or what is new in it, counted in log-probs."""
        params = self.request.params
        positions = len(self.token_ids) - (sent_tokens or 0)
        if sent_tokens is None or self.finish_reason:
            positions += len(self.input_logprobs) + len(self._routed_experts) // IDS_PER_LOGPROB
        if params.return_logprob:
            return positions * (1 + params.top_logprobs + len(params.chosen_token_ids))
        return positions // IDS_PER_LOGPROB

    @property
    def text(self) -> str:
        if self._detokenizer:
            return self._detokenizer.text(self.finish_reason is not None)
        if self._tokenizer is None:
            return ""
        if self._final_text is not None:
            return self._final_text
        ids = self.token_ids[: len(self.token_ids) - self._hides_last]
        skip = self.request.output.skip_special_tokens
        text = whole_text(self._tokenizer, ids, skip, self.request.prompt)
        self._final_text = text if self.finish_reason else None
        return text

    def as_dict(self, sent: Sent | None = None) -> dict[str, Any]:
        """Everything so far, or all that follows what was `sent`."""
        request = self.request
        tokens, characters = sent or (0, 0)
        meta: dict[str, Any] = {
            "id": request.output.rid,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(request.prompt),
            "completion_tokens": len(self.token_ids),
            "cached_tokens": self.last_delta.cached_tokens,
            "num_retractions": self.last_delta.retractions,
            **self._weight_versions(),
            "sampling_seed": request.params.seed,
            "sample_index": request.params.sample_index,
        }
        if self.finish_reason:
            meta["e2e_latency"] = self.last_heard - self.started
            if self._ready.args.speculative_algorithm:
                meta |= self._acceptance()
        if request.params.return_logprob:
            if sent is None or self.finish_reason:
                meta |= self._prompt_tables()
            meta |= self._tables("output", self.output_logprobs[tokens:], [])
            meta["output_token_logprobs_length"] = len(self.output_logprobs)
        if request.return_routed_experts and self.finish_reason:
            meta["routed_experts"] = self._encoded_experts()
        text = {"text": self.text[characters:]} if self._tokenizer else {}
        return {**text, "output_ids": self.token_ids[tokens:], "meta_info": meta}

    @property
    def decode_steps(self) -> int:
        """The prompt's step draws the first token; each later one, a token after its drafts."""
        return max(self._drawn - 1 - self.last_delta.accepted_drafts, 0)

    def _acceptance(self) -> dict[str, float]:
        proposed = self.last_delta.proposed_drafts
        accepted = self.last_delta.accepted_drafts
        return {
            "spec_verify_ct": self.decode_steps,
            "spec_num_proposed_drafts": proposed,
            "spec_num_correct_drafts": accepted,
            "spec_accept_rate": accepted / max(proposed, 1),
            "spec_accept_length": self._drawn / max(self.decode_steps, 1),
        }

    @property
    def weight_version(self) -> str:
        """The last token's."""
        return self._versions[-1][1] if self._versions else self.last_delta.weight_version

    @property
    def spans_versions(self) -> bool:
        return len(self._versions) > 1

    def _weight_versions(self) -> dict[str, Any]:
        """The last token's version and, if there were several, the tokens that each drew."""
        meta: dict[str, Any] = {"weight_version": self.weight_version}
        if self.spans_versions:
            ends = [start for start, _ in self._versions[1:]] + [len(self.token_ids)]
            meta["weight_versions"] = [
                {"version": version, "start": start, "end": end}
                for (start, version), end in zip(self._versions, ends, strict=True)
            ]
        return meta

    def _encoded_experts(self) -> str | None:
        width = self._ready.routed_experts_per_token
        start = self.request.output.routed_experts_start
        stop = len(self.request.prompt) + len(self.token_ids) - 1
        ids = np.array(self._routed_experts[start * width : stop * width], np.int32)
        if width and self._ready.args.routed_experts_layers == "all":
            tokens = max(stop - start, 0)
            if len(ids) < tokens * width:  # aborted in its prompt; readers demand every token
                return None
            has_experts = self._ready.has_experts
            top_k = width // sum(has_experts)
            every_layer = np.zeros((tokens, len(has_experts), top_k), np.int32)
            every_layer[:, has_experts] = ids.reshape(tokens, sum(has_experts), top_k)
            ids = every_layer
        return base64.b64encode(ids.tobytes()).decode()

    def _prompt_tables(self) -> Tables:
        positions = len(self.input_logprobs)
        tables = self._input_tables.get(positions)
        if tables is None:
            start = self.request.params.logprob_start
            unscored = self.request.prompt[start : start + 1] if start >= 0 else []
            tables = self._tables("input", self.input_logprobs, unscored)
        if not self.finish_reason:
            self._input_tables[positions] = tables
        return tables

    def _entries(self, pairs: Iterable[tuple[float, int]]) -> list[list[Any]]:
        """JSON has no infinity, so that is null."""
        lowest = -math.inf
        entries: list[list[Any]] = [
            [None if logprob == lowest else logprob, token, None] for logprob, token in pairs
        ]
        if self._tokenizer and self.request.output.text_in_logprobs:
            for entry in entries:
                entry[2] = self._tokenizer.token_text(entry[1])
        return entries

    def _tables(self, side: str, positions: list[TokenLogprobs], unscored: list[int]) -> Tables:
        """`unscored` is the first prompt token that is reported, which has no log-prob."""
        params = self.request.params
        own = self._entries((-math.inf, token) for token in unscored)
        own += self._entries((item.logprob, item.token_id) for item in positions)
        lists: Tables = {f"{side}_token_logprobs": own}
        for name, wanted, tables in (
            ("top", params.top_logprobs, (item.top for item in positions)),
            ("token_ids", params.chosen_token_ids, (item.chosen for item in positions)),
        ):
            if wanted:
                rows = list(map(self._entries, tables))
                lists[f"{side}_{name}_logprobs"] = [None] * len(unscored) + rows
        return lists


def are_light(outputs: list[RequestOutput]) -> bool:
    """Whether the event loop may show them itself."""
    return len(outputs) <= LIGHT_OUTPUTS and sum(item.cost() for item in outputs) <= LIGHT_COST
