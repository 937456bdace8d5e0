"""Renders answers as the choices of a completion or a chat.

A whole reply's choice is the first and only piece of a stream, so the two cannot differ.
"""

import math
import time
from abc import abstractmethod
from typing import ClassVar

from ...generation.generation import Sample
from ...generation.protocol import Json
from ...generation.renderer import Renderer
from ...generation.request_output import Update
from ..replies import raise_if_failed
from .request import OpenAIRequest, ResponseFormat

IMPOSSIBLE = -9999.0  # OpenAI's log-prob for a token that cannot be drawn


def finite(logprob: float) -> float:
    return IMPOSSIBLE if logprob == -math.inf else logprob


class ChoicesRequest(OpenAIRequest):
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False


class ChoicesRenderer(Renderer):
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]
    ids_key: ClassVar[str]  # SGLang's name for an answer's token ids

    def __init__(self, samples: list[Sample], body: ChoicesRequest, head: Json) -> None:
        super().__init__(samples)
        self._body = body
        kind = self.chunk_object if self.is_streamed else self.reply_object
        self._head = head | {"object": kind, "created": int(time.time())}
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0
        self.reasoning_tokens = 0

    @abstractmethod
    def text_fields(self, update: Update) -> Json:
        """Return the fields of a choice that hold the update's text."""

    @abstractmethod
    def logprobs(self, update: Update) -> Json: ...

    def finish_reason(self, index: int, ending: str) -> str:
        return ending

    def choice(self, update: Update) -> Json:
        output = update.output
        request = output.request
        raise_if_failed(output)
        choice = {
            "index": output.index,
            **self.text_fields(update),
            "logprobs": self.logprobs(update) if request.params.return_logprob else None,
            "finish_reason": None,
            "matched_stop": None,
        }
        if self._body.return_token_ids:
            choice[self.ids_key] = update.token_ids
            if update.is_first:
                choice["prompt_token_ids"] = request.prompt
        if ending := output.finish_reason:
            choice |= {
                "finish_reason": self.finish_reason(output.index, ending["type"]),
                "matched_stop": ending.get("matched"),
                "seed": request.params.seed,
                "sample_index": request.params.sample_index,
                **output.weight_versions(),
            }
        # A prompt counts once, however many samples it has.
        if update.is_first and output.index % self._body.n == 0:
            self._prompt_tokens += len(request.prompt)
            self._cached_tokens += output.last_delta.cached_tokens
        self._completion_tokens += len(output.token_ids) - update.shown_tokens
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "reasoning_tokens": self.reasoning_tokens,  # SGLang's place for it
        }

    def whole(self, updates: list[Update]) -> Json:
        choices = list(map(self.choice, updates))
        # SGLang's `metadata` speaks for all choices, so it names no version if theirs differ.
        first, *others = (update.output.weight_versions() for update in updates)
        metadata = first if all(other == first for other in others) else {"weight_version": None}
        return self._head | {"choices": iter(choices), "usage": self._usage(), "metadata": metadata}

    def events(self, update: Update) -> list[Json]:
        choices = [self.choice(update)]
        usage = self._usage() if self._body.stream_options.continuous_usage_stats else None
        return [{**self._head, "choices": choices, "usage": usage}]

    def closing(self) -> list[Json]:
        if not self._body.stream_options.include_usage:
            return []
        return [self._head | {"choices": [], "usage": self._usage()}]
