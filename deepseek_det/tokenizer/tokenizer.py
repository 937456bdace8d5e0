"""The tokenizer of a model's folder, over either kind of vocabulary file."""

import json
import logging
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from itertools import groupby
from os.path import commonprefix
from pathlib import Path

from .json_vocabulary import JsonVocabulary
from .piece_cache import PieceCache, safe_cuts
from .template import own_template
from .tiktoken_vocabulary import TiktokenVocabulary
from .tokenizer_config import TokenizerConfig

logger = logging.getLogger(__name__)

PIECE = 2**15  # characters that are counted at a time
CUT_TOKENS = 64  # far more than a cut between two pieces adds to their count
USUAL_TOKEN_BYTES = 4
LONG_TEXT = 2**19  # characters; tokenizing takes some 250 bytes of memory for each
NO_MATCH = re.compile("(?!)")
FULL_BAR = "｜"  # with which DeepSeek's `｜DSML｜` starts


def _any_of(words: Collection[str]) -> str:
    """Return a regex for the longest of the words. As a trie, its cost is not their number's."""
    prefix = commonprefix(list(words))
    rests = sorted((word[len(prefix) :] for word in words), reverse=True)
    if len(rests) < 2:
        return re.escape(prefix) if rests else NO_MATCH.pattern
    branches = (_any_of(list(group)) for _, group in groupby(rests, lambda rest: rest[:1]))
    return f"{re.escape(prefix)}(?:{'|'.join(branches)})"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config = TokenizerConfig(folder)
        path = folder / "tokenizer.json"
        ranks = folder / "tiktoken.model"
        self._vocabulary: JsonVocabulary | TiktokenVocabulary
        if ranks.is_file() and not path.is_file():
            self._vocabulary = TiktokenVocabulary(ranks, config.values)
        else:
            self._vocabulary = JsonVocabulary(path, config)
        self.template = own_template(folder, config.values)
        self.named_tokens = {name: token.content for name, token in config.named.items()}
        self.special_ids = self._vocabulary.special_ids
        self.bos_id = self._named_id("bos_token")
        self.eos_id = self._named_id("eos_token")
        self._adds_bos = self._needs_bos(config, folder)
        self._long_text_lock = threading.Lock()
        self._token_bytes = cache(self._vocabulary.token_bytes)

    def _named_id(self, name: str) -> int | None:
        token = self.named_tokens.get(name)
        return None if token is None else self._vocabulary.token_to_id(token)

    def _needs_bos(self, config: TokenizerConfig, folder: Path) -> bool:
        """Decide whether to add a BOS. DeepSeek's config asks for one that its file never adds."""
        if self.bos_id is None or self._vocabulary.prefix[:1] == (self.bos_id,):
            return False
        asked = config.values.get("add_bos_token")
        # transformers 5 writes `backend` when it saves a tokenizer, and drops `add_bos_token`.
        if asked is not None or "backend" not in config.values:
            return bool(asked)
        bos = self.named_tokens["bos_token"]
        opens_chats = self.template is not None and self.template.opens_with(bos)
        logger.warning(
            "transformers saved %s without add_bos_token. Text prompts get %s; "
            "set that key to choose",
            folder / "tokenizer_config.json",
            "a BOS, as chats do" if opens_chats else "no BOS",
        )
        return opens_chats

    def _prefix(self, ids: list[int]) -> list[int]:
        prefix = list(self._vocabulary.prefix)
        if self._adds_bos and self.bos_id is not None and (prefix or ids)[:1] != [self.bos_id]:
            return [self.bos_id, *prefix]
        return prefix

    @cached_property
    def _pieces(self) -> PieceCache:
        vocabulary = self._vocabulary
        return PieceCache(self._encode, safe_cuts(vocabulary.plain_added, vocabulary.added))

    def _turn_for(self, text: str) -> AbstractContextManager[object]:
        return self._long_text_lock if len(text) > LONG_TEXT else nullcontext()

    def _encode(self, text: str) -> list[int]:
        with self._turn_for(text):
            return self._vocabulary.encode(text)

    def _stretches(self, text: str, quoted: Sequence[int]) -> Iterator[tuple[str, bool]]:
        """Cut out each stretch between two control tokens in which others are quoted."""
        places = set(quoted)
        start = 0
        after_token = 0
        has_quotes = False
        for token in self.control_tokens.finditer(text) if quoted else ():
            if token.start() in places:
                has_quotes = True
                continue
            if has_quotes:
                yield text[start:after_token], False
                yield text[after_token : token.start()], True
                start = token.start()
            after_token = token.end()
            has_quotes = False
        if has_quotes:
            yield text[start:after_token], False
        yield text[after_token if has_quotes else start :], has_quotes

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        cache_salt: str | None = None,
        quoted: Sequence[int] = (),
    ) -> list[int]:
        """With a `cache_salt`, the text's pieces are remembered for later texts with that salt.

        A control token that starts at one of the characters in `quoted` is encoded as plain text.
        """
        ids: list[int] = []
        for stretch, is_plain in self._stretches(text, quoted):
            if is_plain:
                with self._turn_for(stretch):
                    ids += self._vocabulary.encode_plain(stretch, follows_token=bool(ids))
            elif cache_salt is None or not self._vocabulary.may_cut(stretch):
                ids += self._encode(stretch)
            else:
                ids += self._pieces.encode(stretch, cache_salt)
        return [*self._prefix(ids), *ids, *self._vocabulary.suffix] if add_special_tokens else ids

    def exceeds(self, text: str, tokens: int) -> bool:
        """Return whether a text has far more tokens than that, at the cost of a text that fits."""
        if len(text) <= PIECE or len(text.encode()) <= tokens * USUAL_TOKEN_BYTES:
            return False
        count = 0
        for start in range(0, len(text), PIECE):
            count += len(self._vocabulary.encode(text[start : start + PIECE])) - CUT_TOKENS
            if count > tokens:
                return True
        return False

    def offsets(self, text: str, ids: Sequence[int]) -> list[int]:
        """Return the character at which each token starts. `ids` is what `encode` returned."""
        with self._turn_for(text):
            starts = self._vocabulary.offsets(text)
        ends = [len(text)] * len(self._vocabulary.suffix)
        return [0] * (len(ids) - len(starts) - len(ends)) + starts + ends

    def _is_tag(self, token: str) -> bool:
        return self._vocabulary.added[token] in self.special_ids or token[0] + token[-1] == "<>"

    @cached_property
    def _tags(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(list(filter(self._is_tag, self._vocabulary.added)))})")

    @cached_property
    def control_tokens(self) -> re.Pattern[str]:
        """Matches the added tokens that are markup, and not words or white space."""
        added = self._vocabulary.added
        return re.compile(_any_of([t for t in added if self._is_tag(t) or t[0] == FULL_BAR]))

    def split_added(self, text: str) -> list[str | int]:
        """Split a text at each special token and each added `<...>` one, and give their ids."""
        added = self._vocabulary.added
        pieces = enumerate(self._tags.split(text))
        return [added[piece] if index % 2 else piece for index, piece in pieces if piece]

    def describe(self, eos_ids: list[int], vocab_size: int) -> str:
        """Return the model's share of the vocabulary as JSON, from which grammars are compiled.

        In it, an added token that is not special is text, and no text encodes to a special one.
        """
        return json.dumps(self._vocabulary.describe(vocab_size) | {"eos_ids": eos_ids})

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        """Return the text of the ids. Ids beyond the tokenizer's last have no text."""
        return self._vocabulary.decode(ids, skip_special_tokens)

    def token_bytes(self, token: int, is_first: bool = False) -> bytes:
        """Return what a token adds to a text. SentencePiece drops the first word's space."""
        return self._token_bytes(token, is_first)

    def token_text(self, token: int) -> str:
        return self._token_bytes(token, False).decode(errors="replace")
