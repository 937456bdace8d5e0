"""Reads `tokenizer.json` directly, since transformers may pick a class that loses spaces."""

import json
import re
import uuid
from pathlib import Path

import tokenizers

from ..config.validation import shown
from ..errors import StartupError
from .tokenizer_config import AddedToken, TokenizerConfig

_REPLACEMENT = "\ufffd"
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's spelling


def _byte_level_alphabet() -> dict[str, int]:
    """Map byte-level BPE's letters to bytes. Bytes that are not visible take U+0100 and on."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    visible = [ord(letter) for letter in letters if ord(letter) < 256]
    others = sorted(set(range(256)) - set(visible))
    return dict(zip(letters, visible + others, strict=True))


_BYTE_OF_LETTER = _byte_level_alphabet()
_LETTER_OF_BYTE = {byte: letter for letter, byte in _BYTE_OF_LETTER.items()}
_SPECIAL = b"\xff"  # llguidance takes a token for special if it starts with this
_UNTYPED = "\U0010ffff"  # a noncharacter


def _read(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise StartupError(
            f"{path} is missing; give --tokenizer-path, or --skip-tokenizer-init to use token ids"
        )
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing more specific
        raise StartupError(f"{path} is not a valid tokenizer: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def _for_backend(token: AddedToken) -> tokenizers.AddedToken:
    normalized = not token.special if token.normalized is None else token.normalized
    return tokenizers.AddedToken(**token.model_dump(exclude={"normalized"}), normalized=normalized)


def _add_tokens(backend: tokenizers.Tokenizer, config: TokenizerConfig, path: Path) -> None:
    numbered = config.numbered_tokens()
    own = {token.content for token in backend.get_added_tokens_decoder().values()}
    special = {
        token.content: token for token in config.special_tokens() if token.content not in own
    }
    for index, token in numbered.items():
        if special.pop(token.content, None):
            numbered[index] = token.model_copy(update={"special": True})
    backend.add_tokens([_for_backend(token) for token in (*numbered.values(), *special.values())])
    for index, token in numbered.items():
        if (found := backend.token_to_id(token.content)) != index:
            raise StartupError(
                f"{path} would give {shown(token.content)} the id {found}, but the files beside "
                f"it list that token as {index}; correct added_tokens_decoder or added_tokens.json"
            )


class JsonVocabulary:
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        backend = _read(path)
        _add_tokens(backend, config, path)
        added = backend.get_added_tokens_decoder()
        self.special_ids = {index for index, token in added.items() if token.special}
        self.added = {token.content: index for index, token in added.items()}
        self.plain_added = {
            token.content
            for token in added.values()
            if not (token.normalized or token.lstrip or token.single_word)
        }
        # The post-processor would trim offsets, so keep only the ids that it puts around a text.
        own = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
        probe = backend.post_process(own)
        place = probe.special_tokens_mask.index(0)
        self.prefix = tuple(probe.ids[:place])
        self.suffix = tuple(probe.ids[place + 1 :])
        backend.post_processor = None
        self._backend = backend
        # This one shares the model, and knows no added token but one that no text holds.
        self._plain = tokenizers.Tokenizer(backend.model)
        self._plain.normalizer = backend.normalizer
        self._plain.pre_tokenizer = backend.pre_tokenizer
        self._lead = uuid.uuid4().hex
        self._plain.add_special_tokens([self._lead])

    def token_to_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def may_cut(self, text: str) -> bool:
        return True

    def describe(self, vocab_size: int) -> dict[str, object]:
        """llguidance would take every added `<...>` for special, and encode a text to those."""
        file = json.loads(self._backend.to_str())
        model = file["model"]
        if model["type"] != "BPE":
            return {"tokenizer_json": json.dumps(file)}
        pieces = {index: piece for piece, index in model["vocab"].items()}
        is_byte_level = '"ByteLevel"' in json.dumps(file["decoder"])
        listed = []
        for token in file["added_tokens"]:
            content = token["content"]
            if not token["special"] and content[0] + content[-1] != "<>":
                listed += [token] * (token["id"] < vocab_size)
            elif is_byte_level:
                data = _SPECIAL * token["special"] + content.encode()
                content = "".join(_LETTER_OF_BYTE[byte] for byte in data)
            elif token["special"] and token["id"] < vocab_size:
                content += _UNTYPED
                listed.append(token | {"content": content})
            if model.get("unk_token") == token["content"]:
                model["unk_token"] = content
            # An ordinary token that has the same text keeps its place.
            if model["vocab"].get(content, token["id"]) == token["id"]:
                pieces[token["id"]] = content
        vocab = {piece: index for index, piece in pieces.items() if index < vocab_size}
        merges = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= vocab.keys()]
        file |= {"added_tokens": listed, "model": model | {"vocab": vocab, "merges": merges}}
        return {"tokenizer_json": json.dumps(file)}

    # Only the library's calls for batches free the GIL.
    def encode(self, text: str) -> list[int]:
        return self._backend.encode_batch_fast([text])[0].ids

    def encode_plain(self, text: str, follows_token: bool) -> list[int]:
        """Encode without added tokens. SentencePiece may put a space before a text's start only."""
        lead = self._lead if follows_token else ""
        ids = self._plain.encode_batch_fast([lead + text])[0].ids
        return ids[1:] if lead else ids

    def offsets(self, text: str) -> list[int]:
        return [start for start, _ in self._backend.encode_batch([text])[0].offsets]

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, token: int, is_first: bool) -> bytes:
        text = self._backend.decode([token], skip_special_tokens=False)
        if _REPLACEMENT in text and (piece := self._backend.id_to_token(token)):
            if fallback := _FALLBACK_BYTE.fullmatch(piece):
                return bytes.fromhex(fallback[1])
            if all(letter in _BYTE_OF_LETTER for letter in piece):
                return bytes(_BYTE_OF_LETTER[letter] for letter in piece)
        if not is_first:
            text = self._backend.decode([token, token], skip_special_tokens=False)[len(text) :]
        return text.encode()
