"""Answers the tasks of `run` and `verify`, in their own process or through /transcript."""

import asyncio
from dataclasses import replace
from functools import partial

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from pydantic import ValidationError

from ..chat.chat import Chat
from ..client.client import Client
from ..config.validation import first_refusal
from ..errors import EngineError, RequestError
from ..generation.builder import RequestBuilder
from ..generation.generation import Sample
from ..generation.offload import body_cost, offloaded
from ..generation.recorded import request_json
from ..generation.renderer import Renderer
from ..generation.repeats import DEFAULT_SEED
from ..generation.request_output import RequestOutput, Update
from ..transcripts.answers import grammar_library, llguidance_version, stored_answer
from ..transcripts.format import Json, Line, StoredAnswer, StoredObject, encode
from ..transcripts.header import Headers
from ..transcripts.replay import first_fault, replay_sample, true_output
from ..transcripts.tasks import (
    CHAT,
    GENERATE,
    Answered,
    Described,
    Judged,
    Prepared,
    Task,
)
from .apis import APIS
from .bodies import read_body
from .openai.chat import ChatRenderer, ChatRequest
from .replies import while_connected

WINDOW = 4  # full batches are asked for ahead, so that one long answer leaves no engine idle
# How a reply is sent changes no answer.
_DELIVERY = {"model", "rid", "stream", "stream_options", "stream_reasoning", "return_token_ids"}
_CHAT_KEYS = {field.alias or name for name, field in ChatRequest.model_fields.items()}
CHAT_FIELDS = _CHAT_KEYS - _DELIVERY - {"cache_salt"}


def _as_spelt(sample: Sample) -> Sample:
    """Return the sample with the seed and the index that its body spells out, and its log-probs."""
    asked = sample.generation.sampling.sampling_seed
    seed = DEFAULT_SEED if asked is None else asked
    params = replace(sample.request.params, seed=seed, return_logprob=True)
    return sample._replace(request=replace(sample.request, params=params), repeat_key="")


class TranscriptService:
    def __init__(self, client: Client, chat: Chat) -> None:
        self._client = client
        self._chat = chat
        self._headers = Headers(client, chat)
        self._room = client.ready.args.max_running_requests + client.args.max_queued_requests

    async def ask(self, task: Task) -> StoredObject:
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
        weights = self._client.weights
        header = await self._headers.of(weights)
        if task.from_memory:
            header = header.replace(weights=await weights.memory_digest())
        return Described(
            header=header,
            window=min(WINDOW * self._client.ready.args.max_running_requests, self._room),
            llguidance=llguidance_version(),
        )

    def _read(self, builder: RequestBuilder, route: str, body: Json) -> Renderer:
        """Read a body that has one prompt."""
        body = body | {"return_logprob": True} if route == GENERATE else body
        renderer = APIS[route].read(builder, self._chat, body)
        if renderer.is_streamed:
            raise RequestError("stream is not supported in a transcript")
        if len(renderer.samples) != renderer.samples[0].generation.sampling.n:
            raise RequestError("a row may have only one prompt")
        return renderer

    async def _prepare(self, task: Task) -> Prepared:
        read = partial(self._read, self._client.builder, task.route)
        samples = (await offloaded(body_cost(task.body), read, task.body)).samples
        first = samples[0]
        await self._client.check_grammars([first])
        line = Line(
            index=0,
            request=request_json(first, len(samples)),
            prompt_ids=list(first.request.prompt),
            llguidance=grammar_library(first.request),
            answers=[],
        )
        return Prepared(line=line, samples=len(samples), repeat_key=first.repeat_key)

    def _exact(self, request: Json) -> Renderer:
        """Read a line's request as it is spelt, whatever the server's flags."""
        builder = replace(self._client.builder, preferred={})
        renderer = self._read(builder, CHAT if "messages" in request else GENERATE, request)
        renderer.samples = list(map(_as_spelt, renderer.samples))
        return renderer

    async def _complete(self, samples: list[Sample]) -> list[RequestOutput]:
        outputs = []
        for start in range(0, len(samples), self._room):
            outputs += await self._client.complete(samples[start : start + self._room])
        if any(output.last_delta.finish == "abort" for output in outputs):
            raise EngineError("the server aborted a request")  # it would pass for the model's end
        return outputs

    def _stored(self, renderer: Renderer | None, index: int, output: RequestOutput) -> StoredAnswer:
        answer = stored_answer(output, has_text=self._client.tokenizer is not None)
        if not isinstance(renderer, ChatRenderer):
            return answer
        output.index = index  # the samples may have been sent in several portions
        return answer.replace(message=renderer.message(Update(output)))

    async def _answer(self, task: Task) -> Answered:
        renderer = await offloaded(body_cost(task.body), self._exact, task.body)
        outputs = await self._complete(renderer.samples)
        answers = (self._stored(renderer, *numbered) for numbered in enumerate(outputs))
        return Answered(answers=await asyncio.to_thread(list, answers))

    def _fault(
        self,
        is_recording: bool,
        renderer: Renderer,
        index: int,
        claim: StoredAnswer,
        replayed: RequestOutput,
    ) -> str | None:
        # A server's clients may leave, or abort. What they got must begin the true answer.
        aborted_at = len(claim.output_ids) if is_recording and claim.is_aborted else None
        output = true_output(self._client, renderer.samples[index], replayed, aborted_at)
        truth = self._stored(None if is_recording else renderer, index, output)
        return first_fault(self._client, claim, truth)

    async def _judge(self, task: Task) -> Judged:
        line = task.line
        if line is None:
            raise RequestError("line is missing")
        claims = line.answers
        renderer = await asyncio.to_thread(self._exact, line.request)
        samples = renderer.samples
        if line.prompt_ids != samples[0].request.prompt:
            return Judged(line_fault="prompt_ids are not the tokens of the request's prompt")
        if len(claims) != len(samples):
            fault = f"there are {len(claims)} answers, but the request asks for {len(samples)}"
            return Judged(line_fault=fault)
        vocab_size = self._client.ready.vocab_size
        replays = (
            replay_sample(sample, claim, vocab_size)
            for sample, claim in zip(samples, claims, strict=True)
        )
        outputs = await self._complete(await asyncio.to_thread(list, replays))
        faults = map(
            partial(self._fault, task.is_recording, renderer), range(len(claims)), claims, outputs
        )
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
