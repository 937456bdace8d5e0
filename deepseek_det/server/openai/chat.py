"""POST /v1/chat/completions."""

import itertools
from collections import defaultdict
from dataclasses import replace
from typing import Literal

from ...chat.chat import Chat
from ...chat.chat_request import chat_samples
from ...chat.conversation import Conversation, ToolCall
from ...chat.parsers.reader import CallEnd
from ...generation.builder import RequestBuilder
from ...generation.generation import Reports
from ...generation.protocol import ALWAYS_OFF, Json, TokenCount, TopLogprobs, refusal
from ...generation.request_output import Update
from ...sampling.params import TokenLogprobs
from .chat_fields import ChatFields
from .choices import ChoicesRenderer, ChoicesRequest, finite


class ChatRequest(ChoicesRequest, ChatFields):
    always_off = [*ALWAYS_OFF, "add_special_tokens"]  # the template writes them

    max_completion_tokens: TokenCount | None = None  # it wins over max_tokens
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    parallel_tool_calls: bool = True
    verbosity: Literal["medium"] = "medium"

    def spelling(self, name: str) -> str:
        if name == "max_new_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return super().spelling(name)

    def conversation(self) -> Conversation:
        return replace(
            super().conversation(),
            parallel_calls=self.parallel_tool_calls,
            answer_schema=self.response_format.enforced if self.response_format else None,
            separate_reasoning=self.separate_reasoning,
        )


class ChatRenderer(ChoicesRenderer):
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    ids_key = "response_token_ids"

    def __init__(self, builder: RequestBuilder, chat: Chat, fields: Json) -> None:
        body = ChatRequest.read(fields)
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "needs logprobs to be true", body.top_logprobs)
        if body.max_completion_tokens is not None:
            body = body.model_copy(update={"max_new_tokens": body.max_completion_tokens})
        self._tokenizer = builder.tokenizer_for("this route")
        head = body.head(builder, "chatcmpl-")
        request = chat_samples(
            builder,
            chat,
            body.conversation(),
            sampling=body,
            rid=head["id"],
            stream=body.stream,
            cache_salt=body.cache_salt,
            reports=Reports(
                body.logprobs, top_logprobs=body.top_logprobs, top_field="top_logprobs"
            ),
        )
        super().__init__(request.samples, body, head)
        self._parsers = request.parsers
        self._streams_reasoning = body.stream_reasoning
        self._unsent_reasoning: dict[int, str] = defaultdict(str)

    def message(self, update: Update) -> Json:
        """Return the message of a whole answer, or a stream's delta."""
        index = update.output.index
        parser = self._parsers[index]
        earlier_calls = parser.call_count
        places = itertools.count(earlier_calls)
        earlier_tokens = parser.reasoning_tokens
        content = ""
        calls: list[Json] = []
        for part in parser.read(update):
            if isinstance(part, ToolCall):
                place = {"index": next(places)} if self.is_streamed else {}
                calls.append(place | part.as_json())
            elif isinstance(part, CallEnd):
                continue
            elif part.kind == "arguments":
                calls = calls or [{"index": earlier_calls - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += part.text
            elif part.kind == "reasoning":
                self._unsent_reasoning[index] += part.text
            else:
                content += part.text
        self.reasoning_tokens += parser.reasoning_tokens - earlier_tokens
        message: Json = {"content": content, "reasoning_content": None}
        if self._streams_reasoning or content or calls or update.output.finish_reason:
            message["reasoning_content"] = self._unsent_reasoning.pop(index, None)
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        return {"role": "assistant", **message} if update.is_first else message

    def text_fields(self, update: Update) -> Json:
        return {"delta" if self.is_streamed else "message": self.message(update)}

    def finish_reason(self, index: int, ending: str) -> str:
        return "tool_calls" if ending == "stop" and self._parsers[index].call_count else ending

    def logprobs(self, update: Update) -> Json:
        return {"content": map(self._row, update.logprobs)}

    def _row(self, score: TokenLogprobs) -> Json:
        top = [self._entry(*pair) for pair in score.top]
        return self._entry(score.logprob, score.token_id) | {"top_logprobs": top}

    def _entry(self, logprob: float, token: int) -> Json:
        return {
            "token": self._tokenizer.token_text(token),
            "logprob": finite(logprob),
            "bytes": list(self._tokenizer.token_bytes(token)),
        }
