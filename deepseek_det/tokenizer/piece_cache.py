"""Remembers the ids of a long prompt's pieces, so that a chat's next turn costs only its new text.

A text is cut before special tokens. A tokenizer splits those off before it does anything else, so
the pieces' ids, joined, are exactly the ids of the whole.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator

SHORTEST_TEXT = 2**12  # characters; a shorter one is tokenized as fast as it is looked up
SHORTEST_PIECE = 2**8
KEPT_CHARACTERS = 2**25  # some 150 contexts of 50,000 tokens, in 64 to 160 MiB

_TAG = re.compile(r"<[^<>\s]{1,64}>")


def safe_cuts(plain: Collection[str], added: Collection[str]) -> set[str]:
    """Return the tokens that always start a piece wherever they are spelled.

    `plain` are the added tokens that match wherever they stand, and take no white space with them.
    No other added token may run into one that is returned, or take its place.
    """
    tails = [token[start:] for token in added for start in range(token in plain, len(token))]
    rivals = {tail for tail in tails if tail.startswith("<")}
    return {
        token
        for token in plain
        if _TAG.fullmatch(token)
        if not any(token.startswith(rival) or rival.startswith(token) for rival in rivals)
    }


class PieceCache:
    """Any thread may use it. The pieces that were used longest ago are dropped first."""

    def __init__(self, encode: Callable[[str], list[int]], cuts: Collection[str]) -> None:
        self._encode = encode
        self._cuts = cuts
        self._ids: OrderedDict[tuple[str, str], array[int]] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        for tag in _TAG.finditer(text):
            if tag.start() - start >= SHORTEST_PIECE and tag[0] in self._cuts:
                yield text[start : tag.start()]
                start = tag.start()
        yield text[start:]

    def _ids_of(self, piece: str, salt: str) -> "array[int]":
        key = (salt, piece)
        with self._lock:
            if key in self._ids:
                self._ids.move_to_end(key)
                return self._ids[key]
        ids = array("i", self._encode(piece))
        with self._lock:
            if self._ids.setdefault(key, ids) is ids:
                self._characters += len(salt) + len(piece) + SHORTEST_PIECE  # and the entry itself
            while self._characters > KEPT_CHARACTERS:
                (old_salt, old_piece), _ = self._ids.popitem(last=False)
                self._characters -= len(old_salt) + len(old_piece) + SHORTEST_PIECE
        return ids

    def encode(self, text: str, salt: str) -> list[int]:
        """Only equal salts share pieces, or a reply's delay would tell of another's prompt."""
        if len(text) < SHORTEST_TEXT or not self._cuts:
            return self._encode(text)
        ids = array("i")
        for piece in self._pieces(text):
            ids += self._ids_of(piece, salt)
        return ids.tolist()
