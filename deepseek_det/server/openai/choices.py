"""One answer as an OpenAI choice.

A whole reply is the first and only piece of a stream, so the two cannot differ.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ...chat.parsers.answer import Answer, ToolCall
from ...generation.request_output import LIGHT_COST, RequestOutput
from ...sampling.params import TokenLogprobs
from ...scheduler.request import Request
from ...tokenizer.detokenizer import Detokenizer
from ...tokenizer.tokenizer import Tokenizer
from ..json_writer import quoted, to_json

IMPOSSIBLE = -9999.0  # OpenAI's log-prob for a token that cannot be drawn


def _finite(logprob: float) -> float:
    return IMPOSSIBLE if logprob == -math.inf else logprob


class Choice:
    ids_key = "token_ids"  # SGLang's name for the answer's ids
    text_key = "text"  # in a stream's piece
    is_parsed = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Sent so far:
        self._pieces = 0
        self._scores = 0
        self._tokens = 0

    @property
    def reasoning_tokens(self) -> int:
        return 0

    def piece(
        self, output: RequestOutput, streamed: bool, with_ids: bool = False
    ) -> dict[str, Any]:
        """What is new since the last call."""
        scores = output.output_logprobs[self._scores :]
        ending = output.finish_reason or {}
        piece = {
            "index": output.index,
            **self._text(output, streamed),
            "logprobs": self._logprobs(output, scores)
            if output.request.params.return_logprob
            else None,
            "finish_reason": self._finish_reason(ending.get("type")),
            "matched_stop": ending.get("matched"),
        }
        if with_ids and not self._pieces:
            piece["prompt_token_ids"] = output.request.prompt
        if with_ids:
            piece[self.ids_key] = output.token_ids[self._tokens :]
        self._tokens = len(output.token_ids)
        self._pieces += 1
        self._scores += len(scores)
        if ending:
            piece["seed"] = output.request.params.seed
            piece["sample_index"] = output.request.params.sample_index
        return piece

    def text_json(self, output: RequestOutput) -> str:
        """What a later `piece` would have under `text_key`, in place of that piece."""
        raise NotImplementedError

    def _finish_reason(self, ending: str | None) -> str | None:
        return ending

    def _text(self, output: RequestOutput, streamed: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, output: RequestOutput, scores: Sequence[TokenLogprobs]) -> dict[str, Any]:
        raise NotImplementedError


class Echo(NamedTuple):
    """A prompt's text, and where in it each token starts."""

    text: str
    offsets: list[int]

    @classmethod
    def of_text(cls, tokenizer: Tokenizer, request: Request, text: str) -> Self:
        wants_offsets = request.params.return_logprob
        return cls(text, tokenizer.offsets(text, request.prompt) if wants_offsets else [])

    @classmethod
    def of_ids(cls, tokenizer: Tokenizer, request: Request) -> Self:
        detokenizer = Detokenizer(tokenizer, request.output.skip_special_tokens)
        offsets = [detokenizer.place(token) for token in request.prompt]
        return cls(detokenizer.text(final=True), offsets)


class _Row(NamedTuple):
    token: str
    logprob: float | None
    top: dict[str, float] | None


