"""The laws in docs/reference/api.md, of ids, bytes, texts, offsets and stop strings."""

import pytest
import tokenizers
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

from deepseek_det.chat.chat import Chat
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.generation.native_reply import as_plain, generate_answer
from deepseek_det.generation.request_output import RequestOutput, Update
from deepseek_det.sampling.params import TokenLogprobs
from deepseek_det.scheduler.request import OutputDelta
from deepseek_det.server.openai.chat import ChatRenderer
from deepseek_det.server.openai.completions import CompletionRenderer
from deepseek_det.tokenizer.template import ChatTemplate
from deepseek_det.tokenizer.tokenizer import Tokenizer

# Each token's spelling, and its bytes. 中 is E4 B8 AD. Some tokens end one character and start the
# next, and two of SentencePiece's have the same bytes.
BYTE_LEVEL = {
    "<s>": b"<s>",
    "ä": b"\xe4",
    "¸": b"\xb8",
    "Ń": b"\xad",
    "¸Ńä": b"\xb8\xad\xe4",
    "aä": b"a\xe4",
    "ÿ": b"\xff",
    "a": b"a",
    "b": b"b",
    "Ġ": b" ",
    "Ġb": b" b",
    "ï¿½": "\ufffd".encode(),
}
SENTENCEPIECE = {
    "<s>": b"<s>",
    "<0xE4>": b"\xe4",
    "<0xB8>": b"\xb8",
    "<0xAD>": b"\xad",
    "<0x61>": b"a",
    "<0x20>": b" ",
    "<0xFF>": b"\xff",
    "a": b"a",
    "b": b"b",
    "▁": b" ",
    "▁b": b" b",
    "\ufffd": "\ufffd".encode(),
}
METASPACE = {word: data for word, data in SENTENCEPIECE.items() if not word.startswith("<0x")}
VOCABULARIES = {"byte-level": BYTE_LEVEL, "fallback": SENTENCEPIECE, "metaspace": METASPACE}
ALL_IDS = range(13)  # the last has no token
IDS = st.lists(st.sampled_from(ALL_IDS), min_size=1, max_size=10)
TEXTS = st.lists(st.sampled_from(["a", " b", " ", "中", "<s>"]), min_size=1, max_size=6).map(
    "".join
)
STOPS = st.lists(st.sampled_from(["a", "b", " ", "中", "<s>", "s>"]), min_size=1, max_size=3)


def backend_of(kind):
    vocabulary = {word: index for index, word in enumerate(VOCABULARIES[kind])}
    merges = [("Ġ" if kind == "byte-level" else "▁", "b")]
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=kind == "fallback"))
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
        backend.decoder = decoders.ByteLevel()
    elif kind == "fallback":  # as Llama 2's
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>"])
    return backend


class Setting:
    def __init__(self, kind, folder, make_builder):
        self.kind = kind
        self.library = backend_of(kind)
        self.library.save(str(folder / "tokenizer.json"))
        self.tokenizer = Tokenizer(folder)
        self.builder = make_builder(self.tokenizer)
        known = list(VOCABULARIES[kind].values())
        self.bytes = known + [b""] * (len(ALL_IDS) - len(known))
        self.word = self.bytes.index(b"b")

    def joined(self, ids, skip):
        return b"".join(self.bytes[token] for token in ids if token or not skip)

    def request(self, prompt, stream=True, **fields):
        body = {"prompt": prompt, "stream": stream, "logprobs": 0, **fields}
        return CompletionRenderer(self.builder, None, body)

    def states(self, request, ids, group=10):
        """The answer after each update. Every token is among the top ones at each position."""
        output = RequestOutput(request.samples[0], 0, self.tokenizer)
        top = [(-float(token), token) for token in ALL_IDS]

        def scored(tokens):
            return [TokenLogprobs(-float(token), token, top, []) for token in tokens]

        for start in range(0, len(ids), group):
            some = ids[start : start + group]
            prompt = scored(output.request.prompt[1:] if start == 0 else [])
            finish = "length" if start + group >= len(ids) else None
            output.apply(OutputDelta(0, some, scored(some), prompt, finish=finish))
            yield output
            if output.finish_reason:
                return

    def answer(self, request, ids):
        return list(self.states(request, ids))[-1]

    def choice(self, request, ids):
        return as_plain(request.choice(Update(self.answer(request, ids))))


@pytest.fixture(scope="module", params=VOCABULARIES)
def setting(request, tmp_path_factory, make_builder):
    return Setting(request.param, tmp_path_factory.mktemp("laws"), make_builder)


def is_utf8(data):
    return data.decode(errors="replace").encode() == data


def test_a_chats_entries_have_their_tokens_bytes(setting):
    args = ServerArgs("unused", sampling_defaults="openai")
    chat = Chat(setting.tokenizer, args, ChatTemplate("b"))
    body = {"messages": [{"role": "user", "content": ""}], "logprobs": True}
    request = ChatRenderer(setting.builder, chat, body)
    entries = setting.choice(request, list(ALL_IDS)[:10])["logprobs"]["content"]
    assert [bytes(entry["bytes"]) for entry in entries] == setting.bytes[:10]
    assert [(bytes(entry["bytes"]), entry["token"]) for entry in entries[0]["top_logprobs"]] == [
        (data, data.decode(errors="replace")) for data in setting.bytes
    ]


def test_every_byte_of_a_real_vocabulary_is_recovered(smollm):
    tokenizer = Tokenizer(smollm)
    text = "".join(map(chr, range(0x20, 0x800))) + "鬱 🙂\n"
    known = "".join(char for char in text if tokenizer.decode(tokenizer.encode(char)) == char)
    assert len(known) > 1900
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(known))) == known.encode()


