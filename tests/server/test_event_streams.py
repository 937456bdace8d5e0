"""Events that are written as their deltas arrive, against a core that the test plays."""

import asyncio
import json
import re
import socket
import threading
from contextlib import asynccontextmanager

import pytest
import uvicorn

from deepseek_det.chat.chat import Chat
from deepseek_det.chat.parsers.answer import AnswerParser
from deepseek_det.client import pacing
from deepseek_det.client.client import Client
from deepseek_det.config.server_args import ResolvedArgs, ServerArgs
from deepseek_det.engine.messages import Abort, Ready
from deepseek_det.generation.offload import LOOP_COST
from deepseek_det.sampling.params import TokenLogprobs
from deepseek_det.scheduler.request import OutputDelta, Request
from deepseek_det.server.app import make_app

from .calls import THINK_END

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "hi"}]
IDS = {"input_ids": [300], "rid": 'a\0"%s{'}
# Words, and then bytes: controls, quotes and parts of characters.
TOKENS = [300, 301, THINK_END, *range(10, 250, 7)]
RESOLVED = {
    "device": "cpu",
    "dtype": "float32",
    "context_length": 4096,
    "attention_backend": "torch_native",
    "chunked_prefill_size": -1,
    "max_running_requests": 16,
    "mem_fraction_static": 1.0,
}


class Core:
    def __init__(self):
        self.commands = asyncio.Queue()

    def link(self, args, deliver):
        self.deliver = deliver
        ready = Ready(
            args=ResolvedArgs(**dict(args) | RESOLVED),
            fingerprint="0",
            fingerprint_parts={},
            architecture="",
            model_type="",
            vocab_size=512,
            eos_token_ids=[],
            max_total_tokens=4096,
            routed_experts_per_token=0,
        )
        deliver([ready])
        return self

    def send(self, commands):
        self.commands.put_nowait(commands)

    def close(self):
        pass

    def play(self, requests, tokens):
        """All the steps at once. On the way come a preemption and new weights."""
        for index, token in enumerate(tokens):
            scores = [TokenLogprobs(-0.5, token, [], [])]
            deltas = [
                OutputDelta(
                    request.id,
                    [token],
                    scores if request.params.return_logprob else [],
                    retractions=int(index > 10),
                    weight_version="new" if index > 30 else "old",
                    finish="length" if index == len(tokens) - 1 else None,
                )
                for request in requests
            ]
            self.deliver(deltas)


@asynccontextmanager
async def streaming(model, route, body, version="1.1", **flags):
    """A stream's core, requests and reader, once the core has the requests."""
    core = Core()
    args = ServerArgs(str(model), enable_deterministic_inference=True, **flags)
    client = Client(args, core.link)
    await client.start()
    app = make_app(client, Chat(client.tokenizer, args))
    config = uvicorn.Config(app, http="h11", lifespan="off", ws="none", log_config=None)
    config.load()
    state = uvicorn.server.ServerState()
    ours, theirs = socket.socketpair()
    await asyncio.get_running_loop().connect_accepted_socket(
        lambda: config.http_protocol_class(config, state, {}), theirs
    )
    reader, writer = await asyncio.open_connection(sock=ours)
    data = json.dumps(body | {"stream": True})
    headers = f"Host: a\r\nConnection: close\r\nContent-Length: {len(data)}"
    writer.write(f"POST {route} HTTP/{version}\r\n{headers}\r\n\r\n{data}".encode())
    assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
    requests = await core.commands.get()
    assert all(isinstance(request, Request) for request in requests)
    try:
        yield core, requests, reader
    finally:
        writer.close()
        client.close()


async def read_chunks(reader):
    body = b""
    while size := int(await reader.readline(), 16):
        body += await reader.readexactly(size)
        assert await reader.readexactly(2) == b"\r\n"
    return body


