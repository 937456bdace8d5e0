"""What the largest requests on each route do to a bystander.

    python benchmark/frontend/bench_bystander.py

It starts a server on the CPU with a tiny random model that has SmolLM2's tokenizer and V3's context
length, so that the model's own work is small. While each request runs, another process asks for
/health every 10 ms and reads a stream. The stream also waits for the engine, which shares its steps
among all requests. Memory is the growth of the HTTP process's peak, and is read on Linux only.
"""

import argparse
import http.client
import json
import multiprocessing
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from deepseek_det.config.files import model_folder
from deepseek_det.models.synthetic import CONFIGS, write_checkpoint

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 163_840
MODEL = {"vocab_size": 49152, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
WORDS = "The quick brown fox jumps over the lazy dog, twice. "
BYSTANDER = {"prompt": [5], "max_tokens": 10_000, "ignore_eos": True, "stream": True}
CHAT = "/v1/chat/completions"


class Case(NamedTuple):
    name: str
    route: str
    body: Callable[[], Any]
    # The engine would take minutes over it, so it is aborted once the engine has it.
    is_aborted: bool = False


def text(size: int) -> str:
    return WORDS * (size // len(WORDS))


def scored(prompt: int, new_tokens: int, top: int, stream: bool) -> dict[str, Any]:
    return {
        "input_ids": [5] * prompt,
        "sampling_params": {"max_new_tokens": new_tokens, "ignore_eos": True},
        "return_logprob": True,
        "return_text_in_logprobs": True,
        "logprob_start_len": 0,
        "top_logprobs_num": top,
        "stream": stream,
    }


def chat(*contents: str, **fields: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": item} for item in contents], **fields}


CASES = [
    Case("10 MB of text", "/generate", lambda: {"text": text(10**7)}),
    Case("10 MB of text", CHAT, lambda: chat(text(10**7))),
    Case("10 MB of text", "/tokenize", lambda: {"prompt": text(10**7)}),
    Case("a text that fills the context", "/generate", lambda: {"text": text(650_000)}, True),
    Case("a million tokens", "/tokenize", lambda: {"prompt": text(4 * 10**6)}),
    Case("16,384 texts", "/tokenize", lambda: {"prompt": [text(500)] * 16384}),
    Case("8 million ids", "/detokenize", lambda: {"tokens": [[300] * 2**20] * 8}),
    Case("16,384 messages", CHAT, lambda: chat(*["hi"] * 16384, max_tokens=1), True),
    Case("30 million ids", "/generate", lambda: {"input_ids": [[300] * 150_000] * 200}, True),
    Case("16,384 answers", "/v1/completions", lambda: {"prompt": ["a"] * 4, "n": 4096}, True),
    Case("100 MB of empty lists", "/generate", lambda: {"text": "a", "user": [[]] * 33_000_000}),
    Case("500 ids, top 1,024", "/generate", lambda: scored(500, 16, 1024, False)),
    Case("500 ids, top 1,024, streamed", "/generate", lambda: scored(500, 16, 1024, True)),
    Case("600 tokens, top 20, streamed", "/generate", lambda: scored(1, 600, 20, True)),
    Case(
        "echo of 500 ids, top 1,024",
        "/v1/completions",
        lambda: {"prompt": [5] * 500, "echo": True, "logprobs": 1024},
    ),
    Case(
        "256 tokens, top 1,024",
        CHAT,
        lambda: chat("hi", max_tokens=256, ignore_eos=True, logprobs=True, top_logprobs=1024),
    ),
]


@contextmanager
def call(port: int, route: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET" if body is None else "POST", route, body)
        yield connection.getresponse()


def ask(port: int, route: str, body: Any = None) -> bytes:
    with call(port, route, None if body is None else json.dumps(body).encode()) as response:
        return response.read()


class Waits(NamedTuple):
    health: float
    stream: float


def stand_by(port: int, parent: Connection) -> None:
    """Sends the longest waits, once the parent says that its request is over."""
    gaps = [0.0]
    latencies = [0.0]

    def read_stream(response: http.client.HTTPResponse) -> None:
        last = time.perf_counter()
        for _ in response:
            gaps.append(time.perf_counter() - last)
            last += gaps[-1]

    with call(port, "/v1/completions", json.dumps(BYSTANDER | {"rid": "by"}).encode()) as response:
        reader = threading.Thread(target=read_stream, args=(response,))
        reader.start()
        parent.send(None)
        while not parent.poll(0.01):
            start = time.perf_counter()
            ask(port, "/health")
            latencies.append(time.perf_counter() - start)
        ask(port, "/abort_request", {"abort_all": True})
        reader.join()
    parent.send(Waits(max(latencies), max(gaps)))


def abort_when_queued(port: int) -> None:
    while json.loads(ask(port, "/get_load"))[0]["num_reqs"] < 2:
        time.sleep(0.02)
    ask(port, "/abort_request", {"rid": "large"})


def peak_megabytes(pid: int, reset: bool = False) -> float:
    with suppress(OSError):
        if reset:
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1e3
    return float("nan")


def measure(case: Case, port: int, pid: int) -> str:
    fields = case.body() | ({"rid": "large"} if case.is_aborted else {})
    body = json.dumps(fields, separators=(",", ":")).encode()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    bystander = context.Process(target=stand_by, args=(port, theirs), daemon=True)
    bystander.start()
    theirs.close()
    ours.recv()
    before = peak_megabytes(pid, reset=True)
    start = time.perf_counter()
    if case.is_aborted:
        threading.Thread(target=abort_when_queued, args=(port,), daemon=True).start()
    with call(port, case.route, body) as response:
        size = sum(map(len, iter(lambda: response.read(2**20), b"")))
    seconds = time.perf_counter() - start
    time.sleep(0.3)  # freeing a request takes time too
    ours.send(None)
    waits = ours.recv()
    bystander.join()
    return (
        f"| `{case.route}` | {case.name} | {response.status} | {seconds:.1f} s "
        f"| {size / 1e6:.1f} MB | {peak_megabytes(pid) - before:.0f} MB "
        f"| {waits.health:.2f} s | {waits.stream:.2f} s |"
    )


def start_server(folder: Path, port: int, flags: list[str]) -> subprocess.Popen[bytes]:
    write_checkpoint(folder, CONFIGS["llama"] | MODEL)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_folder(TOKENIZER) / name, folder / name)
    command = [sys.executable, "-m", "deepseek_det.launch_server", "--model-path", str(folder)]
    command += ["--device", "cpu", "--port", str(port), "--log-level", "error"]
    return subprocess.Popen([*command, "--chunked-prefill-size", "128", *flags])


def wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with suppress(OSError), call(port, "/health") as response:
            if response.status == 200:
                return
        time.sleep(0.2)
    raise SystemExit("the server did not start")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0], epilog="Other flags go to the server."
    )
    parser.add_argument("--only", default="", help="a regular expression for 'ROUTE REQUEST'")
    options, flags = parser.parse_known_args()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, start_server(Path(folder), port, flags) as server:
        try:
            wait_until_ready(server, port)
            print("| Route | Request | Status | Time | Reply | Memory | `/health` | Stream's gap |")
            print("|---|---|---|---|---|---|---|---|")
            for case in CASES:
                if re.search(options.only, f"{case.route} {case.name}"):
                    print(measure(case, port, server.pid), flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
