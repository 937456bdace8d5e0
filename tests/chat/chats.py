"""A chat route without a model: a test says which tokens are drawn."""

import json
import shutil
from types import SimpleNamespace

import tokenizers

from deepseek_det.chat.chat import Chat
from deepseek_det.chat.parsers import harmony
from deepseek_det.chat.parsers.answer_format import FORMATS
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.generation.request_output import RequestOutput, Update
from deepseek_det.scheduler.request import OutputDelta
from deepseek_det.server.openai.chat import ChatRenderer
from deepseek_det.server.openai.chat_fields import ChatFields
from deepseek_det.tokenizer.template import ChatTemplate

EOS = 1
TAGS = {tag for calls in FORMATS.values() for tag in calls.tags}
TAGS = sorted({*TAGS, *harmony.TAGS, "<think>", "</think>"})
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


def conversation(messages, **fields):
    return ChatFields.read({"messages": messages, **fields}).conversation()


class Route:
    def __init__(self, builder, template=None, **flags):
        self.builder = builder
        self.tokenizer = builder.tokenizer
        args = ServerArgs("unused", sampling_defaults="openai", **flags)
        if template and not isinstance(template, ChatTemplate):
            template = ChatTemplate(template)
        self.chat = Chat(self.tokenizer, args, template)

    def made(self, messages=(QUESTION,), **fields):
        return ChatRenderer(self.builder, self.chat, {"messages": list(messages), **fields})

    def request(self, *messages, **fields):
        return self.made(*messages, **fields).samples[0].request

    def prompt(self, messages=(QUESTION,), **fields):
        return self.tokenizer.decode(self.request(messages, **fields).prompt, False)

    def ids(self, text):
        return self.tokenizer.encode(text, False)

    def answer(self, drawn, step=None, finish="stop", **fields):
        """The choice. With `step`, it is put together from a stream of so many tokens at a time."""
        ids = (self.ids(drawn) if isinstance(drawn, str) else drawn) + [EOS] * (finish == "stop")
        made = self.made(stream=step is not None, **fields)
        output = RequestOutput(made.samples[0], 0, self.tokenizer)
        update = Update(output)
        pieces = []
        size = step or len(ids) + 1
        for start in range(0, len(ids) or 1, size):
            is_last = start + size >= len(ids)
            output.apply(
                OutputDelta(0, ids[start : start + size], finish=finish if is_last else None)
            )
            pieces.append(made.choice(update))
            update = update.following()
            if output.finish_reason:
                break
        parts = [piece.get("delta") or piece["message"] for piece in pieces]
        deltas = [call for part in parts for call in part.get("tool_calls", [])]
        calls = []
        for delta in deltas:
            if "id" in delta:
                calls.append(delta)
            else:
                calls[-1]["function"]["arguments"] += delta["function"]["arguments"]
            assert not step or delta.pop("index") == len(calls) - 1
        return SimpleNamespace(
            message=parts[0],
            content="".join(part["content"] or "" for part in parts),
            reasoning="".join(part["reasoning_content"] or "" for part in parts),
            calls=[tuple(call["function"].values()) for call in calls],
            ids=[call["id"] for call in calls],
            call_deltas=len(deltas),
            finish=pieces[-1]["finish_reason"],
            reasoning_tokens=made.reasoning_tokens,
        )
