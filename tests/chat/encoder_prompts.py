"""Random chats, and digests of the prompts that DeepSeek's own encoders make of them.

The encoders come with the checkpoints, and are no part of this project. To record them again:

    python -m tests.chat.encoder_prompts encoding_dsv32.py encoding_dsv4.py

The V4 encoder on record is that of the preview release.
"""

import hashlib
import json
import random
import runpy
import sys
from pathlib import Path

from .chats import TOOLS

RECORD = Path(__file__).with_suffix(".json")
CHATS = 300
VALUES = ["", " a\n", '"', "中文 🙂", "{x}", "<b></b>", "12", 12, -0.5, True, None, ["é", {"a": 1}]]


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": item}} for item in arguments]
    return {"role": "assistant", "tool_calls": calls}


def random_chat(draws):
    """Each call has an id, and the results come in any order."""

    def said(role):
        return {"role": role, "content": str(draws.choice(VALUES))}

    def answer(count):
        ids = [f"call_{len(messages)}_{place}" for place in range(count)]
        arguments = [
            json.dumps({f"k{key}": draws.choice(VALUES) for key in range(draws.randrange(4))})
            for _ in ids
        ]
        message = said("assistant") | calling(*arguments) | {"reasoning_content": "So.\n"}
        for call, name in zip(message["tool_calls"], ids, strict=True):
            call |= {"id": name, "type": "function"}
        return [message, *(said("tool") | {"tool_call_id": n} for n in draws.sample(ids, count))]

    messages = [said("system")]
    for _ in range(draws.randint(1, 4)):
        messages += [said(role) for role in draws.choice([[], [], ["user"], ["system"]])]
        messages.append(said("user"))
        for count in [*draws.choices([1, 2, 3], k=draws.randrange(3)), 0]:
            messages += answer(count)
    return messages[:-1]


def random_request(model, seed):
    """The fields of a chat whose first message is a system's."""
    draws = random.Random(seed)
    system, *rest = random_chat(draws)
    fields = {"tools": TOOLS[: draws.randrange(3)], "thinking": draws.random() < 0.5}
    if model == "v4":
        # It writes a later system message in place, even where that costs an answer its opening.
        rest = [message for message in rest if message["role"] != "system"]
        effort = draws.choice([None, "high", "max"])
        fields["reasoning_effort"] = effort if fields["thinking"] else None
    return fields | {"messages": [system, *rest]}


def digest(prompt):
    return hashlib.sha256(prompt.encode()).hexdigest()[:8]


def differing_seeds(model, render):
    """The chats for which `render(**fields)` is not the encoder's prompt."""
    seeds = []
    for seed, expected in zip(
        range(CHATS), json.loads(RECORD.read_text())[model].split(), strict=True
    ):
        fields = random_request(model, seed)
        system, *rest = fields["messages"]
        if not system["content"] and rest[0]["role"] != "system":
            fields["messages"] = rest  # only the encoder needs it, to carry the tools
        if digest(render(**fields)) != expected:
            seeds.append(seed)
    return seeds


def record(model, path):
    encode = runpy.run_path(path)["encode_messages"]
    for seed in range(CHATS):
        fields = random_request(model, seed)
        system, *rest = fields.pop("messages")
        messages = [system | {"tools": fields.pop("tools")}, *rest]
        yield digest(encode(messages, "thinking" if fields.pop("thinking") else "chat", **fields))


if __name__ == "__main__":
    paths = zip(("v32", "v4"), sys.argv[1:], strict=True)
    digests = {model: " ".join(record(model, path)) for model, path in paths}
    RECORD.write_text(json.dumps(digests, indent=1) + "\n")
