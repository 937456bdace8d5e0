"""OpenAI's routes. Each body is reworded as one for /generate, so a setting means the same."""

import time
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..config.validation import shown
from ..errors import RequestError
from ..frontend.chat import Chat
from ..frontend.client import Client
from ..frontend.protocol import OPENAI_SPELLINGS, OWN_NAMES, FieldNames, SharedSampling
from ..frontend.tokenizer import Tokenizer
from . import openapi
from .bodies import read_body
from .openai_choices import ChatChoice, Choice, Echo, TextChoice
from .openai_replies import Exchange
from .protocol import ChatRequest, CompletionRequest, OpenAIRequest
from .replies import json_reply


def _names(**renamed: str) -> FieldNames:
    spellings = {ours: theirs for theirs, ours in OPENAI_SPELLINGS.items()}
    return FieldNames(renamed={"sampling_params": "", **spellings, **renamed})


def _reworded(body: OpenAIRequest, id_prefix: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """What the two routes share."""
    given = body.model_fields_set & {*SharedSampling.model_fields, *OPENAI_SPELLINGS}
    sampling = {OPENAI_SPELLINGS.get(name, name): getattr(body, name) for name in given}
    rid = f"{id_prefix}-{uuid.uuid4().hex}" if body.rid is None else body.rid
    return {"sampling_params": {**defaults, **sampling}, "rid": rid, "stream": body.stream}


def _tokenizer(client: Client) -> Tokenizer:
    if client.tokenizer is None:
        raise RequestError(
            "this route needs a tokenizer, and --skip-tokenizer-init is set; use /generate"
        )
    return client.tokenizer


def _completion(client: Client, fields: dict[str, Any]) -> Exchange:
    body = CompletionRequest.read(fields)
    tokenizer = _tokenizer(client)
    if body.best_of not in (1, body.n):
        raise OWN_NAMES.refuse("best_of", "must be 1 or n", body.best_of)
    generate = _reworded(body, "cmpl", {"max_new_tokens": 16})
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    is_text = bool(prompts) and isinstance(prompts[0], str)
    generate["text" if is_text else "input_ids"] = body.prompt
    if body.logprobs is not None:
        generate["return_logprob"] = True
        generate["top_logprobs_num"] = body.logprobs
        generate["logprob_start_len"] = 0 if body.echo else -1
    names = _names(text="prompt", input_ids="prompt", top_logprobs_num="logprobs")
    requests = client.parser.parse(generate, names).requests
    choices: list[Choice] = []
    for index, first in enumerate(requests[:: body.n]):
        echo = None
        if body.echo and is_text:
            echo = Echo.of_text(tokenizer, first, prompts[index])
        elif body.echo:
            echo = Echo.of_ids(tokenizer, first)
        choices += [TextChoice(tokenizer, first, echo) for _ in range(body.n)]
    return Exchange(
        client=client, body=body, rid=generate["rid"], requests=requests, choices=choices
    )


def _chat(client: Client, chat: Chat, fields: dict[str, Any]) -> Exchange:
    body = ChatRequest.read(fields)
    tokenizer = _tokenizer(client)
    if body.top_logprobs and not body.logprobs:
        raise OWN_NAMES.refuse("top_logprobs", "needs logprobs to be true", body.top_logprobs)
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    prompt = chat.prompt(body, client.parser.longest_text)
    generate = _reworded(body, "chatcmpl", chat.defaults)
    generate["sampling_params"]["max_new_tokens"] = getattr(body, limit)  # null runs to the end
    generate["input_ids"] = client.parser.encode(OWN_NAMES, "messages", prompt.text, False)
    generate["return_logprob"] = body.logprobs
    generate["top_logprobs_num"] = body.top_logprobs
    names = _names(max_new_tokens=limit, input_ids="messages", top_logprobs_num="top_logprobs")
    requests = client.parser.parse(generate, names).requests
    inside = None
    if (parser := client.args.reasoning_parser) and body.separate_reasoning:
        # R1 always reasons, and may leave the opening tag out.
        inside = parser == "deepseek-r1" if prompt.in_reasoning is None else prompt.in_reasoning
    choices: list[Choice] = [ChatChoice(tokenizer, inside, body.stream_reasoning) for _ in requests]
    return Exchange(
        client=client, body=body, rid=generate["rid"], requests=requests, choices=choices
    )


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    card = {
        "id": client.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "deepseek-det",
        "root": client.model_name,
        "parent": None,
        "max_model_len": client.parser.longest,
    }

    @app.post("/v1/completions", openapi_extra=openapi.taking(CompletionRequest))
    async def completions(request: Request) -> Response:
        """Continue one prompt or a batch."""
        exchange = await client.prepare(await read_body(request), partial(_completion, client))
        return await exchange.reply(request.receive, "text_completion", "text_completion")

    @app.post("/v1/chat/completions", openapi_extra=openapi.taking(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        """Answer a conversation."""
        exchange = await client.prepare(await read_body(request), partial(_chat, client, chat))
        return await exchange.reply(request.receive, "chat.completion", "chat.completion.chunk")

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