class TextChoice(Choice):
    def __init__(self, tokenizer: Tokenizer, request: Request, echo: Echo | None) -> None:
        super().__init__(tokenizer)
        self._echo = echo
        self._echoed = echo.text if echo else ""
        self._sent = 0
        self._places = Detokenizer(tokenizer, request.output.skip_special_tokens, request.prompt)

    def _new_text(self, output: RequestOutput) -> str:
        text = output.text
        new = text[self._sent :]
        self._sent = len(text)
        return new

    def text_json(self, output: RequestOutput) -> str:
        return quoted(self._new_text(output))

    def _text(self, output: RequestOutput, streamed: bool) -> dict[str, Any]:
        new = self._new_text(output)
        return {"text": new if self._pieces else self._echoed + new}

    def _logprobs(self, output: RequestOutput, scores: Sequence[TokenLogprobs]) -> dict[str, Any]:
        offsets = [len(self._echoed) + self._places.place(score.token_id) for score in scores]
        rows = [self._row(score) for score in scores]
        if self._echo and not self._pieces:
            # An abort may come before the whole prompt is scored.
            offsets[:0] = self._echo.offsets[: len(output.input_logprobs) + 1]
            unscored = _Row(self._name(output.request.prompt[0]), None, None)
            rows[:0] = [unscored, *map(self._row, output.input_logprobs)]
        return {
            "tokens": [row.token for row in rows],
            "token_logprobs": [row.logprob for row in rows],
            "top_logprobs": [row.top for row in rows],
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # OpenAI's spelling of part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _row(self, score: TokenLogprobs) -> _Row:
        own = self._name(score.token_id)
        table: dict[str, float] = {}
        for logprob, token in score.top:
            name = self._name(token)
            # Two tokens may have the same bytes, or none.
            if token != score.token_id and (name == own or name in table):
                name = f"token_id:{token}"
            table[name] = _finite(logprob)
        table.setdefault(own, _finite(score.logprob))
        return _Row(own, _finite(score.logprob), table)


class ChatChoice(Choice):
    ids_key = "response_token_ids"
    text_key = "delta"
    is_parsed = True

    def __init__(self, tokenizer: Tokenizer, answer: Answer, stream_reasoning: bool) -> None:
        super().__init__(tokenizer)
        self._answer = answer
        self._stream_reasoning = stream_reasoning
        self._reasoning: list[str] = []  # not yet sent

    @property
    def reasoning_tokens(self) -> int:
        return self._answer.reasoning_tokens

    def message(self, output: RequestOutput) -> dict[str, Any]:
        """Of a finished output, in place of its pieces."""
        return dict(self._text(output, streamed=False)["message"])

    def text_json(self, output: RequestOutput) -> str:
        if self._answer.is_plain:
            return f'{{"content":{quoted(self._answer.new_text(output))},"reasoning_content":null}}'
        new = self._text(output, streamed=True)["delta"]
        if len(new) > 2:
            return to_json(new)
        reasoning = quoted(new["reasoning_content"]) if new["reasoning_content"] else "null"
        return f'{{"content":{quoted(new["content"])},"reasoning_content":{reasoning}}}'

    def _finish_reason(self, ending: str | None) -> str | None:
        return "tool_calls" if ending == "stop" and self._answer.calls else ending

    def _text(self, output: RequestOutput, streamed: bool) -> dict[str, Any]:
        first_index = self._answer.calls
        content = []
        calls: list[dict[str, Any]] = []
        for part in self._answer.read(output):
            if isinstance(part, ToolCall):
                function = {"name": part.name, "arguments": part.arguments}
                call = {"id": part.id, "type": "function", "function": function}
                calls.append({"index": first_index + len(calls), **call} if streamed else call)
            elif part.kind == "reasoning":
                self._reasoning.append(part.text)
            else:
                content.append(part.text)
        new: dict[str, Any] = {"content": "".join(content), "reasoning_content": None}
        if self._stream_reasoning or content or calls or output.finish_reason:
            new["reasoning_content"] = "".join(self._reasoning) or None
            self._reasoning.clear()
        if calls:
            new["tool_calls"] = calls
            new["content"] = new["content"] or None
        if not self._pieces:
            new = {"role": "assistant", **new}
        return {"delta" if streamed else "message": new}

    def _logprobs(self, output: RequestOutput, scores: Sequence[TokenLogprobs]) -> dict[str, Any]:
        rows = map(self._row, scores)
        # Many are made as they are written, or the collector would stop every thread to walk them.
        is_light = len(scores) * (1 + output.request.params.top_logprobs) <= LIGHT_COST
        return {"content": list(rows) if is_light else rows}

    def _row(self, score: TokenLogprobs) -> dict[str, Any]:
        top = [self._entry(*pair) for pair in score.top]
        return self._entry(score.logprob, score.token_id) | {"top_logprobs": top}

    def _entry(self, logprob: float, token: int) -> dict[str, Any]:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": _finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }
