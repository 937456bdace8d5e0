"""Gathers a request's deltas into its answer, and says what is new in that."""

import copy
import time
from array import array
from typing import NamedTuple

from ..sampling.params import TokenLogprobs
from ..scheduler.request import OutputDelta
from ..tokenizer.detokenizer import Detokenizer, whole_text
from ..tokenizer.tokenizer import Tokenizer
from .generation import Sample
from .offload import IDS_PER_UNIT
from .protocol import Json


def _abort(message: str, status_code: int | None, err_type: str | None) -> Json:
    return {"type": "abort", "message": message, "status_code": status_code, "err_type": err_type}


class RequestOutput:
    def __init__(self, sample: Sample, index: int, tokenizer: Tokenizer | None) -> None:
        self.sample = sample
        self.request = sample.request
        self.generation = sample.generation
        self.index = index  # among the answers to its body
        self.tokenizer = tokenizer
        self.token_ids: list[int] = []
        self.input_logprobs: list[TokenLogprobs] = []
        self.output_logprobs: list[TokenLogprobs] = []
        self.routed_experts = array("i")
        self.finish_reason: Json | None = None
        self.drawn = 0  # tokens, counting those behind a stop string
        self.unrecorded = ""  # why it is not in the server's transcript, if it should be
        self.last_delta = OutputDelta(self.request.id)
        self.started = time.perf_counter()
        self.last_heard = self.started
        self._versions: tuple[tuple[int, str], ...] = ()  # each with the first token that it drew
        self._hides_last = False
        self._final_text: str | None = None
        self._detokenizer = None
        if tokenizer and self.request.incremental:
            sampling = self.generation.sampling
            self._detokenizer = Detokenizer(
                tokenizer,
                sampling.skip_special_tokens,
                self.request.prompt,
                sampling.stop,
                sampling.no_stop_trim,
                sampling.min_new_tokens,
            )

    def apply(self, delta: OutputDelta) -> None:
        self.last_delta = delta
        self.last_heard = time.perf_counter()
        tokens = delta.token_ids
        start = len(self.token_ids)
        if tokens and not (self._versions and self._versions[-1][1] == delta.weight_version):
            self._versions += ((start, delta.weight_version),)
        self.token_ids += tokens
        self.drawn += len(tokens)
        if delta.input_logprobs:
            self.input_logprobs += delta.input_logprobs
        if delta.output_logprobs:
            self.output_logprobs += delta.output_logprobs
        if delta.routed_experts:
            self.routed_experts.fromlist(delta.routed_experts)
        self._hides_last = delta.finish == "stop" and not self.generation.sampling.no_stop_trim
        if detokenizer := self._detokenizer:
            kept = start
            for token in tokens[:-1] if self._hides_last else tokens:
                kept += 1
                detokenizer.push(token)
                if detokenizer.matched is not None:
                    # The engine may have run on, and what it drew since is dropped.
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
        """Return a copy that another thread may read while deltas go on arriving."""
        if self.finish_reason:
            return self
        frozen = copy.copy(self)
        frozen.token_ids = self.token_ids.copy()
        frozen.input_logprobs = self.input_logprobs.copy()
        frozen.output_logprobs = self.output_logprobs.copy()
        frozen._detokenizer = copy.copy(self._detokenizer)
        return frozen

    @property
    def text(self) -> str:
        if self._detokenizer:
            return self._detokenizer.text(self.finish_reason is not None)
        if self.tokenizer is None:
            return ""
        if self._final_text is not None:
            return self._final_text
        ids = self.token_ids[: len(self.token_ids) - self._hides_last]
        skip = self.generation.sampling.skip_special_tokens
        text = whole_text(self.tokenizer, ids, skip, self.request.prompt)
        self._final_text = text if self.finish_reason else None
        return text

    @property
    def decode_steps(self) -> int:
        """The steps after the prompt's, each of which drew one token beside its accepted drafts."""
        return max(self.drawn - 1 - self.last_delta.accepted_drafts, 0)

    def weight_versions(self) -> Json:
        """Return the last token's version and, if there were several, the tokens that each drew."""
        if len(self._versions) < 2:
            version = self._versions[0][1] if self._versions else self.last_delta.weight_version
            return {"weight_version": version}
        ends = [start for start, _ in self._versions[1:]] + [len(self.token_ids)]
        spans = [
            {"version": version, "start": start, "end": end}
            for (start, version), end in zip(self._versions, ends, strict=True)
        ]
        return {"weight_version": self._versions[-1][1], "weight_versions": spans}


class Update(NamedTuple):
    """The event that a renderer is given: what is new in one answer. By default, all of it is."""

    output: RequestOutput
    is_first: bool = True
    shown_tokens: int = 0
    shown_characters: int = 0

    @property
    def token_ids(self) -> list[int]:
        return self.output.token_ids[self.shown_tokens :]

    @property
    def logprobs(self) -> list[TokenLogprobs]:
        return self.output.output_logprobs[self.shown_tokens :]

    @property
    def text(self) -> str:
        return self.output.text[self.shown_characters :]

    @property
    def cost(self) -> int:
        output = self.output
        params = output.request.params
        positions = len(output.token_ids) - self.shown_tokens
        ids = 0
        if self.is_first or output.finish_reason:
            positions += len(output.input_logprobs)
            ids = len(output.request.prompt) + len(output.routed_experts)
        return (
            positions * (1 + params.top_logprobs + len(params.chosen_token_ids))
            + ids // IDS_PER_UNIT
        )

    def following(self) -> "Update":
        """Return the update that will hold what comes after this one."""
        output = self.output
        return Update(output, False, len(output.token_ids), len(output.text))
