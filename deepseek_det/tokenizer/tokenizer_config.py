"""Reads what the files beside `tokenizer.json` add to it, as transformers does."""

from pathlib import Path
from typing import Annotated, Any

from ..config.fields import Fields
from ..config.files import read_json
from ..config.validation import Document, shown, text
from ..errors import StartupError

NAMED_TOKENS = (
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
)


class AddedToken(Document):
    content: Annotated[str, text()]
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # unset, it is true of all but special tokens


def _read_token(value: object, place: str) -> AddedToken:
    values = value if isinstance(value, dict) else {"content": value}
    return Fields(values, f"{place}.").read(AddedToken)


class TokenizerConfig:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "tokenizer_config.json"
        self.values = read_json(self._path, optional=True)
        self._is_legacy = self.values.get("added_tokens_decoder") is None
        if self._is_legacy:
            self.values |= read_json(folder / "special_tokens_map.json", optional=True)
        named = {name: self._special(name, self.values.get(name)) for name in NAMED_TOKENS}
        self.named = {name: token for name, token in named.items() if token}

    def _special(self, key: str, value: object) -> AddedToken | None:
        if value is None:
            return None
        token = _read_token(value, f"{self._path}: {key}")
        return token.model_copy(update={"special": True}) if token.content else None

    def special_tokens(self) -> list[AddedToken]:
        """Return the special tokens: first the named ones, then the others."""
        tokens = list(self.named.values())
        for key in ("extra_special_tokens", "additional_special_tokens"):
            listed: Any = self.values.get(key) or []
            if not isinstance(listed, list | dict):
                raise StartupError(f"{self._path}: {key} must be a list; got {shown(listed)}")
            values = listed.values() if isinstance(listed, dict) else listed
            tokens += filter(None, (self._special(key, value) for value in values))
        return tokens

    def numbered_tokens(self) -> dict[int, AddedToken]:
        """Return the tokens that are listed with their ids, in order of id."""
        if self._is_legacy:
            path = self._folder / "added_tokens.json"
            place = f"{path}: "
            listed = {str(key): word for word, key in read_json(path, optional=True).items()}
        else:
            place = f"{self._path}: added_tokens_decoder."
            listed = dict(
                Fields(self.values, f"{self._path}: ").section("added_tokens_decoder").values
            )
        for key in listed:
            if not (key.isascii() and key.isdigit() and len(key) < 10):
                raise StartupError(f"{place}{shown(key)} is not a token id")
        return {int(key): _read_token(listed[key], place + key) for key in sorted(listed, key=int)}
