"""SGLang's routes for generating and tokenizing."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response

from ..errors import RequestError
from ..frontend import limits
from ..frontend.client import Client
from ..frontend.parsing import Parser, is_batch
from ..frontend.tokenizer import Tokenizer
from ..frontend.values import Values
from . import schemas
from .bodies import read_body
from .replies import EventStream, json_list_reply, json_reply, raise_if_failed, while_connected


def _tokenizer(parser: Parser) -> Tokenizer:
    if parser.tokenizer is None:
        raise RequestError("this route needs a tokenizer, and --skip-tokenizer-init is set")
    return parser.tokenizer


def _items(body: Values, key: str) -> list[Values]:
    if len(body.get(key)) > limits.ANSWERS:
        raise body.refuse(key, f"may have at most {limits.ANSWERS} entries")
    return [Values({key: item}, names={key: f"{key}[{index}]"}) for index, item in enumerate(body.get(key))]


def _tokenize(parser: Parser, body: Values) -> Response:
    body.allow_only(schemas.TOKENIZE["properties"])
    tokenizer, special, many = _tokenizer(parser), body.flag("add_special_tokens", True), body.get("prompt")
    items = _items(body, "prompt") if isinstance(many, list) else [body]
    tokens = [tokenizer.encode(item.text("prompt", parser.longest_text), special) for item in items]
    result: dict[str, list[Any]] = {"tokens": tokens, "count": [len(ids) for ids in tokens]}
    shaped = {key: values if isinstance(many, list) else values[0] for key, values in result.items()}
    return json_reply({**shaped, "max_model_len": parser.longest})


def _detokenize(parser: Parser, body: Values) -> Response:
    body.allow_only(schemas.DETOKENIZE["properties"])
    if body.get("tokens") is None:
        raise body.refuse("tokens", "must be a list of token ids")
    tokenizer, skip = _tokenizer(parser), body.flag("skip_special_tokens", True)
    many = is_batch("tokens", body.get("tokens"))
    items = _items(body, "tokens") if many else [body]
    texts = [tokenizer.decode(item.token_ids("tokens", parser.ready.vocab_size), skip) for item in items]
    return json_reply({"text": texts if many else texts[0]})


def add_routes(app: FastAPI, client: Client) -> None:
    @app.put("/generate", openapi_extra=schemas.taking(schemas.GENERATE))
    @app.post("/generate", openapi_extra=schemas.taking(schemas.GENERATE))
    async def generate(request: Request) -> Response:
        """Continue one prompt or a batch, given as text or as token ids."""
        body = await read_body(request)
        questions, is_list = await client.parse(body.items)
        if body.flag("stream"):
            client.check_room(len(questions))  # while a refusal can still have a status
            return EventStream(client.events(questions, is_list))
        answers = await while_connected(request.receive, client.complete(questions))
        if is_list:  # a failed answer says so in its finish_reason, and does not take the others with it
            return await json_list_reply(answer.as_dict() for answer in answers)
        raise_if_failed(answers[0])
        return json_reply(answers[0].as_dict())

    @app.post("/abort_request", openapi_extra=schemas.taking(schemas.ABORT))
    async def abort_request(request: Request) -> Response:
        """End the requests whose ids start with `rid`, or all of them. Each is answered with what it has so far."""
        body = await read_body(request)
        body.allow_only(schemas.ABORT["properties"])
        prefix = "" if body.get("rid") is None else body.text("rid")
        if not body.flag("abort_all") and not prefix:
            raise body.refuse("rid", "must be given, unless abort_all is true")
        client.abort("" if body.flag("abort_all") else prefix)
        return Response()

    @app.post("/v1/tokenize", openapi_extra=schemas.taking(schemas.TOKENIZE))
    @app.post("/tokenize", openapi_extra=schemas.taking(schemas.TOKENIZE))
    async def tokenize(request: Request) -> Response:
        """The token ids of a text, or of each of a list."""
        return await asyncio.to_thread(_tokenize, client.parser, await read_body(request))

    @app.post("/v1/detokenize", openapi_extra=schemas.taking(schemas.DETOKENIZE))
    @app.post("/detokenize", openapi_extra=schemas.taking(schemas.DETOKENIZE))
    async def detokenize(request: Request) -> Response:
        """The text of a list of token ids, or of each of several."""
        return await asyncio.to_thread(_detokenize, client.parser, await read_body(request))
