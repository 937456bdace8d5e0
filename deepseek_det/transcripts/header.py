"""Makes the header that describes what a client serves."""

import asyncio

from ..chat.chat import Chat
from ..client.client import Client
from ..client.weights_digest import ServedWeights, digest
from ..version import __version__
from .format import FORMAT, VERSION, Header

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


def _tokenizer_digest(client: Client) -> str:
    """Hash what the tokenizer does, not its files. Transcripts store this, so it never changes."""
    tokenizer = client.tokenizer
    ends = sorted(client.ready.eos_token_ids)
    if tokenizer is None:
        return digest([ends])
    every_token = tokenizer.decode(list(range(client.ready.vocab_size)), skip_special_tokens=False)
    return digest([ends, tokenizer.eos_id, every_token, tokenizer.encode(_SAMPLE_TEXT)])


class Headers:
    """Makes a recording's header for each set of weights that a client serves."""

    def __init__(self, client: Client, chat: Chat) -> None:
        self._client = client
        self._chat = chat
        self._tokenizer: str | None = None

    async def of(self, weights: ServedWeights) -> Header:
        ready = self._client.ready
        if self._tokenizer is None:
            self._tokenizer = await asyncio.to_thread(_tokenizer_digest, self._client)
        template = self._chat.template
        parsers = self._chat.parsers._asdict()
        chat = {
            "template": digest([template.source]) if template else None,
            **parsers,
            "sampling_defaults": self._chat.defaults,
        }
        flags = {name: getattr(ready.args, name) for name in MODEL_FLAGS + RUN_FLAGS + CHAT_FLAGS}
        flags |= parsers
        if ready.args.emulate_hopper:
            flags["emulate_hopper"] = True
        if weights.updates and weights.load_format != "tensor":
            flags["load_format"] = weights.load_format
        if weights.model_path != ready.args.model_path:  # the tokenizer is still the first one's
            flags["tokenizer_path"] = ready.args.tokenizer_path or ready.args.model_path
        flags["model_path"] = weights.model_path
        flags["revision"] = weights.revision
        return Header(
            format=FORMAT,
            version=VERSION,
            release=__version__,
            fingerprint=ready.fingerprint,
            fingerprint_parts=ready.fingerprint_parts,
            weights=await weights.digest(),
            tokenizer=self._tokenizer,
            chat=chat,
            flags=flags,
            weight_updates=weights.updates,
        )
