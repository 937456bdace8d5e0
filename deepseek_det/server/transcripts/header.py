"""A transcript's first line: all that its answers depend on, besides their requests."""

import asyncio
from dataclasses import dataclass
from typing import Any

from ...chat.chat import Chat
from ...client.client import Client
from ...client.weights_digest import UNKNOWN, ServedWeights, digest
from ...version import __version__

Json = dict[str, Any]

FORMAT = "deepseek-det-transcript"
VERSION = 2
# The flags that say which model answered, how it was run, and how its chats were read and written.
MODEL_FLAGS = (
    "model_path",
    "revision",
    "tokenizer_path",
    "load_format",
    "json_model_override_args",
)
RUN_FLAGS = ("skip_tokenizer_init", "dtype", "context_length", "device", "attention_backend")
CHAT_FLAGS = ("chat_template", "reasoning_parser", "tool_call_parser", "sampling_defaults")

_SAMPLE_TEXT = "Each of 1,234.5 words' ids,\n\tin order:  naïve 确定性 🙂 x+=y;"


@dataclass(frozen=True)
class Setup:
    fingerprint: str
    fingerprint_parts: Json
    weights: str
    tokenizer: str
    chat: Json | None = None  # None where there are no chats

    def differences(
        self, other: "Setup", ours: str = "in the transcript", theirs: str = "here"
    ) -> list[str]:
        """Weights that are unknown on either side are not among them."""

        def both(first: object, second: object) -> str:
            return f"{first} {ours}, {second} {theirs}"

        def parts(first: Json, second: Json) -> list[str]:
            return [
                f"  {key}: {both(first.get(key), second.get(key))}"
                for key in sorted(first.keys() | second.keys())
                if first.get(key) != second.get(key)
            ]

        found = []
        if self.fingerprint != other.fingerprint:
            found.append(f"different fingerprint: {both(self.fingerprint, other.fingerprint)}")
            found += parts(self.fingerprint_parts, other.fingerprint_parts)
        if self.weights != other.weights and UNKNOWN not in (self.weights, other.weights):
            found.append(f"different weights: {both(self.weights, other.weights)}")
        if self.tokenizer != other.tokenizer:
            found.append(f"different tokenizer: {both(self.tokenizer, other.tokenizer)}")
        if self.chat and other.chat and (changed := parts(self.chat, other.chat)):
            found += ["different chat settings:", *changed]
        return found


@dataclass(frozen=True, kw_only=True)
class Header:
    setup: Setup
    flags: Json
    version: int = VERSION
    release: str = __version__
    # `run` knows its requests beforehand. A server's recording has `weight_updates` instead.
    requests: int | None = None
    requests_digest: str | None = None
    weight_updates: int | None = None
    other_keys: tuple[str, ...] = ()  # in the file, and not of the format

    @property
    def is_recording(self) -> bool:
        return self.weight_updates is not None

    def as_json(self) -> Json:
        fields = {
            "format": FORMAT,
            "version": self.version,
            "release": self.release if self.version > 1 else None,
            **vars(self.setup),
            "flags": self.flags,
            "requests": self.requests,
            "requests_digest": self.requests_digest,
            "weight_updates": self.weight_updates,
        }
        return {key: value for key, value in fields.items() if value is not None}


def _tokenizer_digest(client: Client) -> str:
    """Of what it does, not of its files:
    the ids that end an answer, every token's text, and one text's ids. It must never change.
    """
    tokenizer = client.tokenizer
    ends = sorted(client.ready.eos_token_ids)
    if tokenizer is None:
        return digest([ends])
    every_token = tokenizer.decode(list(range(client.ready.vocab_size)), skip_special_tokens=False)
    return digest([ends, tokenizer.eos_id, every_token, tokenizer.encode(_SAMPLE_TEXT)])


class Headers:
    """Describes what a client serves."""

    def __init__(self, client: Client, chat: Chat) -> None:
        self._client = client
        self._chat = chat
        self._tokenizer: str | None = None

    async def of(self, weights: ServedWeights) -> Header:
        ready = self._client.ready
        if self._tokenizer is None:
            self._tokenizer = await asyncio.to_thread(_tokenizer_digest, self._client)
        template = self._chat.template
        chat = {
            "template": digest([template.source]) if template else None,
            "reasoning_parser": ready.args.reasoning_parser,
            "tool_call_parser": ready.args.tool_call_parser,
            "sampling_defaults": self._chat.defaults,
        }
        flags = {name: getattr(ready.args, name) for name in MODEL_FLAGS + RUN_FLAGS + CHAT_FLAGS}
        if weights.updates and weights.load_format != "tensor":
            flags["load_format"] = weights.load_format
            flags["revision"] = weights.revision
        if weights.model_path != ready.args.model_path:  # the tokenizer is still the first one's
            flags["tokenizer_path"] = ready.args.tokenizer_path or ready.args.model_path
            flags["model_path"] = weights.model_path
        setup = Setup(
            fingerprint=ready.fingerprint,
            fingerprint_parts=ready.fingerprint_parts,
            weights=await weights.digest(),
            tokenizer=self._tokenizer,
            chat=chat,
        )
        return Header(setup=setup, flags=flags, weight_updates=weights.updates)
