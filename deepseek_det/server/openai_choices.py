"""One answer as an OpenAI choice. A whole reply is the first and only piece of a stream, so the two cannot differ."""

import math
from collections.abc import Sequence
from typing import Any

from ..engine.messages import Entry, Score
from ..frontend.answer import Answer
from ..frontend.detokenizer import INCOMPLETE, Detokenizer
from ..frontend.reasoning import split_reasoning
from ..frontend.tokenizer import Tokenizer

IMPOSSIBLE = -9999.0  # OpenAI's log-prob for a token that cannot be drawn


def _finite(logprob: float) -> float:
    return IMPOSSIBLE if logprob == -math.inf else logprob


class Choice:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pieces = self._scores = 0  # sent so far

    def piece(self, answer: Answer, streamed: bool) -> dict[str, Any]:
        """What is new since the last call."""
        scores, ending = answer.output_scores[self._scores :], answer.finish_reason or {}
        piece = {
            "index": answer.index,
            **self._text(answer, streamed),
            "logprobs": self._logprobs(answer, scores) if answer.question.job.return_logprob else None,
            "finish_reason": ending.get("type"),
            "matched_stop": ending.get("matched"),
        }
        self._pieces, self._scores = self._pieces + 1, self._scores + len(scores)
        return piece | {"seed": answer.question.job.seed} if ending else piece

    def _token(self, token: int) -> str:
        return self._tokenizer.decode([token], False)

    def _text(self, answer: Answer, streamed: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, answer: Answer, scores: Sequence[Score]) -> dict[str, Any]:
        raise NotImplementedError


class TextChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, echo: str | None) -> None:
        """`echo` is the prompt's text, if it is to be repeated."""
        super().__init__(tokenizer)
        self._echo, self._skip, self._sent = echo, skip_special_tokens, 0
        self._places = Detokenizer(tokenizer, (), skip_special_tokens, False)

    def _text(self, answer: Answer, streamed: bool) -> dict[str, Any]:
        text = answer.text
        new, self._sent = text[self._sent :], len(text)
        return {"text": new if self._pieces else (self._echo or "") + new}

    def _logprobs(self, answer: Answer, scores: Sequence[Score]) -> dict[str, Any]:
        offsets = [len(self._echo or "") + self._places.place(score[1]) for score in scores]
        rows = [self._row(score) for score in scores]
        if self._echo is not None and not self._pieces:
            prompt, places = answer.question.job.prompt, Detokenizer(self._tokenizer, (), self._skip, False)
            scored = prompt[: len(answer.input_scores) + 1]  # an abort may come before the whole prompt is scored
            offsets[:0] = map(places.place, scored)
            rows[:0] = [(self._token(prompt[0]), None, None), *map(self._row, answer.input_scores)]
        columns = ("tokens", "token_logprobs", "top_logprobs")
        return {name: [row[i] for row in rows] for i, name in enumerate(columns)} | {"text_offset": offsets}

    def _row(self, score: Score) -> tuple[str, float | None, dict[str, float] | None]:
        logprob, token, top, _ = score
        table: dict[str, float] = {}
        for value, candidate in (*top, (logprob, token)):
            table.setdefault(self._token(candidate), _finite(value))  # tokens may share a text; the likeliest keeps it
        return self._token(token), _finite(logprob), table


class ChatChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, inside: bool | None, stream_reasoning: bool) -> None:
        """`inside` tells whether the answer starts as reasoning; with None, reasoning is not split off."""
        super().__init__(tokenizer)
        self._inside, self._stream_reasoning = inside, stream_reasoning
        self._sent = 0, 0

    def _text(self, answer: Answer, streamed: bool) -> dict[str, Any]:
        text, final = answer.text, answer.finish_reason is not None
        reasoning, content = ("", text) if self._inside is None else split_reasoning(text, self._inside, final)
        if not (self._stream_reasoning or content or final):
            reasoning = ""
        new = {"content": content[self._sent[1] :], "reasoning_content": reasoning[self._sent[0] :] or None}
        self._sent = len(reasoning), len(content)
        return {"delta" if streamed else "message": new if self._pieces else {"role": "assistant", **new}}

    def _logprobs(self, answer: Answer, scores: Sequence[Score]) -> dict[str, Any]:
        rows = [self._entry(score[:2]) | {"top_logprobs": list(map(self._entry, score[2]))} for score in scores]
        return {"content": rows}

    def _entry(self, entry: Entry) -> dict[str, Any]:
        text = self._token(entry[1])
        return {"token": text, "logprob": _finite(entry[0]), "bytes": None if INCOMPLETE in text else [*text.encode()]}
