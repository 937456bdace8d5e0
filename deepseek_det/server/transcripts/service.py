"""What `run` and `verify` ask of a model. It is JSON, so the model may be in another process."""

import asyncio
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from ...chat.chat import Chat
from ...chat.parsers.answer import Answer
from ...client.client import Client
from ...errors import EngineError, RequestError
from ...generation.batching import is_light
from ...generation.offload import is_small, offloaded
from ...generation.origin import Origin
from ...generation.protocol import OWN_NAMES, Body, FieldNames
from ...generation.repeats import DEFAULT_SEED
from ...generation.request_output import RequestOutput
from ...scheduler.request import Request
from ..openai.choices import ChatChoice
from ..openai.requests import chat_requests, completion_requests, tokenizer_of
from ..openai.responses_protocol import NAMES, ResponsesRequest
from ..protocol import ChatRequest, CompletionRequest
from .first_release import as_first_released
from .forms import LineForm, RequestForm
from .header import Headers, Json
from .lines import full_answer, grammar_json, llguidance_version, request_json
from .replay import first_fault, replay_request, true_output

GENERATE = "/generate"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
ROUTES = (GENERATE, CHAT, COMPLETIONS, RESPONSES)


class Task(Body):
    action: Literal["describe", "prepare", "answer", "judge"]
    weight_updates: int | None = None  # as `describe` gave it
    route: Literal["/generate", "/v1/chat/completions", "/v1/completions", "/v1/responses"] = (
        "/generate"
    )
    body: dict[Any, Any] = {}  # the route's; a transcript's request; or a transcript's line
    version: int = 0  # of the transcript that is judged
    is_recording: bool = False


class _Request(Body):
    request: RequestForm


class _Line(Body):
    line: LineForm


class _Sample(NamedTuple):
    request: Request
    reader: Answer | None = None  # of a chat


def _origin(request: Request) -> Origin:
    assert isinstance(request.output, Origin)  # the parser gives every request one
    return request.output


class Service:
    def __init__(self, client: Client, chat: Chat, headers: Headers) -> None:
        self._client = client
        self._chat = chat
        self._headers = headers
        self._room = client.ready.args.max_running_requests + client.args.max_queued_requests

    async def ask(self, fields: Json) -> Json:
        task = await offloaded(is_small(fields, 1024, 4), Task.read, fields)
        if not self._client.args.enable_deterministic_inference:
            raise RequestError("transcripts need a server with --enable-deterministic-inference")
        self._check_weights(task)
        result: Json = await getattr(self, f"_{task.action}")(task)
        self._check_weights(task)
        return result

    def _check_weights(self, task: Task) -> None:
        if task.weight_updates not in (None, self._client.weights.updates):
            raise EngineError("the server's weights were updated meanwhile")

    async def _describe(self, task: Task) -> Json:
        return {
            "header": (await self._headers.of(self._client.weights)).as_json(),
            "batch": self._client.ready.args.max_running_requests,
            "room": self._room,
            "independent_samples": self._client.args.independent_samples,
            "llguidance": llguidance_version(),
        }

    def _parse(self, route: str, body: Json) -> list[_Sample]:
        if route == GENERATE:
            requests = self._client.parser.parse(body | {"return_logprob": True}).requests
            return list(map(_Sample, requests))
        if route == COMPLETIONS:
            made = completion_requests(self._client, CompletionRequest.read(body))
            return list(map(_Sample, made.requests))
        names: FieldNames = OWN_NAMES
        if route == RESPONSES:
            body = ResponsesRequest.read(body).as_chat()
            names = NAMES
        chat = chat_requests(
            self._client, self._chat, ChatRequest.read(body, names), "", names, body
        )
        return list(map(_Sample, chat.requests, chat.answers))

    def _prepared(self, task: Task) -> tuple[Request, Json]:
        samples = self._parse(task.route, task.body)
        first = samples[0].request
        origin = _origin(first)
        if origin.body.stream:
            raise RequestError("stream is not supported in a transcript")
        if len(samples) != origin.body.sampling_params.n:
            raise RequestError("a row may have only one prompt")
        return first, {
            "line": {
                "request": request_json(first, origin, len(samples)),
                "prompt_ids": first.prompt,
                **grammar_json(first),
            },
            "samples": len(samples),
            "repeat_key": origin.repeat_key,
        }

    async def _prepare(self, task: Task) -> Json:
        """The start of the line for a route's body."""
        first, prepared = await offloaded(is_light(task.body), self._prepared, task)
        await self._client.check_grammars([first])
        return prepared

    def _exact(self, request: Json) -> list[_Sample]:
        """With the seed and the samples that it spells out, whatever the server's flags."""
        _Request.read({"request": request})
        is_chat = "messages" in request
        samples = self._parse(CHAT if is_chat else GENERATE, request)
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
        return outputs

    def _shown(self, output: RequestOutput, reader: Answer | None) -> Json:
        answer = full_answer(output, self._client.tokenizer is not None)
        if reader:
            choice = ChatChoice(tokenizer_of(self._client), reader, True)
            answer["message"] = choice.message(output)
        return answer

    async def _answer(self, task: Task) -> Json:
        samples = await offloaded(is_light(task.body), self._exact, task.body)
        outputs = await self._complete([sample.request for sample in samples])
        for output in outputs:
            if output.last_delta.finish == "abort":  # it would pass for the model's answer
                raise EngineError("the server aborted an answer")
        shown = map(self._shown, outputs, (sample.reader for sample in samples))
        return {"answers": await asyncio.to_thread(list, shown)}

    def _fault(
        self, task: Task, sample: _Sample, claim: Json, replayed: RequestOutput
    ) -> str | None:
        client = self._client
        request = sample.request
        # A server's clients may leave, or abort. What they got must begin the true answer.
        is_cut = task.is_recording and claim["finish_reason"] == {"type": "abort"}
        output = true_output(
            client, request, replayed, len(claim["output_ids"]) if is_cut else None
        )
        truth = self._shown(output, None if task.is_recording else sample.reader)
        fault = first_fault(client, claim, truth)
        if fault and task.version == 1 and client.tokenizer:
            output = true_output(client, replace(request, incremental=False), replayed, None)
            truth = as_first_released(output, full_answer(output, True), client.tokenizer)
            return first_fault(client, claim, truth) and fault
        return fault

    async def _judge(self, task: Task) -> Json:
        """The line's own fault, or one entry for each answer: its fault, or null."""
        line = task.body
        claims: list[Json] = line.get("answers", [])

        def replays() -> tuple[list[_Sample], list[Request]]:
            _Line.read({"line": line})
            samples = self._exact(line["request"])
            pairs = zip(samples, claims, strict=False)
            size = self._client.ready.vocab_size
            return samples, [replay_request(sample.request, claim, size) for sample, claim in pairs]

        samples, requests = await asyncio.to_thread(replays)
        if line["prompt_ids"] != samples[0].request.prompt:
            return {"fault": "prompt_ids are not the tokens of the request's prompt"}
        if len(claims) != len(samples):
            count = len(samples)
            return {"fault": f"there are {len(claims)} answers, but the request asks for {count}"}
        outputs = await self._complete(requests)
        if any(output.last_delta.finish == "abort" for output in outputs):
            raise EngineError("the server aborted a check")
        faults = map(self._fault, [task] * len(samples), samples, claims, outputs)
        return {"faults": await asyncio.to_thread(list, faults)}
