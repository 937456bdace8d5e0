"""tokenizer.json and tiktoken.model."""

import base64
import json
import random
import shutil

import pytest
import tokenizers

from deepseek_det.errors import StartupError
from deepseek_det.tokenizer.tokenizer import Tokenizer

from ..helpers import small_engine

TEXT = "  Two spaces,\n\na tab\t, 你好 and 🎉. "
BOS = "<｜begin▁of▁sentence｜>"
MERGED = [
    "12",
    "123",
    "1234",
    "He",
    "Hel",
    "Hell",
    "Hello",
    "oW",
    "'s",
    "o'",
    "  ",
    " x",
    "ab",
    "Ab",
    "aA",
]
MERGED = [word.encode() for word in MERGED] + [b"\xe4\xbd", "你".encode(), "a你".encode()]
FIRST_ADDED = 256 + len(MERGED)


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def deepseek(checkpoint, tmp_path):
    """Byte-level, with no post-processor, and special tokens spelled as objects."""
    text = (checkpoint("v3") / "tokenizer.json").read_text("utf-8")
    (tmp_path / "tokenizer.json").write_text(text.replace("<bos>", BOS), "utf-8")
    tokens = {"bos_token": {"content": BOS}, "eos_token": {"content": "<eos>"}, "unk_token": None}
    return lambda **more: Tokenizer(
        write_settings(tmp_path, tokenizer_class="LlamaTokenizerFast", **tokens, **more)
    )


@pytest.fixture
def kimi(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + MERGED
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('checkpoint code was run')")
    names = {0: ("[BOS]", True), 1: ("[EOS]", True), 11: ("<|tool_call_begin|>", False)}
    added = {
        FIRST_ADDED + index: {"content": text, "special": special}
        for index, (text, special) in names.items()
    }
    code = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    pytest.importorskip("tiktoken")
    return write_settings(
        tmp_path, added_tokens_decoder=added, bos_token="[BOS]", eos_token="[EOS]", auto_map=code
    )


def test_spaces_and_newlines_survive_a_config_that_names_llamas_class(deepseek):
    tokenizer = deepseek()
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_bos_is_added_once_and_only_where_the_config_asks(deepseek):
    plain = deepseek(add_bos_token=False).encode("Hi")
    tokenizer = deepseek(add_bos_token=True)
    assert (tokenizer.bos_id, tokenizer.eos_id, len(plain)) == (0, 1, 2)
    assert tokenizer.encode("Hi") == tokenizer.encode(f"{BOS}Hi") == [0, *plain]
    assert tokenizer.encode("Hi", add_special_tokens=False) == plain


def test_ids_beyond_the_tokenizer_have_no_text(deepseek):
    tokenizer = deepseek()
    assert tokenizer.decode([102_399, *tokenizer.encode("Hi")], skip_special_tokens=False) == "Hi"


def test_smollm2_is_tokenized_as_by_transformers(smollm):
    from transformers import AutoTokenizer

    text = f"<|im_start|>user\n{TEXT}<|im_end|>"
    assert Tokenizer(smollm).encode(text) == AutoTokenizer.from_pretrained(smollm).encode(text)


def loaded_by_transformers(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


LISTED = {
    "520": {"content": "<|tool|>", "special": True},
    "521": {"content": "<think>", "special": False},
    "522": {"content": "<mask>", "special": True, "lstrip": True, "rstrip": True},
    "523": {"content": "word", "single_word": True},
}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"added_tokens_decoder": LISTED}},
        {"tokenizer_config.json": {"added_tokens_decoder": LISTED, "pad_token": "<pad>"}},
        {
            "tokenizer_config.json": {
                "pad_token": "<pad>",
                "additional_special_tokens": ["<|tool|>"],
            }
        },
        {"tokenizer_config.json": {"extra_special_tokens": ["<mask>", "<|tool|>"]}},
        {
            "tokenizer_config.json": {},
            "special_tokens_map.json": {"eos_token": {"content": "<|tool|>"}},
            "added_tokens.json": {"<think>": 520, "<|tool|>": 521},
        },
    ],
)
def test_tokens_listed_beside_tokenizer_json_are_added_as_by_transformers(
    checkpoint, tmp_path, files
):
    shutil.copy(checkpoint("v3") / "tokenizer.json", tmp_path)
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    ours = Tokenizer(tmp_path)
    theirs = loaded_by_transformers(tmp_path)
    pieces = ["<|tool|>", "<think>", "<mask>", "<pad>", "<eos>", "word", " ", "é", "<"]
    draws = random.Random(0)
    for _ in range(200):
        text = "".join(draws.choices(pieces, k=6))
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert len(ours.encode("<|tool|>")) == 1 and ours.eos_id == theirs.eos_token_id


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ({"600": {"content": "<x>"}}, "'<x>' the id 520, .* as 600"),
        ({"x": {"content": "<x>"}}, "added_tokens_decoder.'x' is not a token id"),
        ({"520": {"content": 5}}, "added_tokens_decoder.520.content is 5"),
        (["<x>"], "added_tokens_decoder .* must be an object"),
    ],
)
def test_a_listed_token_that_cannot_have_its_id_is_named(deepseek, listed, message):
    with pytest.raises(StartupError, match=message):
        deepseek(added_tokens_decoder=listed)


