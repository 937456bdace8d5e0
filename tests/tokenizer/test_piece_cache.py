"""A prompt that is tokenized in remembered pieces has the ids of the whole text."""

import random

import pytest
import tokenizers

from deepseek_det.tokenizer import piece_cache
from deepseek_det.tokenizer.piece_cache import PieceCache
from deepseek_det.tokenizer.tokenizer import Tokenizer

from .test_tokenizer import kimi  # noqa: F401

# Beside two that are safe, these take white space, need a word's edge, or run into one another.
ODD_TOKENS = [
    ("<safe>", {}),
    ("<after>", {"rstrip": True}),
    ("<before>", {"lstrip": True}),
    ("<word>", {"single_word": True}),
    ("<in>", {}),
    ("a<in>b", {}),
    ("<cut>", {}),
    ("b<cu", {}),
    ("<long>", {}),
    ("<long>a", {"lstrip": True}),
    ("<lower>", {"normalized": True}),
]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """It marks a text's first word, as SentencePiece does."""
    folder = tmp_path_factory.mktemp("odd")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["?"], show_progress=False)
    backend.train_from_iterator(["a b ab <a> \n", *(name for name, _ in ODD_TOKENS)], trainer)
    plain = {"special": True, "normalized": False}
    backend.add_tokens([tokenizers.AddedToken(name, **plain | own) for name, own in ODD_TOKENS])
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(piece_cache, "SHORTEST_TEXT", 0)
    monkeypatch.setattr(piece_cache, "SHORTEST_PIECE", 1)


def differing(tokenizer, encode):
    tags = [name for name, _ in ODD_TOKENS] + list(tokenizer.named_tokens.values()) * 3
    draws = random.Random(0)
    words = [*tags, *["a", "b", " ", "  ", "\n", "ab", "<", "é"] * 2]
    texts = ("".join(draws.choices(words, k=12)) for _ in range(1000))
    return [text for text in texts if encode(text) != tokenizer.encode(text, False)]


@pytest.mark.parametrize("name", ["odd", "smollm", "kimi"])
def test_the_pieces_ids_are_the_whole_texts(request, name):
    tokenizer = Tokenizer(request.getfixturevalue(name))
    assert not differing(tokenizer, lambda text: tokenizer.encode(text, False, cache_salt=""))


def test_a_cut_at_every_tag_would_change_them(odd):
    tokenizer = Tokenizer(odd)
    cache = PieceCache(lambda text: tokenizer.encode(text, False), dict(ODD_TOKENS))
    assert differing(tokenizer, lambda text: cache.encode(text, ""))


def test_only_new_pieces_are_tokenized_and_salts_share_none(monkeypatch):
    seen = []
    cache = PieceCache(lambda text: seen.append(text) or [len(text)], {"<s>"})
    assert cache.encode("a<s>bb", "") == [1, 5] and cache.encode("a<s>bb<s>c", "") == [1, 5, 4]
    cache.encode("a", "tenant")
    assert seen == ["a", "<s>bb", "<s>c", "a"]
    monkeypatch.setattr(piece_cache, "KEPT_CHARACTERS", 4)
    for text in ("new", "a"):
        cache.encode(text, "")
    assert seen[4:] == ["new", "a"]
