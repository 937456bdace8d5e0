"""Reads Kimi's and Moonlight's `tiktoken.model`, and adds what their tokenizer class adds to it."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import StartupError

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
)
PATTERN = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
RESERVED = 256  # ids after the file's last, some of which tokenizer_config.json names
# tiktoken's regex overflows its stack on long runs.
# The models' own tokenizer cuts text at the same places.
LONGEST_TEXT = 400_000
LONGEST_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{LONGEST_RUN}}}|(?<!\S)\S{{{LONGEST_RUN}}}")


def _pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), LONGEST_TEXT):
        part = text[offset : offset + LONGEST_TEXT]
        start = 0
        for run in re.finditer(r"\s+|\S+", part) if len(part) > LONGEST_RUN else ():
            for cut in range(run.start() + LONGEST_RUN, run.end(), LONGEST_RUN):
                yield part[start:cut]
                start = cut
        yield part[start:]


def _read_ranks(path: Path) -> dict[bytes, int]:
    try:
        lines = [line.split() for line in path.read_bytes().splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except (OSError, ValueError) as error:
        raise StartupError(
            f"{path} must hold a base64 token and its rank on each line: {error}"
        ) from error
    if sorted(ranks.values()) != list(range(len(ranks))) or any(
        bytes([byte]) not in ranks for byte in range(256)
    ):
        raise StartupError(
            f"{path} is truncated or damaged: it must have every byte, and ranks without gaps"
        )
    return ranks


class TiktokenVocabulary:
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()

    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        import tiktoken

        ranks = _read_ranks(path)
        added = {
            index: f"<|reserved_token_{index}|>"
            for index in range(len(ranks), len(ranks) + RESERVED)
        }
        self.special_ids = set(added)
        named = set()
        try:
            for key, token in config["added_tokens_decoder"].items():
                if int(key) < len(ranks) or not (
                    isinstance(token["content"], str) and token["content"]
                ):
                    raise ValueError(
                        f"token {key} must have text, and an id beyond the file's "
                        f"{len(ranks)} tokens"
                    )
                added[int(key)] = token["content"]
                named.add(int(key))
                (self.special_ids.add if token.get("special") else self.special_ids.discard)(
                    int(key)
                )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StartupError(
                f"{path} needs a valid added_tokens_decoder in tokenizer_config.json: {error}"
            ) from error
        if len(ranks) not in named:
            raise StartupError(
                f"{path} is truncated: it ends before the first token that "
                "tokenizer_config.json adds"
            )
        self.added = {text: index for index, text in added.items()}
        self.plain_added = set(self.added)
        self._bytes = {rank: token for token, rank in ranks.items()} | {
            i: text.encode() for i, text in added.items()
        }
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=self.added
        )

    def token_to_id(self, token: str) -> int | None:
        return self.added.get(token)

    def may_cut(self, text: str) -> bool:
        """Return whether the text is encoded in one go, so that no place in it is counted."""
        return len(text) <= LONGEST_TEXT and not _LONG_RUN.search(text)

    def describe(self, vocab_size: int) -> dict[str, object]:
        tokens = {index: data for index, data in self._bytes.items() if index < vocab_size}
        ranks = {
            base64.b64encode(data).decode(): index
            for index, data in tokens.items()
            if index not in self.special_ids
        }
        special = {tokens[index].decode(): index for index in self.special_ids & tokens.keys()}
        return {"ranks": ranks, "special": special, "pattern": PATTERN}

    def encode(self, text: str) -> list[int]:
        return [
            token
            for piece in _pieces(text)
            for token in self._encoding.encode(piece, allowed_special="all")
        ]

    def encode_plain(self, text: str, follows_token: bool) -> list[int]:
        return [token for piece in _pieces(text) for token in self._encoding.encode_ordinary(piece)]

    def offsets(self, text: str) -> list[int]:
        return self._encoding.decode_with_offsets(self.encode(text))[1]

    def token_bytes(self, token: int, is_first: bool) -> bytes:
        return self._bytes.get(token, b"")

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        kept = (token for token in ids if not (skip_special_tokens and token in self.special_ids))
        return b"".join(self._bytes.get(token, b"") for token in kept).decode(errors="replace")
