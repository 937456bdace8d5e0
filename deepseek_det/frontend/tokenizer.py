"""Text to ids and back.

`tokenizer.json` is read directly: transformers may pick a class that loses spaces.
"""

from pathlib import Path

import tokenizers

from ..config.files import read_json
from ..errors import StartupError
from .tiktoken_vocabulary import TiktokenVocabulary


def _read_tokenizer(path: Path) -> tokenizers.Tokenizer:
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


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "tokenizer_config.json", optional=True)
        path = folder / "tokenizer.json"
        ranks = folder / "tiktoken.model"
        is_tiktoken = ranks.is_file() and not path.is_file()
        self._backend = (
            TiktokenVocabulary(ranks, self.config) if is_tiktoken else _read_tokenizer(path)
        )
        self.bos_id, self.eos_id = (self._special_id(name) for name in ("bos_token", "eos_token"))

    def special_token(self, name: str) -> str | None:
        token = self.config.get(name)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) else None

    def _special_id(self, name: str) -> int | None:
        token = self.special_token(name)
        return None if token is None else self._backend.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if isinstance(self._backend, TiktokenVocabulary):
            ids = self._backend.encode(text)
        else:
            # Frees the GIL.
            ids = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
                0
            ].ids
        # DeepSeek's files ask for BOS in the config, and have a post-processor that adds nothing.
        bos = self.bos_id if add_special_tokens and self.config.get("add_bos_token") else None
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        """Ids beyond the tokenizer's last have no text."""
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)
