"""Gathers a request's deltas into SGLang's /generate answer."""

import base64
import math
import time
from array import array
from typing import Any

from ..engine.messages import Ready
from ..sampling.params import TokenLogprobs
from ..scheduler.request import OutputDelta, Request
from .detokenizer import Detokenizer, whole_text
from .tokenizer import Tokenizer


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
        self.last_delta = OutputDelta(request.id)
        self.started = time.perf_counter()
        self.last_heard = self.started
        self._ready = ready
        self._tokenizer = tokenizer
        self._routed_experts = array("i")
        self._text_ids: list[int] = []
        self._detokenizer = None
        if tokenizer and request.incremental:
            shown = request.output
            self._detokenizer = Detokenizer(
                tokenizer, shown.stop_strings, shown.skip_special_tokens, shown.keep_stop
            )

    def apply(self, delta: OutputDelta) -> None:
        self.last_delta = delta
        self.last_heard = time.perf_counter()
        self.input_logprobs += delta.input_logprobs
        self.output_logprobs += delta.output_logprobs
        self._routed_experts.extend(delta.routed_experts)
        hides_last = delta.finish == "stop" and not self.request.output.keep_stop
        for count, token in enumerate(delta.token_ids, 1):
            self.token_ids.append(token)
            if hides_last and count == len(delta.token_ids):
                break
            self._text_ids.append(token)
            if self._detokenizer:
                self._detokenizer.push(token)
                if self._detokenizer.matched is not None:
                    # The core may have run on; what it drew since is dropped.
                    del self.output_logprobs[len(self.token_ids) :]
                    self.finish_reason = {"type": "stop", "matched": self._detokenizer.matched}
                    return
        if delta.finish == "stop":
            self.finish_reason = {"type": "stop", "matched": self.token_ids[-1]}
        elif delta.finish == "length":
            self.finish_reason = {"type": "length", "length": len(self.token_ids)}
        elif delta.finish == "abort":
            self.finish_reason = _abort("aborted", None, None)
        elif delta.finish == "error":
            self.finish_reason = _abort(delta.error, 500, "InternalServerError")

    @property
    def text(self) -> str:
        if self._detokenizer:
            return self._detokenizer.text(final=self.finish_reason is not None)
        if self._tokenizer is None:
            return ""
        return whole_text(self._tokenizer, self._text_ids, self.request.output.skip_special_tokens)

    def as_dict(self) -> dict[str, Any]:
        """Everything so far."""
        request = self.request
        meta: dict[str, Any] = {
            "id": request.output.rid,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(request.prompt),
            "completion_tokens": len(self.token_ids),
            "cached_tokens": self.last_delta.cached_tokens,
            "num_retractions": self.last_delta.retractions,
            "weight_version": self.last_delta.weight_version,
            "sampling_seed": request.params.seed,
            "sample_index": request.params.sample_index,
        }
        if self.finish_reason:
            meta["e2e_latency"] = self.last_heard - self.started
        if request.params.return_logprob:
            start = request.params.logprob_start
            unscored = request.prompt[start : start + 1] if start >= 0 else []
            meta |= self._logprob_lists("input", self.input_logprobs, unscored)
            meta |= self._logprob_lists("output", self.output_logprobs, [])
            meta["output_token_logprobs_length"] = len(self.output_logprobs)
        if request.return_routed_experts and self.finish_reason:
            width = self._ready.routed_experts_per_token
            stop = len(request.prompt) + len(self.token_ids) - 1
            ids = self._routed_experts[request.output.routed_experts_start * width : stop * width]
            meta["routed_experts"] = base64.b64encode(ids.tobytes()).decode()
        text = {"text": self.text} if self._tokenizer else {}
        return {**text, "output_ids": list(self.token_ids), "meta_info": meta}

    def _entry(self, logprob: float | None, token: int) -> list[Any]:
        text = None
        if self._tokenizer and self.request.output.text_in_logprobs:
            text = self._tokenizer.decode([token], False)
        return [None if logprob == -math.inf else logprob, token, text]  # JSON has no infinity

    def _logprob_lists(
        self, side: str, positions: list[TokenLogprobs], unscored: list[int]
    ) -> dict[str, list[Any]]:
        """`unscored` is the first prompt token that is reported, which has no log-prob."""
        params = self.request.params
        own = [self._entry(None, token) for token in unscored]
        own += [self._entry(item.logprob, item.token_id) for item in positions]
        lists: dict[str, list[Any]] = {f"{side}_token_logprobs": own}
        for name, wanted, tables in (
            ("top", params.top_logprobs, (item.top for item in positions)),
            ("token_ids", params.chosen_token_ids, (item.chosen for item in positions)),
        ):
            if wanted:
                rows = [[self._entry(*pair) for pair in table] for table in tables]
                lists[f"{side}_{name}_logprobs"] = [None] * len(unscored) + rows
        return lists
