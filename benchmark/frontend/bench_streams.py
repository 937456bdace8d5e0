"""The HTTP process's CPU time per streamed event, against a fake core that only keeps time.

    python benchmark/frontend/bench_streams.py

The core gives every stream one token per step. Its messages are decoded as the real link decodes
them. The reader is another process, and keeps up, so an event is skipped only if the server falls
seconds behind. Skipped tokens are not lost: they arrive with the next event.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import resource
import selectors
import socket
import sys
import tempfile
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import uvicorn

from deepseek_det.chat.chat import Chat
from deepseek_det.client.client import Client
from deepseek_det.client.ipc import Deliver
from deepseek_det.config.server_args import ResolvedArgs, ServerArgs
from deepseek_det.distributed.processes import calm_collector
from deepseek_det.engine.messages import Command, Ready, decode, encode
from deepseek_det.models.synthetic import CONFIGS, write_checkpoint
from deepseek_det.scheduler.request import OutputDelta, Request
from deepseek_det.server.app import make_app
from deepseek_det.server.lifecycle import SWITCH_SECONDS
from deepseek_det.tools.arguments import positive

WORD = 300  # a token of the small model's
MESSAGES = [{"role": "user", "content": "hi"}]
BODIES = {
    "/generate": {"input_ids": [WORD], "sampling_params": {"temperature": 0}},
    "/v1/completions": {"prompt": [WORD], "temperature": 0},
    "/v1/chat/completions": {"messages": MESSAGES, "temperature": 0},
    "/v1/responses": {"input": MESSAGES, "temperature": 0},
    "/v1/messages": {"messages": MESSAGES, "temperature": 0},
}
# The other routes send no event but a token's.
TOKEN_EVENTS = {"/v1/responses": rb"_text\.delta\n", "/v1/messages": rb'"(thinking|text)_delta"'}
END = b"0\r\n\r\n"  # of a chunked reply


def fake_ready(args: ServerArgs, vocab_size: int, context_length: int) -> Ready:
    chosen = {
        "device": "cpu",
        "dtype": "float32",
        "context_length": context_length,
        "attention_backend": "torch_native",
        "chunked_prefill_size": -1,
        "max_running_requests": 2**14,
        "mem_fraction_static": 1.0,
    }
    return Ready(
        args=ResolvedArgs(**dict(args) | chosen),
        fingerprint="0" * 16,
        fingerprint_parts={},
        architecture="",
        model_type="",
        vocab_size=vocab_size,
        eos_token_ids=[],
        max_total_tokens=2**30,
        routed_experts_per_token=0,
    )


class FakeCore:
    """A link. Once all the streams have come, it steps at a fixed pace."""

    def __init__(self, options: argparse.Namespace, args: ServerArgs, deliver: Deliver) -> None:
        self._options = options
        self._deliver = deliver
        self._ids: list[int] = []
        deliver([fake_ready(args, CONFIGS["llama"]["vocab_size"], context_length=2**16)])

    def send(self, commands: list[Command]) -> None:
        self._ids += [command.id for command in commands if isinstance(command, Request)]
        if len(self._ids) == self._options.streams:
            threading.Thread(target=self._step, args=(self._ids,), daemon=True).start()
            self._ids = []

    def _step(self, ids: list[int]) -> None:
        deltas = [OutputDelta(request_id, [WORD], weight_version="default") for request_id in ids]
        lines = [encode(deltas)] * (self._options.tokens - 1)
        lines.append(encode([replace(delta, finish="length") for delta in deltas]))
        start = time.perf_counter()
        for step, line in enumerate(lines, 1):
            time.sleep(max(start + step * self._options.step_ms / 1000 - time.perf_counter(), 0))
            self._deliver(decode(line))

    def close(self) -> None:
        self._ids = []


def serve(options: argparse.Namespace, listener: socket.socket, parent: Connection) -> None:
    """Answers each of the parent's messages with this process's CPU time."""

    def report() -> None:
        while parent.recv():
            parent.send(time.process_time())

    async def run(folder: str) -> None:
        flags = {"incremental_streaming_output": True} if options.incremental else {}
        flags["reasoning_parser"] = options.reasoning_parser
        args = ServerArgs(folder, enable_deterministic_inference=True, **flags)
        client = Client(args, lambda args, deliver: FakeCore(options, args, deliver))
        await client.start()
        app = make_app(client, Chat(client.tokenizer, args))
        calm_collector()
        sys.setswitchinterval(SWITCH_SECONDS)
        threading.Thread(target=report, daemon=True).start()
        config = uvicorn.Config(
            app, http="h11", lifespan="off", log_level="error", backlog=options.streams
        )
        await uvicorn.Server(config).serve([listener])

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), CONFIGS["llama"])
        asyncio.run(run(folder))


def open_streams(address: tuple[str, int], route: str, count: int) -> list[socket.socket]:
    body = json.dumps(BODIES[route] | {"stream": True})
    request = f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    streams = [socket.create_connection(address) for _ in range(count)]
    for stream in streams:
        stream.sendall(request.encode())
    for stream in streams:
        stream.recv(1, socket.MSG_PEEK)
    return streams


def count_events(streams: list[socket.socket], route: str) -> int:
    replies = {stream: bytearray() for stream in streams}
    with selectors.DefaultSelector() as selector:
        for stream in streams:
            selector.register(stream, selectors.EVENT_READ)
        while selector.get_map():
            time.sleep(0.05)  # or waking this process would be most of the cost of a write
            for key, _ in selector.select():
                data = key.fileobj.recv(2**20)
                if not data:
                    raise SystemExit("the server closed a stream")
                replies[key.fileobj] += data
                if replies[key.fileobj].endswith(END):
                    selector.unregister(key.fileobj)
                    key.fileobj.close()
    return sum(
        len(re.findall(TOKEN_EVENTS.get(route, b"data: {"), reply)) for reply in replies.values()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--streams", type=positive, default=1024)
    parser.add_argument("--tokens", type=positive, default=128)
    parser.add_argument("--step-ms", type=positive, default=40)
    parser.add_argument("--incremental", action="store_true", help="for /generate")
    parser.add_argument("--reasoning-parser", default="deepseek-r1", help="or none")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def cpu_seconds() -> float:
        ours.send(True)
        return ours.recv()

    with socket.create_server(("127.0.0.1", 0), backlog=options.streams) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = context.Process(target=serve, args=(options, listener, theirs))
        server.start()
        theirs.close()
        try:
            print("| Route | Streams | Events per token | CPU per event | Core in use | Delay |")
            print("|---|---|---|---|---|---|")
            for route in BODIES:
                streams = open_streams(listener.getsockname(), route, options.streams)
                start = time.perf_counter()
                cpu_before = cpu_seconds()
                events = count_events(streams, route)
                cpu = cpu_seconds() - cpu_before
                seconds = time.perf_counter() - start
                delay = max(seconds - options.tokens * options.step_ms / 1000, 0)
                print(
                    f"| `{route}` | {options.streams} "
                    f"| {events / options.streams / options.tokens:.3f} "
                    f"| {cpu / events * 1e6:.0f} µs | {cpu / seconds:.0%} | {delay:.2f} s |"
                )
        finally:
            server.terminate()
            server.join()


if __name__ == "__main__":
    main()
