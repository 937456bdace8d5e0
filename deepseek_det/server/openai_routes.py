"""OpenAI's routes. Each body is reworded as one for /generate and parsed as such, so a setting means the same."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..errors import RequestError
from ..frontend import limits
from ..frontend.answer import Answer
from ..frontend.chat import Chat
from ..frontend.client import Client
from ..frontend.parsing import LABELS, OPENAI_SPELLINGS, Question
from ..frontend.reasoning import starts_in_reasoning
from ..frontend.tokenizer import Tokenizer
from ..frontend.values import Values, shown
from . import schemas
from .bodies import read_body
from .openai_choices import ChatChoice, Choice, TextChoice
from .replies import EventStream, json_reply, raise_if_failed, while_connected

# The names that errors use.
NAMES = {"sampling_params": ""} | {ours: theirs for theirs, ours in OPENAI_SPELLINGS.items()}


def _reworded(body: Values, schema: schemas.Schema, id_prefix: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """What the two routes share."""
    body.allow_only([*schema["properties"], *LABELS])
    body.section("response_format").choice("type", ["text"], "text")
    options = body.section("stream_options")
    options.allow_only([*schemas.STREAM_OPTIONS["properties"], "include_obfuscation"])
    for key in schemas.STREAM_OPTIONS["properties"]:
        options.flag(key)
    if body.get("model") is not None:
        body.text("model")
    spellings = {key: key for key in schemas.SHARED_SAMPLING} | NAMES
    sampling = {ours: body.get(theirs) for ours, theirs in spellings.items() if theirs and body.get(theirs) is not None}
    rid = f"{id_prefix}-{uuid.uuid4().hex}" if body.get("rid") is None else body.text("rid", limits.RID_LENGTH)
    return {"sampling_params": {**defaults, **sampling}, "rid": rid, "stream": body.flag("stream")}


def _tokenizer(client: Client) -> Tokenizer:
    if client.tokenizer is None:
        raise RequestError("this route needs a tokenizer, and --skip-tokenizer-init is set; use /generate")
    return client.tokenizer


class _Usage:
    """A prompt counts once, however many samples it has."""

    def __init__(self) -> None:
        self._prompt = self._cached = self._completion = 0
        self._counted: dict[int, int] = {}

    def add(self, answers: Iterable[Answer]) -> dict[str, Any]:
        for answer in answers:
            if answer.index not in self._counted and answer.question.job.sample_index == 0:
                self._prompt += len(answer.question.job.prompt)
                self._cached += answer.last.cached_tokens
            self._completion += len(answer.token_ids) - self._counted.get(answer.index, 0)
            self._counted[answer.index] = len(answer.token_ids)
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._completion,
            "total_tokens": self._prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }


@dataclass
class _Exchange:
    """One parsed request, ready to be answered whole or as a stream."""

    client: Client
    body: Values
    rid: str
    questions: list[Question]
    choices: list[Choice]

    async def reply(self, request: Request, kind: str, chunk_kind: str) -> Response:
        head = {
            "id": self.rid, "created": int(time.time()), "model": self.client.model_name,
            "system_fingerprint": self.client.ready.fingerprint,
        }  # fmt: skip
        if self.body.flag("stream"):
            self.client.check_room(len(self.questions))  # while a refusal can still have a status
            return EventStream(self._chunks(head | {"object": chunk_kind}))
        answers = await while_connected(request.receive, self.client.complete(self.questions))
        return await asyncio.to_thread(self._whole, head | {"object": kind}, answers)

    def _whole(self, head: dict[str, Any], answers: list[Answer]) -> Response:
        for answer in answers:
            raise_if_failed(answer)
        choices = [self.choices[answer.index].piece(answer, streamed=False) for answer in answers]
        metadata = {"weight_version": answers[0].last.weight_version}
        return json_reply(head | {"choices": choices, "usage": _Usage().add(answers), "metadata": metadata})

    async def _chunks(self, head: dict[str, Any]) -> AsyncGenerator[Any, None]:
        options, usage = self.body.section("stream_options"), _Usage()
        always = options.flag("continuous_usage_stats")
        async with aclosing(self.client.answers(self.questions)) as answers:
            async for answer in answers:
                raise_if_failed(answer)
                piece, so_far = self.choices[answer.index].piece(answer, streamed=True), usage.add([answer])
                yield head | {"choices": [piece], "usage": so_far if always else None}
        if options.flag("include_usage"):
            yield head | {"choices": [], "usage": usage.add([])}


async def _completion(client: Client, body: Values) -> _Exchange:
    tokenizer, prompt, echo = _tokenizer(client), body.get("prompt"), body.flag("echo")
    request = _reworded(body, schemas.COMPLETION, "cmpl", {"max_new_tokens": 16})
    if not isinstance(prompt, str | list):
        raise body.refuse("prompt", "must be a text, a list of token ids, or a list of either")
    if body.integer("best_of", 1, 1, limits.SAMPLES) not in (1, body.get("n")):
        raise body.refuse("best_of", "must be 1 or n")
    texts = [prompt] if isinstance(prompt, str) else prompt if prompt and isinstance(prompt[0], str) else None
    request["text" if texts else "input_ids"] = prompt
    if body.get("logprobs") is not None:
        request |= {"return_logprob": True, "top_logprobs_num": body.get("logprobs"), "logprob_start_len": echo - 1}
    names = NAMES | {"text": "prompt", "input_ids": "prompt", "top_logprobs_num": "logprobs"}
    questions, _ = await client.parse(request, names)
    skip, samples, echoes = questions[0].skip_special_tokens, int(body.get("n", 1)), texts
    if echo and not texts:
        echoes = await asyncio.to_thread(lambda: [tokenizer.decode(q.job.prompt, skip) for q in questions[::samples]])
    choices: list[Choice] = [
        TextChoice(tokenizer, skip, echoes[index // samples] if echo and echoes else None)
        for index in range(len(questions))
    ]
    return _Exchange(client, body, request["rid"], questions, choices)


async def _chat(client: Client, chat: Chat, body: Values) -> _Exchange:
    tokenizer, request = _tokenizer(client), _reworded(body, schemas.CHAT, "chatcmpl", chat.defaults)
    body.choice("tool_choice", ("none", "auto"), "none")
    body.flag("parallel_tool_calls")  # there are no tools for it to act on
    separate, stream_reasoning = body.flag("separate_reasoning", True), body.flag("stream_reasoning", True)
    if body.get("top_logprobs") and not body.flag("logprobs"):
        raise body.refuse("top_logprobs", "needs logprobs to be true")
    limit = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    request["sampling_params"]["max_new_tokens"] = body.get(limit)  # null runs to the end of the context
    text, request["input_ids"] = await asyncio.to_thread(chat.prompt, body, client.parser.longest_text)
    request |= {"return_logprob": body.flag("logprobs"), "top_logprobs_num": body.get("top_logprobs")}
    names = NAMES | {"max_new_tokens": limit, "input_ids": "messages", "top_logprobs_num": "top_logprobs"}
    questions, _ = await client.parse(request, names)
    parser, inside = client.args.reasoning_parser, None
    if parser and separate:
        inside = starts_in_reasoning(parser, text, body.flag("continue_final_message"))
    choices: list[Choice] = [ChatChoice(tokenizer, inside, stream_reasoning) for _ in questions]
    return _Exchange(client, body, request["rid"], questions, choices)


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    card = {
        "id": client.model_name, "object": "model", "created": int(time.time()), "owned_by": "deepseek-det",
        "root": client.model_name, "parent": None, "max_model_len": client.parser.longest,
    }  # fmt: skip

    @app.post("/v1/completions", openapi_extra=schemas.taking(schemas.COMPLETION))
    async def completions(request: Request) -> Response:
        """Continue one prompt or a batch."""
        exchange = await _completion(client, await read_body(request))
        return await exchange.reply(request, "text_completion", "text_completion")

    @app.post("/v1/chat/completions", openapi_extra=schemas.taking(schemas.CHAT))
    async def chat_completions(request: Request) -> Response:
        """Answer a conversation."""
        exchange = await _chat(client, chat, await read_body(request))
        return await exchange.reply(request, "chat.completion", "chat.completion.chunk")

    @app.get("/v1/models")
    async def models() -> Response:
        """A list of the one model that is served."""
        return json_reply({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """The served model, by its name."""
        if name != client.model_name:
            raise HTTPException(404, f"the model {shown(name)} is not served here")
        return json_reply(card)
