"""A chat route without a model: a test says which tokens are drawn."""

import json
import shutil
from types import SimpleNamespace

import tokenizers

from deepseek_det.chat.chat import Chat
from deepseek_det.chat.parsers import dsml, harmony
from deepseek_det.chat.parsers.call_formats import CALL_FORMATS
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.generation.protocol import OWN_NAMES
from deepseek_det.generation.request_output import RequestOutput
from deepseek_det.scheduler.request import OutputDelta
from deepseek_det.server.openai.choices import ChatChoice
from deepseek_det.server.openai.requests import chat_requests
from deepseek_det.server.protocol import ChatRequest
from deepseek_det.tokenizer.template import ChatTemplate

EOS = 1
TAGS = {tag for calls in CALL_FORMATS.values() for tag in calls.tags}
TAGS = sorted({*TAGS, *harmony.TAGS, dsml.MARK, "<think>", "</think>"})
# How a tokenizer holds the tags. DeepSeek's and Qwen's add them; Llama's and gpt-oss's are special.
KINDS = ("text", "added", "special")
QUESTION = {"role": "user", "content": "q"}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "Weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "get_time"}},
]


def write_tokenizer(source, folder, kind):
    """The tags take the place of the last made-up words."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    if kind == "text":
        return folder
    path = folder / "tokenizer.json"
    values = json.loads(path.read_text())
    values["model"]["vocab"] = dict(list(values["model"]["vocab"].items())[: -len(TAGS)])
    backend = tokenizers.Tokenizer.from_str(json.dumps(values))
    backend.add_tokens([tokenizers.AddedToken(tag, special=kind == "special") for tag in TAGS])
    backend.save(str(path))
    return folder


class Route:
    def __init__(self, parser, template=None, **flags):
        self.parser = parser
        self.tokenizer = parser.tokenizer
        args = ServerArgs("unused", sampling_defaults="openai", **flags)
        if template and not isinstance(template, ChatTemplate):
            template = ChatTemplate(template)
        self.chat = Chat(self.tokenizer, args, template)

    def made(self, messages=(QUESTION,), **fields):
        client = SimpleNamespace(tokenizer=self.tokenizer, parser=self.parser)
        body = ChatRequest.read({"messages": list(messages), **fields})
        return chat_requests(client, self.chat, body, "", OWN_NAMES)

    def prompt(self, messages=(QUESTION,), **fields):
        return self.tokenizer.decode(self.made(messages, **fields).requests[0].prompt, False)

    def ids(self, text):
        return self.tokenizer.encode(text, False)

    def answer(self, drawn, step=None, finish="stop", **fields):
        """The choice. With `step`, it is put together from a stream of so many tokens at a time."""
        ids = (self.ids(drawn) if isinstance(drawn, str) else drawn) + [EOS] * (finish == "stop")
        made = self.made(stream=step is not None, **fields)
        output = RequestOutput(made.requests[0], 0, self.parser.ready, self.tokenizer)
        choice = ChatChoice(self.tokenizer, made.answers[0], True)
        pieces = []
        size = step or len(ids) + 1
        for start in range(0, len(ids) or 1, size):
            is_last = start + size >= len(ids)
            output.apply(
                OutputDelta(0, ids[start : start + size], finish=finish if is_last else None)
            )
            pieces.append(choice.piece(output, step is not None, False))
            if output.finish_reason:
                break
        parts = [piece.get("delta") or piece["message"] for piece in pieces]
        calls = [call for part in parts for call in part.get("tool_calls", [])]
        if step:
            assert [call.pop("index") for call in calls] == list(range(len(calls)))
        return SimpleNamespace(
            message=parts[0],
            content="".join(part["content"] or "" for part in parts),
            reasoning="".join(part["reasoning_content"] or "" for part in parts),
            calls=[tuple(call["function"].values()) for call in calls],
            ids=[call["id"] for call in calls],
            finish=pieces[-1]["finish_reason"],
            reasoning_tokens=choice.reasoning_tokens,
        )
