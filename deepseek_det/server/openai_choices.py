"""One answer as an OpenAI choice.

A whole reply is the first and only piece of a stream, so the two cannot differ.
"""

import math
from collections.abc import Sequence
from typing import Any

from ..frontend.detokenizer import INCOMPLETE, Detokenizer
from ..frontend.reasoning import split_reasoning
from ..frontend.request_output import RequestOutput
from ..frontend.tokenizer import Tokenizer
from ..sampling.params import TokenLogprobs

IMPOSSIBLE = -9999.0  # OpenAI's log-prob for a token that cannot be drawn


def _finite(logprob: float) -> float:
    return IMPOSSIBLE if logprob == -math.inf else logprob


class Choice:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Sent so far:
        self._pieces = 0
        self._scores = 0

    def piece(self, output: RequestOutput, streamed: bool) -> dict[str, Any]:
        """What is new since the last call."""
        scores = output.output_logprobs[self._scores :]
        ending = output.finish_reason or {}
        piece = {
            "index": output.index,
            **self._text(output, streamed),
            "logprobs": self._logprobs(output, scores)
            if output.request.params.return_logprob
            else None,
            "finish_reason": ending.get("type"),
            "matched_stop": ending.get("matched"),
        }
        self._pieces += 1
        self._scores += len(scores)
        return piece | {"seed": output.request.params.seed} if ending else piece

    def _token(self, token: int) -> str:
        return self._tokenizer.decode([token], False)

    def _text(self, output: RequestOutput, streamed: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, output: RequestOutput, scores: Sequence[TokenLogprobs]) -> dict[str, Any]:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, echo: str | None) -> None:
        """`echo` is the prompt's text, if it is to be repeated."""
        super().__init__(tokenizer)
        self._echo = echo
        self._skip = skip_special_tokens
        self._sent = 0
        self._places = Detokenizer(tokenizer, (), skip_special_tokens, False)

    def _text(self, output: RequestOutput, streamed: bool) -> dict[str, Any]:
        text = output.text
        new = text[self._sent :]
        self._sent = len(text)
        return {"text": new if self._pieces else (self._echo or "") + new}

    def _logprobs(self, output: RequestOutput, scores: Sequence[TokenLogprobs]) -> dict[str, Any]:
        offsets = [len(self._echo or "") + self._places.place(score.token_id) for score in scores]
        rows = [self._row(score) for score in scores]
        if self._echo is not None and not self._pieces:
            prompt = output.request.prompt
            places = Detokenizer(self._tokenizer, (), self._skip, False)
            # An abort may come before the whole prompt is scored.
            scored = prompt[: len(output.input_logprobs) + 1]
            offsets[:0] = map(places.place, scored)
            rows[:0] = [
                (self._token(prompt[0]), None, None),
                *map(self._row, output.input_logprobs),
            ]
        columns = ("tokens", "token_logprobs", "top_logprobs")
        return {name: [row[i] for row in rows] for i, name in enumerate(columns)} | {
            "text_offset": offsets
        }

    def _row(self, score: TokenLogprobs) -> tuple[str, float | None, dict[str, float] | None]:
        logprob, token, top, _ = score
        table: dict[str, float] = {}
        for value, candidate in (*top, (logprob, token)):
            # Tokens may share a text; the likeliest keeps it.
            table.setdefault(self._token(candidate), _finite(value))
        return self._token(token), _finite(logprob), table


class ChatChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, inside: bool | None, stream_reasoning: bool) -> None:
        """`inside` tells whether the answer starts as reasoning;
        with None, reasoning is not split off.
        """
        super().__init__(tokenizer)
        self._inside = inside
        self._stream_reasoning = stream_reasoning
        self._reasoning_sent = 0
        self._content_sent = 0

    def _text(self, output: RequestOutput, streamed: bool) -> dict[str, Any]:
        text = output.text
        final = output.finish_reason is not None
        reasoning, content = (
            ("", text) if self._inside is None else split_reasoning(text, self._inside, final)
        )
        if not (self._stream_reasoning or content or final):
            reasoning = ""
        new = {
            "content": content[self._content_sent :],
            "reasoning_content": reasoning[self._reasoning_sent :] or None,
        }
        self._reasoning_sent = len(reasoning)
        self._content_sent = len(content)
        return {
            "delta" if streamed else "message": new
            if self._pieces
            else {"role": "assistant", **new}
        }

    def _logprobs(self, output: RequestOutput, scores: Sequence[TokenLogprobs]) -> dict[str, Any]:
        rows = [
            self._entry(score.logprob, score.token_id)
            | {"top_logprobs": [self._entry(*pair) for pair in score.top]}
            for score in scores
        ]
        return {"content": rows}

    def _entry(self, logprob: float, token: int) -> dict[str, Any]:
        text = self._token(token)
        return {
            "token": text,
            "logprob": _finite(logprob),
            "bytes": None if INCOMPLETE in text else [*text.encode()],
        }
