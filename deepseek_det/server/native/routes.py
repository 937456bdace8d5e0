"""SGLang's routes for generating and tokenizing."""

from typing import Any

from fastapi import FastAPI, Request, Response

from ...chat.chat import Chat
from ...client.client import Client
from ...client.streams import Progress
from ...errors import RequestError
from ...generation import limits
from ...generation.batching import is_batch, is_light
from ...generation.offload import offloaded
from ...generation.parsing import Parser
from ...generation.protocol import OWN_NAMES
from ...generation.request_output import RequestOutput, are_light
from ...tokenizer.tokenizer import Tokenizer
from .. import openapi
from ..bodies import read_body
from ..protocol import (
    AbortRequest,
    DetokenizeBatch,
    DetokenizeRequest,
    TokenizeBatch,
    TokenizeChat,
    TokenizeRequest,
)
from ..replies import EventStream, JsonReply, raise_if_failed, shortcut, while_connected
from .events import GenerateFrames


def _tokenizer(parser: Parser) -> Tokenizer:
    if parser.tokenizer is None:
        raise RequestError("this route needs a tokenizer, and --skip-tokenizer-init is set")
    return parser.tokenizer


def _tokenize(parser: Parser, chat: Chat, fields: dict[str, Any]) -> Response:
    is_list = isinstance(fields.get("prompt"), list)
    body: TokenizeRequest | TokenizeChat
    if fields.get("messages") and fields.get("prompt"):
        raise RequestError("give either prompt or messages")
    if fields.get("messages"):
        body = TokenizeChat.read(fields)
    else:
        body = (TokenizeBatch if is_list else TokenizeRequest).read(fields)
    tokenizer = _tokenizer(parser)
    add_special_tokens = isinstance(body, TokenizeRequest) and body.add_special_tokens
    most = max(limits.TOKENIZED_IDS, parser.longest)
    total = 0

    def encode(path: str, text: str) -> list[int]:
        nonlocal total
        parser.check_text(OWN_NAMES, path, text)
        ids = None if tokenizer.exceeds(text, most) else tokenizer.encode(text, add_special_tokens)
        if ids is None or len(ids) > most:
            raise OWN_NAMES.refuse(path, f"may have at most {most} tokens", text)
        total += len(ids)
        if total > limits.TOTAL_IDS:
            raise RequestError(f"prompt may have at most {limits.TOTAL_IDS} tokens in all")
        return ids

    if isinstance(body, TokenizeBatch):
        lists = [encode(f"prompt[{index}]", text) for index, text in enumerate(body.prompt)]
        result: dict[str, Any] = {"tokens": lists, "count": [len(ids) for ids in lists]}
    else:
        if isinstance(body, TokenizeChat):
            ids = encode("messages", chat.prompt(body, parser.longest_text).text)
        else:
            ids = encode("prompt", body.prompt)
        result = {"tokens": ids, "count": len(ids)}
    return JsonReply(result | {"max_model_len": parser.longest})


def _detokenize(parser: Parser, fields: dict[str, Any]) -> Response:
    is_list = is_batch("tokens", fields.get("tokens"))
    body = (DetokenizeBatch if is_list else DetokenizeRequest).read(fields)
    tokenizer = _tokenizer(parser)

    def decode(path: str, ids: list[int]) -> str:
        parser.check_ids(OWN_NAMES, path, ids)
        return tokenizer.decode(ids, body.skip_special_tokens)

    if isinstance(body, DetokenizeBatch):
        texts = [decode(f"tokens[{index}]", ids) for index, ids in enumerate(body.tokens)]
        return JsonReply({"text": texts})
    return JsonReply({"text": decode("tokens", body.tokens)})


def _answer(outputs: list[RequestOutput], is_list: bool) -> Response:
    if is_list:  # a failed one says so in its finish_reason, and spares the others
        return JsonReply(output.as_dict() for output in outputs)
    raise_if_failed(outputs[0])
    return JsonReply(outputs[0].as_dict())


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    generating = openapi.generating()
    tokenizing = openapi.taking(TokenizeRequest, TokenizeBatch, TokenizeChat)
    detokenizing = openapi.taking(DetokenizeRequest, DetokenizeBatch)

    @app.put("/generate", openapi_extra=generating)
    @app.post("/generate", openapi_extra=generating)
    async def generate(request: Request) -> Response:
        """Continue one prompt or a batch, given as text or as token ids."""
        parsed = await client.parse(await read_body(request))
        if parsed.stream:
            client.check_room(len(parsed.requests))  # while a refusal can still have a status
            frames = GenerateFrames(client.args.incremental_streaming_output, parsed.is_list)
            progress = Progress(is_cumulative=not frames.is_incremental)
            direct = shortcut(request.scope, frames.frame)
            return EventStream(client.stream(parsed.requests, frames.event, progress, direct))
        outputs = await while_connected(request.receive, client.complete(parsed.requests))
        return await offloaded(are_light(outputs), _answer, outputs, parsed.is_list)

    @app.post("/abort_request", openapi_extra=openapi.taking(AbortRequest))
    async def abort_request(request: Request) -> Response:
        """End the requests whose ids start with `rid`, or all. Each answers with what it has."""
        fields = await read_body(request)
        body = await offloaded(is_light(fields), AbortRequest.read, fields)
        if not (body.abort_all or body.rid):
            raise OWN_NAMES.refuse("rid", "must be given, unless abort_all is true", body.rid)
        client.abort("" if body.abort_all else body.rid)
        return Response()

    @app.post("/v1/tokenize", openapi_extra=tokenizing)
    @app.post("/tokenize", openapi_extra=tokenizing)
    async def tokenize(request: Request) -> Response:
        """The token ids of a text, of each of a list, or of a chat's prompt."""
        fields = await read_body(request)
        return await offloaded(is_light(fields), _tokenize, client.parser, chat, fields)

    @app.post("/v1/detokenize", openapi_extra=detokenizing)
    @app.post("/detokenize", openapi_extra=detokenizing)
    async def detokenize(request: Request) -> Response:
        """The text of a list of token ids, or of each of several."""
        fields = await read_body(request)
        return await offloaded(is_light(fields), _detokenize, client.parser, fields)
