"""The HTTP process's CPU time for an agent's next turn on a long context, up to its first token.

    python benchmark/frontend/bench_turns.py --tokenizer-path HuggingFaceTB/SmolLM2-135M-Instruct

The context is this project's source, as the results of calls. A fake core decodes each request as
the real one does, and answers at once. Every prompt's ids are checked against the whole text's.
"""

import argparse
import asyncio
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from bench_streams import WORD, fake_ready

import deepseek_det
from deepseek_det.chat.chat import Chat
from deepseek_det.client.client import Client
from deepseek_det.client.ipc import Deliver
from deepseek_det.config.files import model_folder
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.processes import calm_collector
from deepseek_det.engine.messages import Command, decode, encode
from deepseek_det.scheduler.request import OutputDelta, Request
from deepseek_det.server.app import make_app
from deepseek_det.server.openai.chat_fields import ChatFields
from deepseek_det.tokenizer.template import read_template_file
from deepseek_det.tools.arguments import positive

RESULT_CHARACTERS = 2000
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [
    {"function": {"name": f"read{n}", "description": "Reads. " * 60, "parameters": PARAMETERS}}
    for n in range(12)
]


class InstantCore:
    def __init__(self, args: ServerArgs, deliver: Deliver) -> None:
        self._deliver = deliver
        self.prompt: list[int] = []
        deliver([fake_ready(args, vocab_size=2**18, context_length=2**20)])

    def send(self, commands: list[Command]) -> None:
        for request in decode(encode(commands)):
            if isinstance(request, Request):
                self.prompt = list(request.prompt)
                self._deliver([OutputDelta(request.id, [WORD], finish="length")])

    def close(self) -> None:
        self.prompt = []


def exchanges() -> Iterator[list[dict[str, Any]]]:
    paths = sorted(Path(deepseek_det.__file__).parent.rglob("*.py"))
    # A chat that quotes a thinking tag is rendered twice, and other projects' sources have none.
    source = "".join(path.read_text() for path in paths).replace("think>", "thought>")
    for start in range(0, len(source), RESULT_CHARACTERS):
        function = {"name": "read0", "arguments": json.dumps({"path": f"part{start}.py"})}
        call = {"id": f"call_{start}", "type": "function", "function": function}
        result = source[start : start + RESULT_CHARACTERS]
        yield [
            {"role": "assistant", "reasoning_content": "I read on.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]


async def measure(options: argparse.Namespace, folder: str) -> None:
    args = ServerArgs(folder, enable_deterministic_inference=True)
    cores: list[InstantCore] = []

    def link(args: ServerArgs, deliver: Deliver) -> InstantCore:
        cores.append(InstantCore(args, deliver))
        return cores[0]

    client = Client(args, link)
    await client.start()
    template = read_template_file(options.chat_template) if options.chat_template else None
    chat = Chat(client.tokenizer, args, template)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(make_app(client, chat)))
    calm_collector()
    history = [{"role": "user", "content": "Read the source."}]
    following = exchanges()

    def whole_ids() -> list[int]:
        conversation = ChatFields.read({"messages": history, "tools": TOOLS}).conversation()
        prompt = chat.prompt(conversation, 2**30)
        return client.tokenizer.encode(prompt.text, False, quoted=prompt.quoted)

    async def turn(salt: str) -> float:
        history.extend(next(following))
        fields = {"messages": history, "tools": TOOLS, "stream": True, "cache_salt": salt}
        body = json.dumps(fields).encode()
        start = time.process_time()
        reply = await http.post("http://localhost/v1/chat/completions", content=body)
        milliseconds = 1000 * (time.process_time() - start)
        if not reply.is_success or cores[0].prompt != whole_ids():
            raise SystemExit(f"the prompt's ids are wrong: {reply.text}")
        return milliseconds

    await turn("warm-up")
    print("| Context | Messages | First turn | Next turns, median | Next turns, worst |")
    print("|--:|--:|--:|--:|--:|")
    for tokens in sorted(options.tokens):
        while (missing := tokens - len(whole_ids())) > 0:
            for _ in range(missing // RESULT_CHARACTERS + 1):
                history.extend(next(following))
        first, *later = [await turn(str(tokens)) for _ in range(1 + options.turns)]
        print(
            f"| {tokens:,} | {len(history)} | {first:.0f} ms "
            f"| {statistics.median(later):.0f} ms | {max(later):.0f} ms |"
        )
    client.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokenizer-path", required=True)
    parser.add_argument("--chat-template", help="a Jinja file; default: the tokenizer's")
    parser.add_argument("--tokens", type=positive, nargs="+", default=[10_000, 50_000, 100_000])
    parser.add_argument("--turns", type=positive, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for path in model_folder(options.tokenizer_path).iterdir():
            if path.suffix in (".json", ".jinja", ".model"):
                shutil.copy(path, folder)
        asyncio.run(measure(options, folder))


if __name__ == "__main__":
    main()