def test_a_completions_top_tokens_each_have_an_entry(setting):
    for token in ALL_IDS:
        found = setting.choice(setting.request([setting.word]), [token])["logprobs"]
        (table,) = found["top_logprobs"]
        assert list(table.values()) == [-float(other) for other in ALL_IDS]
        assert table[found["tokens"][0]] == -token
        assert ("bytes:\\xe4" in table) == (setting.kind != "metaspace")


@settings(max_examples=100)
@given(IDS, IDS, st.booleans(), st.booleans())
def test_prompt_and_text_are_the_decoded_sequence(setting, prompt, ids, skip, stream):
    request = setting.request(prompt, stream, echo=True, skip_special_tokens=skip)
    text = setting.answer(request, ids).text
    if setting.joined(prompt, skip):
        assert text == setting.joined(ids, skip).decode(errors="replace")
    # For one bad byte, the library's byte fallback spoils a whole run.
    is_comparable = setting.kind == "byte-level" or is_utf8(setting.joined(ids, skip))
    if is_utf8(setting.joined(prompt, skip)) and is_comparable:
        decoded = setting.library.decode(prompt, skip)
        assert setting.choice(request, ids)["text"] == decoded + text
        assert decoded + text == setting.library.decode(prompt + ids, skip)


@settings(max_examples=100)
@given(IDS, st.booleans())
def test_a_tokens_offset_is_the_character_that_holds_its_first_byte(setting, ids, skip):
    request = setting.request([setting.word], echo=True, skip_special_tokens=skip)
    piece = setting.choice(request, ids)
    offsets = piece["logprobs"]["text_offset"]
    sequence = [setting.word, *ids]
    assert offsets == sorted(offsets) and offsets[-1] <= len(piece["text"])
    for index, offset in enumerate(offsets):
        if own := setting.joined(sequence[index : index + 1], skip):
            so_far = setting.joined(sequence[:index], skip) + own[:1]
            assert offset == len(so_far.decode(errors="replace")) - 1


@settings(max_examples=60)
@given(TEXTS)
def test_an_echoed_text_is_verbatim_and_its_offsets_point_into_it(setting, text):
    assume(setting.kind != "metaspace" or "中" not in text)
    request = setting.request(text, echo=True)
    piece = setting.choice(request, [setting.word])
    offsets = piece["logprobs"]["text_offset"]
    assert piece["text"] == text + "b" and offsets[-1] == len(text) and offsets == sorted(offsets)
    for token, offset in zip(request.samples[0].request.prompt, offsets[:-1], strict=True):
        data = setting.bytes[token]
        if not is_utf8(data):
            assert text[offset] == "中"
        elif setting.kind == "byte-level" or data != b" ":  # SentencePiece adds spaces of its own
            assert text.startswith(data.decode(), offset)


@settings(max_examples=150)
@given(IDS, st.lists(STOPS.map("".join), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_an_answer_ends_at_the_token_that_completes_a_stop_string(setting, ids, stops, skip, keep):
    ids = [token for token in ids if is_utf8(setting.bytes[token])] or [0]
    request = setting.request(
        [setting.word], stop=stops, skip_special_tokens=skip, no_stop_trim=keep
    )
    answer = setting.answer(request, ids)
    for count in range(1, len(ids) + 1):
        shown = setting.joined(ids[:count], skip).decode()
        spelled = setting.joined(ids[:count], False).decode()
        if any(stop in shown or stop in spelled for stop in stops):
            break
    else:
        assert (answer.text, answer.finish_reason["type"]) == (shown, "length")
        return
    assert (answer.token_ids, answer.finish_reason["type"]) == (ids[:count], "stop")
    assert len(answer.output_logprobs) == count
    stop = answer.finish_reason["matched"]
    expected = set()
    for text in (shown, spelled):
        if stop in text:
            # Each character of the text, or nothing for those of a skipped token.
            visible = text.replace("<s>", "\0\0\0") if skip else text
            expected.add(visible[: text.index(stop) + len(stop) * keep].replace("\0", ""))
    assert answer.text in expected
    assert keep or not any(stop in answer.text for stop in stops)


def test_a_skipped_special_token_stops_an_answer(setting):
    a = setting.bytes.index(b"a")
    request = setting.request([a], stop="a<s>b")
    answer = setting.answer(request, [setting.word, a, 0, setting.word, a])
    assert (answer.text, len(answer.token_ids)) == ("b", 4)
    assert answer.finish_reason == {"type": "stop", "matched": "a<s>b"}


@settings(max_examples=100)
@given(IDS, IDS, st.lists(STOPS.map("".join), max_size=2), st.booleans(), st.integers(1, 3))
def test_a_streams_pieces_add_up_to_the_whole(setting, prompt, ids, stops, skip, group):
    fields = {"stop": stops, "skip_special_tokens": skip, "echo": True}
    request = setting.request(prompt, **fields)
    whole = setting.answer(setting.request(prompt, False, **fields), ids)
    pieces = []
    events = []
    update = None
    for output in setting.states(request, ids, group):
        assert whole.text.startswith(output.text)
        update = update or Update(output)
        pieces.append(as_plain(request.choice(update)))
        events.append(generate_answer(update, setting.builder.ready))
        update = update.following()
    expected = setting.choice(setting.request(prompt, False, **fields), ids)
    assert "".join(piece["text"] for piece in pieces) == expected["text"]
    assert expected["text"].endswith(whole.text)
    for name, column in expected["logprobs"].items():
        assert [item for piece in pieces for item in piece["logprobs"][name]] == column
    assert "".join(event["text"] for event in events) == whole.text
    assert [token for event in events for token in event["output_ids"]] == whole.token_ids
