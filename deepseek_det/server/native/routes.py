"""SGLang's routes for aborting and tokenizing. Its /generate is in `apis.py`."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response

from ...chat.chat import Chat
from ...client.client import Client
from ...errors import RequestError
from ...generation import limits
from ...generation.builder import RequestBuilder
from ...generation.native_request import is_nested
from ...generation.offload import body_cost, offloaded
from ...generation.protocol import Body, DecodedIds, Json, Text, listing, refusal
from ..bodies import read_body
from ..openai.chat_fields import ChatFields
from ..openapi import taking
from ..replies import json_reply

_ENTRIES = listing("entries", most=limits.ANSWERS)


class AbortRequest(Body):
    always_off = ["from_non_owner"]

    rid: Text = ""
    abort_all: bool = False


class TokenizeRequest(Body):
    always_off = ["continue_final_message"]

    model: Any = None
    prompt: Text
    add_special_tokens: bool = True


class TokenizeBatch(TokenizeRequest):
    prompt: Annotated[list[Text], _ENTRIES]  # type: ignore[assignment]


class TokenizeChat(ChatFields):
    always_off = ["add_special_tokens"]  # the template writes them

    model: Any = None


class DetokenizeRequest(Body):
    model: Any = None
    tokens: DecodedIds
    skip_special_tokens: bool = True


class DetokenizeBatch(DetokenizeRequest):
    tokens: Annotated[list[DecodedIds], _ENTRIES]  # type: ignore[assignment]


def countable_ids(
    builder: RequestBuilder,
    field: str,
    text: str,
    add_special_tokens: bool,
    quoted: Sequence[int] = (),
) -> list[int]:
    """Tokenize a text for a route that only reports on it, and so takes more than would fit."""
    tokenizer = builder.tokenizer_for("this route")
    most = max(limits.TOKENIZED_IDS, builder.longest)
    builder.check_text(field, text)
    if not tokenizer.exceeds(text, most):
        ids = tokenizer.encode(text, add_special_tokens, quoted=quoted)
        if len(ids) <= most:
            return ids
    raise refusal(field, f"may have at most {most} tokens", text)


def _tokenize(builder: RequestBuilder, chat: Chat, fields: Json) -> Response:
    if fields.get("messages") and fields.get("prompt"):
        raise RequestError("give either prompt or messages")
    builder.tokenizer_for("this route")
    total = 0

    def encode(field: str, text: str, add_special_tokens: bool) -> list[int]:
        nonlocal total
        ids = countable_ids(builder, field, text, add_special_tokens)
        total += len(ids)
        if total > limits.TOTAL_IDS:
            raise RequestError(f"prompt may have at most {limits.TOTAL_IDS} tokens in all")
        return ids

    limit = {"max_model_len": builder.longest}
    if fields.get("messages"):
        prompt = chat.prompt(TokenizeChat.read(fields).conversation(), builder.longest_text)
        ids = countable_ids(builder, "messages", prompt.text, False, prompt.quoted)
    elif isinstance(fields.get("prompt"), list):
        batch = TokenizeBatch.read(fields)
        texts = enumerate(batch.prompt)
        lists = [encode(f"prompt[{i}]", text, batch.add_special_tokens) for i, text in texts]
        return json_reply({"tokens": iter(lists), "count": list(map(len, lists)), **limit})
    else:
        body = TokenizeRequest.read(fields)
        ids = encode("prompt", body.prompt, body.add_special_tokens)
    return json_reply({"tokens": ids, "count": len(ids), **limit})


def _detokenize(builder: RequestBuilder, fields: Json) -> Response:
    body = (DetokenizeBatch if is_nested(fields.get("tokens")) else DetokenizeRequest).read(fields)
    tokenizer = builder.tokenizer_for("this route")

    def decode(field: str, ids: list[int]) -> str:
        builder.check_ids(field, ids)
        return tokenizer.decode(ids, body.skip_special_tokens)

    if isinstance(body, DetokenizeBatch):
        texts = [decode(f"tokens[{index}]", ids) for index, ids in enumerate(body.tokens)]
        return json_reply({"text": iter(texts)})
    return json_reply({"text": decode("tokens", body.tokens)})


def add_routes(app: FastAPI, client: Client, chat: Chat) -> None:
    tokenizing = taking(TokenizeRequest, TokenizeBatch, TokenizeChat)
    detokenizing = taking(DetokenizeRequest, DetokenizeBatch)

    @app.post("/abort_request", openapi_extra=taking(AbortRequest))
    async def abort_request(request: Request) -> Response:
        """End the requests whose ids start with `rid`, or all. Each answers with what it has."""
        fields = await read_body(request)
        body = await offloaded(body_cost(fields), AbortRequest.read, fields)
        if not (body.abort_all or body.rid):
            raise refusal("rid", "must be given, unless abort_all is true", body.rid)
        client.abort("" if body.abort_all else body.rid)
        return Response()

    @app.post("/v1/tokenize", openapi_extra=tokenizing)
    @app.post("/tokenize", openapi_extra=tokenizing)
    async def tokenize(request: Request) -> Response:
        """Return the token ids of a text, of each of a list, or of a chat's prompt."""
        fields = await read_body(request)
        return await offloaded(body_cost(fields), _tokenize, client.builder, chat, fields)

    @app.post("/v1/detokenize", openapi_extra=detokenizing)
    @app.post("/detokenize", openapi_extra=detokenizing)
    async def detokenize(request: Request) -> Response:
        """Return the text of a list of token ids, or of each of several."""
        fields = await read_body(request)
        return await offloaded(body_cost(fields), _detokenize, client.builder, fields)
