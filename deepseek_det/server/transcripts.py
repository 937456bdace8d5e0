"""Answers the tasks of `run` and `verify`, in their own process or through /transcript."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from pydantic import ValidationError

from ..chat.chat import Chat
from ..chat.parsers.answer import Answer
from ..client.client import Client
from ..config.validation import first_refusal
from ..errors import EngineError, RequestError
from ..generation.batching import is_light
from ..generation.offload import offloaded
from ..generation.origin import Origin
from ..generation.protocol import OWN_NAMES, FieldNames
from ..generation.repeats import DEFAULT_SEED
from ..generation.request_output import RequestOutput
from ..scheduler.request import Request
from ..transcripts.answers import grammar_library, llguidance_version, stored_answer
from ..transcripts.format import Json, Line, Stored, StoredAnswer, encode
from ..transcripts.header import Headers
from ..transcripts.replay import first_fault, replay_request, true_output
from ..transcripts.tasks import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    RESPONSES,
    Answered,
    Described,
    Judged,
    Prepared,
    Task,
)
from .bodies import read_body
from .openai.choices import ChatChoice
from .openai.requests import chat_requests, completion_requests, tokenizer_of
from .openai.responses_protocol import NAMES, ResponsesRequest
from .protocol import ChatRequest, CompletionRequest
from .replies import while_connected

WINDOW = 4  # full batches are asked for ahead, so that one long answer leaves no engine idle
# With any of these, the client gets log-probs besides those of the answer's own tokens, or others.
LOGPROB_FIELDS = {
    "logprob_start_len",
    "top_logprobs_num",
    "token_ids_logprob",
    "logprob_temperature",
}
# How a reply is sent changes no answer.
_DELIVERY = {"model", "rid", "stream", "stream_options", "stream_reasoning", "return_token_ids"}
CHAT_FIELDS = ChatRequest.model_fields.keys() - _DELIVERY - {"cache_salt"}


class _Sample(NamedTuple):
    request: Request
    reader: Answer | None = None  # of a chat


def _origin(request: Request) -> Origin:
    assert isinstance(request.output, Origin)  # the parser gives every request one
    return request.output


def request_json(request: Request, samples: int = 1) -> Json:
    """Return a chat, or a body for /generate, that asks for `samples` answers from this one on.

    It spells out the noise, and the limit, which could otherwise follow the size of the KV pool.
    """
    params = request.params
    origin = _origin(request)
    body = origin.body
    if origin.chat is None:
        settings = body.sampling_params.model_dump(exclude_unset=True)
        settings["max_new_tokens"] = params.max_new_tokens
        settings["sampling_seed"] = params.seed
    else:
        names = CHAT_FIELDS - {"max_completion_tokens"}
        settings = {name: value for name, value in origin.chat.items() if name in names}
        settings["max_tokens"] = params.max_new_tokens
        settings["seed"] = params.seed
    settings["n"] = samples if samples > 1 else None
    settings["sample_index"] = params.sample_index
    settings = {name: value for name, value in settings.items() if value is not None}
    if origin.chat is not None:
        return settings
    prompt = {"input_ids": request.prompt} if body.text is None else {"text": body.text}
    asked = LOGPROB_FIELDS if body.return_logprob else set()
    scores = body.model_dump(include=asked, exclude_defaults=True)
    return {**prompt, "sampling_params": settings, **scores}


class TranscriptService:
    def __init__(self, client: Client, chat: Chat) -> None:
        self._client = client
        self._chat = chat
        self._headers = Headers(client, chat)
        self._room = client.ready.args.max_running_requests + client.args.max_queued_requests

    async def ask(self, task: Task) -> Stored:
        if not self._client.args.enable_deterministic_inference:
            raise RequestError("transcripts need a server with --enable-deterministic-inference")
        actions = {
            "describe": self._describe,
            "prepare": self._prepare,
            "answer": self._answer,
            "judge": self._judge,
        }
        self._check_weights(task)
        result = await actions[task.action](task)
        self._check_weights(task)
        return result

    def _check_weights(self, task: Task) -> None:
        if task.weight_updates not in (None, self._client.weights.updates):
            raise EngineError("the server's weights were updated meanwhile")

    async def _describe(self, task: Task) -> Described:
        return Described(
            header=await self._headers.of(self._client.weights),
            window=min(WINDOW * self._client.ready.args.max_running_requests, self._room),
            llguidance=llguidance_version(),
        )

    def _parse(self, route: str, body: Json) -> list[_Sample]:
        """Return the samples of a body that has one prompt."""
        if route == GENERATE:
            requests = self._client.parser.parse(body | {"return_logprob": True}).requests
            samples = list(map(_Sample, requests))
        elif route == COMPLETIONS:
            made = completion_requests(self._client, CompletionRequest.read(body))
            samples = list(map(_Sample, made.requests))
        else:
            names: FieldNames = OWN_NAMES
            if route == RESPONSES:
                body = ResponsesRequest.read(body).as_chat()
                names = NAMES
            chat = chat_requests(
                self._client, self._chat, ChatRequest.read(body, names), "", names, body
            )
            samples = list(map(_Sample, chat.requests, chat.answers))
        parsed = _origin(samples[0].request).body
        if parsed.stream:
            raise RequestError("stream is not supported in a transcript")
        if len(samples) != parsed.sampling_params.n:
            raise RequestError("a row may have only one prompt")
        return samples

    async def _prepare(self, task: Task) -> Prepared:
        samples = await offloaded(is_light(task.body), self._parse, task.route, task.body)
        first = samples[0].request
        await self._client.check_grammars([first])
        line = Line(
            index=0,
            request=request_json(first, len(samples)),
            prompt_ids=first.prompt,
            llguidance=grammar_library(first),
            answers=[],
        )
        return Prepared(line=line, samples=len(samples), repeat_key=_origin(first).repeat_key)

    def _exact(self, request: Json) -> list[_Sample]:
        """Return the samples that a line's request spells out, whatever the server's flags."""
        samples = self._parse(CHAT if "messages" in request else GENERATE, request)
        asked = _origin(samples[0].request).body.sampling_params.sampling_seed
        seed = DEFAULT_SEED if asked is None else asked
        return [
            _Sample(
                replace(
                    parsed,
                    params=replace(parsed.params, seed=seed, return_logprob=True),
                    output=replace(_origin(parsed), repeat_key=""),
                ),
                reader,
            )
            for parsed, reader in samples
        ]

    async def _complete(self, requests: list[Request]) -> list[RequestOutput]:
        outputs = []
        for start in range(0, len(requests), self._room):
            outputs += await self._client.complete(requests[start : start + self._room])
        if any(output.last_delta.finish == "abort" for output in outputs):
            raise EngineError("the server aborted a request")  # it would pass for the model's end
        return outputs

    def _stored(self, output: RequestOutput, reader: Answer | None) -> StoredAnswer:
        answer = stored_answer(output, has_text=self._client.tokenizer is not None)
        if reader is None:
            return answer
        choice = ChatChoice(tokenizer_of(self._client), reader, True)
        return answer.replace(message=choice.message(output))

    async def _answer(self, task: Task) -> Answered:
        samples = await offloaded(is_light(task.body), self._exact, task.body)
        outputs = await self._complete([sample.request for sample in samples])
        answers = map(self._stored, outputs, (sample.reader for sample in samples))
        return Answered(answers=await asyncio.to_thread(list, answers))

    def _fault(
        self, is_recording: bool, sample: _Sample, claim: StoredAnswer, replayed: RequestOutput
    ) -> str | None:
        # A server's clients may leave, or abort. What they got must begin the true answer.
        aborted_at = len(claim.output_ids) if is_recording and claim.is_aborted else None
        output = true_output(self._client, sample.request, replayed, aborted_at)
        truth = self._stored(output, None if is_recording else sample.reader)
        return first_fault(self._client, claim, truth)

    async def _judge(self, task: Task) -> Judged:
        line = task.line
        if line is None:
            raise RequestError("line is missing")
        claims = line.answers
        samples = await asyncio.to_thread(self._exact, line.request)
        if line.prompt_ids != samples[0].request.prompt:
            return Judged(line_fault="prompt_ids are not the tokens of the request's prompt")
        if len(claims) != len(samples):
            fault = f"there are {len(claims)} answers, but the request asks for {len(samples)}"
            return Judged(line_fault=fault)
        vocab_size = self._client.ready.vocab_size
        replays = (
            replay_request(sample.request, claim, vocab_size)
            for sample, claim in zip(samples, claims, strict=True)
        )
        outputs = await self._complete(await asyncio.to_thread(list, replays))
        faults = map(partial(self._fault, task.is_recording), samples, claims, outputs)
        return Judged(faults=await asyncio.to_thread(list, faults))


def _read_task(body: Json) -> Task:
    try:
        return Task.model_validate(body)
    except ValidationError as error:
        refusal = first_refusal(error)
        raise RequestError(f"{refusal.field}: {refusal.rule}") from None


def add_routes(app: FastAPI, service: TranscriptService) -> None:
    @app.post("/transcript", include_in_schema=False)
    async def transcript(request: HttpRequest) -> Response:
        """Serve `run --url` and `verify --url` of the same release."""
        task = await asyncio.to_thread(_read_task, await read_body(request))
        result = await while_connected(request.receive, service.ask(task))
        content = await asyncio.to_thread(encode, result, in_pieces=True)
        return Response(content, media_type="application/json")
