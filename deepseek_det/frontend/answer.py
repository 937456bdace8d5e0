"""Gathers a job's updates into SGLang's /generate answer."""

import base64
import math
import time
from array import array
from typing import Any

from ..engine.messages import Ready, Score, Update
from .detokenizer import Detokenizer, whole_text
from .parsing import Question
from .tokenizer import Tokenizer


class Answer:
    def __init__(self, question: Question, index: int, ready: Ready, tokenizer: Tokenizer | None) -> None:
        self.question, self.index, self._ready, self._tokenizer = question, index, ready, tokenizer
        self.token_ids: list[int] = []
        self.input_scores: list[Score] = []
        self.output_scores: list[Score] = []
        self.finish_reason: dict[str, Any] | None = None
        self.last = Update(question.job.id)
        self.started = self.updated = time.perf_counter()
        self._routed_experts = array("i")
        self._text_ids: list[int] = []
        self._detokenizer = None
        if tokenizer and question.job.incremental:
            self._detokenizer = Detokenizer(tokenizer, question.stops, question.skip_special_tokens, question.keep_stop)

    def apply(self, update: Update) -> None:
        self.last, self.updated = update, time.perf_counter()
        self.input_scores += update.input_scores
        self.output_scores += update.output_scores
        self._routed_experts.extend(update.routed_experts)
        for count, token in enumerate(update.token_ids, 1):
            self.token_ids.append(token)
            if update.finish == "stop" and count == len(update.token_ids) and not self.question.keep_stop:
                break
            self._text_ids.append(token)
            if self._detokenizer:
                self._detokenizer.push(token)
                if self._detokenizer.matched is not None:  # the core may have run on; what it drew since is dropped
                    del self.output_scores[len(self.token_ids) :]
                    self.finish_reason = {"type": "stop", "matched": self._detokenizer.matched}
                    return
        if update.finish == "stop":
            self.finish_reason = {"type": "stop", "matched": self.token_ids[-1]}
        elif update.finish == "length":
            self.finish_reason = {"type": "length", "length": len(self.token_ids)}
        elif update.finish == "abort":
            self.finish_reason = {"type": "abort", "message": "aborted", "status_code": None, "err_type": None}
        elif update.finish:
            self.finish_reason = {
                "type": "abort",
                "message": update.error,
                "status_code": 500,
                "err_type": "InternalServerError",
            }

    @property
    def text(self) -> str:
        if self._detokenizer:
            return self._detokenizer.text(final=self.finish_reason is not None)
        return whole_text(self._tokenizer, self._text_ids, self.question.skip_special_tokens) if self._tokenizer else ""

    def as_dict(self) -> dict[str, Any]:
        """Everything so far."""
        job = self.question.job
        meta: dict[str, Any] = {
            "id": self.question.rid,
            "finish_reason": self.finish_reason,
            "prompt_tokens": len(job.prompt),
            "completion_tokens": len(self.token_ids),
            "cached_tokens": self.last.cached_tokens,
            "num_retractions": self.last.retractions,
            "weight_version": self.last.weight_version,
            "sampling_seed": job.seed,
            "sample_index": job.sample_index,
        }
        if self.finish_reason:
            meta["e2e_latency"] = self.updated - self.started
        if job.return_logprob:
            meta |= self._logprob_lists("input", self.input_scores) | self._logprob_lists("output", self.output_scores)
            meta["output_token_logprobs_length"] = len(self.output_scores)
        if job.return_routed_experts and self.finish_reason:
            width, stop = self._ready.routed_experts_per_token, len(job.prompt) + len(self.token_ids) - 1
            ids = self._routed_experts[self.question.routed_experts_start * width : stop * width]
            meta["routed_experts"] = base64.b64encode(ids.tobytes()).decode()
        text = {"text": self.text} if self._tokenizer else {}
        return {**text, "output_ids": list(self.token_ids), "meta_info": meta}

    def _entry(self, logprob: float | None, token: int) -> list[Any]:
        text = self._tokenizer.decode([token], False) if self._tokenizer and self.question.text_in_logprobs else None
        return [None if logprob == -math.inf else logprob, token, text]  # JSON has no infinity

    def _logprob_lists(self, side: str, scores: list[Score]) -> dict[str, list[Any]]:
        job = self.question.job
        # The first prompt token that is reported has no score.
        unscored = (
            job.prompt[job.logprob_start : job.logprob_start + 1] if side == "input" and job.logprob_start >= 0 else []
        )
        own = [self._entry(None, token) for token in unscored] + [self._entry(*score[:2]) for score in scores]
        lists: dict[str, list[Any]] = {f"{side}_token_logprobs": own}
        for name, wanted, tables in (
            ("top", job.top_logprobs, (score[2] for score in scores)),
            ("token_ids", job.chosen_token_ids, (score[3] for score in scores)),
        ):
            if wanted:
                rows = [[self._entry(*entry) for entry in table] for table in tables]
                lists[f"{side}_{name}_logprobs"] = [None] * len(unscored) + rows
        return lists