def frames(model, route, body, version="1.1", tokens=TOKENS, **flags):
    async def run():
        async with streaming(model, route, body, version, **flags) as (core, requests, reader):
            core.play(requests, tokens)
            return await (read_chunks(reader) if version == "1.1" else reader.read())

    text = asyncio.run(run()).decode()
    text = re.sub(r'("(created|created_at|e2e_latency)":)[\d.e-]+', r"\g<1>0", text)
    return re.sub(r'"resp_\w+"', '""', text).split("\n\n")[:-2]


def content(chunks):
    deltas = [json.loads(chunk[6:])["choices"][0]["delta"] for chunk in chunks]
    return "".join(delta["content"] for delta in deltas)


REASONING = {"reasoning_parser": "deepseek-r1"}
CASES = [
    ("/generate", IDS, {}),
    ("/generate", IDS | {"sampling_params": {"n": 2, "stop": " w301x"}}, {}),
    ("/generate", IDS | {"sampling_params": {"n": 2}}, {"incremental_streaming_output": True}),
    ("/generate", IDS | {"return_logprob": True}, {"incremental_streaming_output": True}),
    ("/generate", IDS, {"skip_tokenizer_init": True}),
    ("/v1/completions", {"prompt": [300], "rid": "a", "echo": True, "n": 2}, {}),
    (CHAT, {"messages": MESSAGES, "rid": "a", "stream_options": {"include_usage": True}}, {}),
    (CHAT, {"messages": MESSAGES, "rid": "a"}, REASONING),
    (CHAT, {"messages": MESSAGES, "rid": "a", "return_token_ids": True}, REASONING),
    ("/v1/responses", {"input": "hi"}, REASONING),
]


@pytest.mark.parametrize(("route", "body", "flags"), CASES)
def test_each_step_gets_its_event_though_all_steps_arrive_at_once(
    model, route, body, flags, monkeypatch
):
    monkeypatch.setattr(pacing, "TURN_SECONDS", 60)
    found = frames(model, route, body, **flags)
    assert len(found) >= len(TOKENS) and found == frames(model, route, body, "1.0", **flags)


def test_steps_that_merge_give_the_same_text(model, monkeypatch):
    body = {"messages": MESSAGES}
    expected = frames(model, CHAT, body)
    monkeypatch.setattr(pacing, "EVENTS_BEHIND", 20)
    merged = frames(model, CHAT, body)
    assert content(merged) == content(expected) != "" and len(merged) < len(expected)


SPANS = [{"version": "old", "start": 0, "end": 31}, {"version": "new", "start": 31, "end": 38}]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": [300]}),
        (CHAT, {"messages": MESSAGES}),
        ("/v1/responses", {"input": "hi"}),
    ],
)
def test_a_stream_names_every_version_that_made_its_answer(model, route, body):
    last = json.loads(frames(model, route, body)[-1].partition("data: ")[2])
    answer = last.get("response") or last["choices"][0]
    assert (answer["weight_version"], answer["weight_versions"]) == ("new", SPANS)


def test_a_chat_that_is_far_behind_is_merged_and_parsed_on_another_thread(model, monkeypatch):
    threads = []
    read = AnswerParser.read

    def noted(answer, update):
        threads.append(threading.current_thread())
        return read(answer, update)

    monkeypatch.setattr(AnswerParser, "read", noted)
    monkeypatch.setattr(pacing, "EVENTS_BEHIND", 8)
    count = LOOP_COST + 10
    chunks = frames(model, CHAT, {"messages": MESSAGES}, tokens=[300] * count)
    assert len(chunks) == 2 and content(chunks).count("w300") == count
    assert threads[-1] is not threading.current_thread()


def test_an_event_that_cannot_be_written_ends_its_own_request(model):
    async def run():
        body = IDS | {"return_logprob": True}
        async with streaming(model, "/generate", body) as (core, (request,), _):
            score = TokenLogprobs(object(), 300, [], [])
            core.deliver([OutputDelta(request.id, [300], [score])])
            assert await core.commands.get() == [Abort([request.id])]

    asyncio.run(run())