def test_a_tokenizer_saved_again_by_transformers_keeps_its_bos_or_its_lack_of_one(
    checkpoint, smollm, tmp_path
):
    for folder, starts_with_bos in ((checkpoint("v3"), True), (smollm, False)):
        saved = tmp_path / folder.name
        loaded_by_transformers(folder).save_pretrained(saved)
        assert "add_bos_token" not in (saved / "tokenizer_config.json").read_text()
        tokenizer = Tokenizer(saved)
        assert tokenizer.encode(TEXT) == Tokenizer(folder).encode(TEXT)
        assert (tokenizer.encode(TEXT)[0] == tokenizer.bos_id) == starts_with_bos


def test_a_post_processors_tokens_surround_a_text_as_in_transformers(checkpoint, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(checkpoint("v3") / "tokenizer.json"))
    around = tokenizers.processors.TemplateProcessing(
        single="<bos> $A <eos>", special_tokens=[("<bos>", 0), ("<eos>", 1)]
    )
    backend.post_processor = tokenizers.processors.Sequence(
        [tokenizers.processors.ByteLevel(), around]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer(write_settings(tmp_path, bos_token="<bos>", add_bos_token=True))
    theirs = loaded_by_transformers(tmp_path)
    for text in ("", TEXT, "<bos>a"):
        for add in (True, False):
            assert ours.encode(text, add) == theirs.encode(text, add_special_tokens=add)
    assert ours.offsets(" é", ours.encode(" é")) == [0, 0, 1, 1, 2]


def test_tiktoken_tokens_have_their_bytes_and_offsets(kimi):
    tokenizer = Tokenizer(kimi)
    text = "Hello[EOS]佡"
    ids = tokenizer.encode(text)
    assert [*map(tokenizer.token_bytes, ids)] == [b"Hello", b"[EOS]", b"\xe4\xbd", b"\xa1"]
    assert tokenizer.offsets(text, ids) == [0, 5, 10, 10]
    quoted = tokenizer.encode("[EOS][EOS]", quoted=[0])
    assert [*map(tokenizer.token_bytes, quoted)] == [b"[", b"E", b"O", b"S", b"]", b"[EOS]"]


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    with pytest.raises(StartupError, match="tokenizer.json is missing.*--skip-tokenizer-init"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match="tokenizer.json is not a valid tokenizer"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(
    "pieces",
    [
        ["123", "4"],  # at most three digits
        ["Hello", "W", "'s"],  # a capital starts a word
        ["a", "Ab"],
        ["a", "你"],  # Han stands apart from other letters
        ["a", "  ", " x"],  # the last space goes with the word
        ["Hello", "[EOS]", "<|tool_call_begin|>"],
    ],
)
def test_tiktoken_text_is_split_by_kimis_pattern(kimi, pieces):
    tokenizer = Tokenizer(kimi)
    assert [
        tokenizer.decode([token], False) for token in tokenizer.encode("".join(pieces))
    ] == pieces


def test_tiktoken_text_survives_a_round_trip_at_any_length(kimi):
    tokenizer = Tokenizer(kimi)
    for text in ("", TEXT, " " * 1_100_000 + "x", "\n" + "z" * 60_000):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_tiktoken_decoding_skips_only_special_tokens_and_marks_half_characters(kimi):
    tokenizer = Tokenizer(kimi)
    assert (tokenizer.bos_id, tokenizer.eos_id) == (FIRST_ADDED, FIRST_ADDED + 1)
    ids = [FIRST_ADDED, FIRST_ADDED + 5, FIRST_ADDED + 11, 10**6, 0xE4]
    assert tokenizer.decode(ids) == "<|tool_call_begin|>\ufffd"
    assert (
        tokenizer.decode(ids, False)
        == f"[BOS]<|reserved_token_{FIRST_ADDED + 5}|><|tool_call_begin|>\ufffd"
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:700],
        lambda data: data[:-2],
        lambda data: b"version https://git-lfs\n",
        lambda data: b"",
    ],
)
def test_a_damaged_tiktoken_file_is_named(kimi, damage):
    path = kimi / "tiktoken.model"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match="tiktoken.model"):
        Tokenizer(kimi)


def test_a_tiktoken_file_cut_between_lines_or_without_its_settings_is_refused(kimi):
    path = kimi / "tiktoken.model"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-3]))
    with pytest.raises(StartupError, match="tiktoken.model is truncated"):
        Tokenizer(kimi)
    with pytest.raises(StartupError, match="added_tokens_decoder"):
        Tokenizer(write_settings(kimi))


def test_kimi_is_served_as_v3_with_its_own_vocabulary(checkpoint, kimi):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(checkpoint("v3", model_type="kimi_k2") / name, kimi)
    with small_engine(kimi, trust_remote_code=True) as engine:
        result = engine.generate("Hello 你", {"max_new_tokens": 8})
    assert result["meta_info"]["prompt_tokens"] == 3
    assert result["text"] == Tokenizer(kimi).decode(result["output_ids"]) != ""


@pytest.mark.parametrize("text", ["<s> a<s>", "a<s>a <s><s>a", "<s>a<s><s>a<s>"])
def test_a_quoted_token_brings_no_space_of_sentencepieces(tmp_path, text):
    vocabulary = {word: index for index, word in enumerate(["<s>", "▁", "a", "<", "s", ">"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    second = text.index("<s>", text.index("<s>") + 1)
    ids = tokenizer.encode(text)
    place = ids.index(0, ids.index(0) + 1)
    assert tokenizer.encode(text, quoted=[second]) == [*ids[:place], 3, 4, 5, *ids[place + 1 :]]
