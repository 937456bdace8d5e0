"""Structured output through the Engine, on random weights, which keep no format themselves."""

import json
import math
import random
import re

import jsonschema
import psutil
import pytest
import tokenizers
from llguidance import gbnf_to_lark

from deepseek_det import RequestError
from deepseek_det.engine.grammar_trial import gbnf_as_lark
from deepseek_det.generation import limits
from deepseek_det.sampling.grammars import Grammars
from deepseek_det.tokenizer.tokenizer import Tokenizer

from ..helpers import scored_output, small_engine
from ..tokenizer.test_laws import backend_of
from ..tokenizer.test_tokenizer import kimi  # noqa: F401

EOS = 1
CALL = 400  # the id of <call>


@pytest.fixture(scope="module")
def folder(checkpoint):
    folder = checkpoint("llama", num_hidden_layers=1)
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace(f"Ġw{CALL}", "<call>"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {CALL: {"content": "<call>", "special": False}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    with small_engine(folder, max_running_requests=256, max_total_tokens=2**15) as engine:
        yield engine


def favouring(folder, characters, bias=4.0):
    """So that strings and lists come to an end."""
    tokenizer = Tokenizer(folder)
    return {str(tokenizer.encode(character, False)[0]): bias for character in characters}


def random_schema(draw, depth=0):
    def inner():
        return random_schema(draw, depth + 1)

    def record():
        names = draw.sample(["a", "b c", "é", 'q"', "id"], draw.randint(0, 3))
        return {
            "type": "object",
            "properties": {name: inner() for name in names},
            "required": names[: draw.randint(0, 3)],
            "additionalProperties": draw.choice([False, False, {"type": "null"}]),
        }

    low = draw.randint(-50, 50)
    leaves = [
        lambda: {"type": draw.choice(["boolean", "null", "string", ["integer", "null"]])},
        lambda: {"type": "integer", "minimum": low, "exclusiveMaximum": low + draw.randint(1, 99)},
        lambda: {"type": "integer", "minimum": 0, "maximum": 500, "multipleOf": draw.randint(2, 9)},
        lambda: {"type": "number", "minimum": low, "maximum": low + 0.5},
        lambda: {"type": "string", "minLength": 2, "maxLength": draw.randint(2, 6)},
        lambda: {"type": "string", "pattern": draw.choice(["^[a-f]{3}$", r"^\d-(x|yz)$"])},
        lambda: {"type": "string", "format": draw.choice(["date", "ipv4"])},
        lambda: {"enum": draw.sample(["x", "确定", 3, None, [1], {"k": True}, "a\nb"], 3)},
        lambda: {"const": low},
    ]
    branches = [
        record,
        record,
        lambda: {"type": "array", "items": inner(), "minItems": 1, "maxItems": draw.randint(1, 3)},
        lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
        lambda: {"anyOf": [inner(), inner()]},
        lambda: {"$ref": "#/$defs/list"},
    ]
    return draw.choice(branches if not depth else leaves + branches * (depth < 2))()


def test_every_answer_that_ends_by_itself_fits_its_schema(engine, folder):
    linked = {"type": "object", "properties": {"next": {"$ref": "#/$defs/list"}}}
    definitions = {"$defs": {"list": linked | {"additionalProperties": False}}}
    schemas = [random_schema(random.Random(seed)) | definitions for seed in range(200)]
    shared = {"max_new_tokens": 80, "logit_bias": favouring(folder, '"]},:')}
    settings = [
        shared | {"json_schema": json.dumps(schema), "sampling_seed": seed}
        for seed, schema in enumerate(schemas)
    ]
    answers = engine.generate(["JSON:"] * len(schemas), settings)
    ended = 0
    for schema, answer in zip(schemas, answers, strict=True):
        if answer["meta_info"]["finish_reason"]["type"] == "stop":
            checker = jsonschema.FormatChecker()
            jsonschema.validate(json.loads(answer["text"]), schema, format_checker=checker)
            ended += 1
    assert ended > 170


@pytest.mark.parametrize(
    ("setting", "pattern"),
    [
        ({"regex": r"(yes|no), [0-9]{2}鬱"}, r"(yes|no), [0-9]{2}鬱"),
        ({"ebnf": 'root ::= "(" digit "+" digit ")"\ndigit ::= [0-9]'}, r"\(\d\+\d\)"),
        ({"ebnf": f'start: <[{CALL}]> /[xy]/ "."'}, r"<call>[xy]\."),
    ],
)
def test_other_forms_are_followed(engine, setting, pattern):
    answers = engine.generate("Go:", setting | {"n": 8})
    assert all(re.fullmatch(pattern, answer["text"]) for answer in answers)
    assert len({answer["text"] for answer in answers}) > 1


@pytest.mark.parametrize("trigger", ["<call>", "@"])
def test_a_trigger_goes_on_as_one_of_its_structures(engine, folder, trigger):
    structures = [
        {"begin": f"{trigger}{name}(", "schema": {"const": value}, "end": ")"}
        for name, value in (("f", 1), ("g", 2))
    ]
    tag = {"type": "structural_tag", "structures": structures, "triggers": [trigger]}
    setting = {"structural_tag": json.dumps(tag), "logit_bias": favouring(folder, [trigger], 5.0)}
    texts = [answer["text"] for answer in engine.generate("Go:", setting | {"n": 4})]
    calls = [call for text in texts for call in text.split(trigger)[1:-1]]
    assert len(calls) > 8 and all(re.match(r"f\(\s*1\s*\)|g\(\s*2\s*\)", call) for call in calls)
    assert any(not call.endswith(")") for call in calls)  # the text between them is free


def test_the_grammar_starts_after_the_given_tokens(engine):
    free = engine.generate("Go:", {"max_new_tokens": 6, "ignore_eos": True})["output_ids"]
    answer = engine.generate("Go:", {"regex": "ab", "grammar_start_ids": free[4:]})
    assert answer["output_ids"][:6] == free and answer["output_ids"][8:] == [EOS]
    assert answer["text"].endswith("ab")
    eager_to_end = {"regex": "ab", "grammar_start_ids": free[4:], "logit_bias": {EOS: 100}}
    assert engine.generate("Go:", eager_to_end)["output_ids"] == answer["output_ids"]


def test_log_probs_are_the_plain_ones_renormalized_over_what_is_allowed(engine, folder):
    allowed = list(map(int, favouring(folder, "abc")))
    options = {"return_logprob": True, "token_ids_logprob": allowed}

    def first_logprobs(setting, **more):
        answer = engine.generate("Go:", setting | {"max_new_tokens": 1}, **options | more)
        return [entry[0] for entry in answer["meta_info"]["output_token_ids_logprobs"][0]]

    plain = first_logprobs({})
    total = math.log(sum(map(math.exp, plain)))
    expected = [logprob - total for logprob in plain]
    assert first_logprobs({"regex": "[abc]"}) == pytest.approx(expected, abs=1e-5)
    assert first_logprobs({"regex": "[abc]"}, logprob_temperature=1.0) == plain


def test_neither_a_constrained_request_nor_its_neighbour_notices_the_other(engine):
    settings = [{"regex": "[a-z ]{20}"}, {"max_new_tokens": 20}]
    alone = [engine.generate("Go:", setting, return_logprob=True) for setting in settings]
    together = engine.generate(["Go:"] * 2, settings, return_logprob=True)
    assert list(map(scored_output, together)) == list(map(scored_output, alone))


def test_white_space_is_bounded(engine, folder):
    setting = {"json_schema": '{"const": [1]}', "logit_bias": favouring(folder, " ", 50.0)}
    loose = {"json_schema": '{"type": "array", "maxItems": 0}'}
    for own in (setting, setting | loose):
        assert engine.generate("Go:", own)["meta_info"]["finish_reason"]["type"] == "stop"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"json_schema": '{"type": "array", "uniqueItems": true}'}, "json_schema .*uniqueItems"),
        ({"json_schema": '{"not": {}, "x-guidance": {"lenient": true}}'}, '"not"'),
        ({"json_schema": '{"$ref": "other.json"}'}, r"json_schema has a \$ref that leads to no"),
        ({"json_schema": '{"$ref": "#"}'}, "json_schema cannot be enforced"),
        ({"json_schema": '{"minimum": NaN}'}, "json_schema"),
        ({"ebnf": 'start: %json {"not": {}, "x-guidance": {"lenient": true}}'}, "ebnf .*not"),
        ({"ebnf": 'root ::= "a" missing'}, "ebnf .*not valid GBNF: Rule 'missing' not found"),
        ({"regex": "(?=a)b"}, "regex .*look-around"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "only one of"),
        ({"regex": "a", "min_new_tokens": 2}, "min_new_tokens cannot go with"),
        ({"regex": "a", "grammar_start_ids": [520]}, "grammar_start_ids"),
        ({"structural_tag": '{"structures": [], "triggers": ["a"]}'}, "structural_tag.structures"),
    ],
)
def test_what_cannot_be_enforced_whole_is_refused_by_name(engine, setting, message):
    with pytest.raises(RequestError, match=message):
        engine.generate("Go:", setting)
    with pytest.raises(RequestError, match=message):
        engine.generate("Go:", setting, stream=True)


@pytest.mark.slow
def test_a_grammar_that_would_crash_or_hang_the_compiler_costs_only_itself(folder, monkeypatch):
    monkeypatch.setattr(limits, "GRAMMAR_SECONDS", 1)
    chain = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)} | {"4000": {}}
    deep = json.dumps({"$ref": "#/$defs/0", "$defs": chain})
    children = psutil.Process().children()
    with small_engine(folder) as engine:
        with pytest.raises(RequestError, match="json_schema .* too deep"):
            engine.generate("Go:", {"json_schema": deep})
        for letter in "ab":
            with pytest.raises(RequestError, match="takes over 1 s to compile"):
                engine.generate("Go:", {"regex": f"{letter}?" * 60000})
        with pytest.raises(RequestError, match="ebnf .*takes over 1 s to compile"):
            engine.generate("Go:", {"ebnf": "\n" * 250_000 + "?"})  # a slow search for `start:`
        assert engine.generate("Go:", {"regex": "up"})["text"] == "up"
    assert psutil.Process().children() == children


def test_a_schema_nested_as_deep_as_a_body_may_be_compiles(engine):
    schema = {"const": 1}
    for _ in range(limits.NESTING - 4):
        schema = {"type": "array", "items": schema}
    engine.generate("Go:", {"json_schema": json.dumps(schema), "max_new_tokens": 2})


def test_a_grammar_may_spell_an_added_token_and_a_special_one(engine):
    assert re.fullmatch(
        "<call>[a-z]{3}", engine.generate("Go:", {"regex": "<call>[a-z]{3}"})["text"]
    )
    assert engine.generate("Go:", {"json_schema": '{"const": "a<eos>b"}'})["text"] == '"a<eos>b"'
    eager = {"regex": "[^x]{6}", "logit_bias": {CALL: 100}}
    assert engine.generate("Go:", eager)["output_ids"] == [CALL, EOS]


def spelled_by_force(tokenizer, vocab_size, text):
    grammars = Grammars(vocab_size)
    grammars.set_vocabulary(tokenizer.describe([tokenizer.eos_id], vocab_size))
    matcher = grammars.compiled(f"start: {json.dumps(text)}").result()
    ids = []
    while not matcher.is_accepting():
        ids.append(int.from_bytes(matcher.compute_bitmask(), "little").bit_length() - 1)
        assert matcher.consume_token(ids[-1])
    return tokenizer.decode(ids)


def test_no_text_is_forced_into_a_special_token(smollm, kimi):  # noqa: F811
    for tokenizer, size in ((Tokenizer(smollm), 49152), (Tokenizer(kimi), 1024)):
        text = f"a{tokenizer.named_tokens['eos_token']}b"
        assert spelled_by_force(tokenizer, size, text) == text


def test_a_sentencepiece_vocabulary_spells_added_tokens_too(tmp_path):
    backend = backend_of("fallback")
    pieces = ["<s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {piece: index for index, piece in enumerate(pieces)}
    backend.model = tokenizers.models.BPE(ids, [], byte_fallback=True)
    backend.add_tokens(["<call>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    text = "a<s>b<call>"
    assert spelled_by_force(Tokenizer(tmp_path), backend.get_vocab_size(), text) == text


def test_a_tokenizer_may_have_more_tokens_than_the_model(folder):
    assert spelled_by_force(Tokenizer(folder), CALL - 9, "a<call>") == "a<call>"


def test_a_refusal_does_not_quote_the_servers_own_grammar(engine):
    with pytest.raises(RequestError, match="uniqueItems") as refusal:
        engine.generate("Go:", {"json_schema": '{"type": "array", "uniqueItems": true}'})
    assert not re.search(r"%json|start:|x-guidance|at \d", str(refusal.value))


def test_a_grammars_end_ends_the_answer_even_with_ignore_eos(engine):
    answer = engine.generate("Go:", {"regex": "yes", "ignore_eos": True})
    assert answer["text"] == "yes" and answer["meta_info"]["finish_reason"]["type"] == "stop"


def test_a_grammar_that_fails_on_the_way_ends_its_own_request_alone(engine):
    endless = {"ebnf": 'start: "ab" loop\nloop: "c" loop2\nloop2: loop2 "d"'}
    failed, other = engine.generate(["Go:"] * 2, [endless, {"regex": "abc"}])
    assert "the grammar failed at position" in failed["meta_info"]["finish_reason"]["message"]
    assert other["text"] == "abc"


def test_a_tiktoken_vocabulary_serves_too(kimi):  # noqa: F811
    tokenizer = Tokenizer(kimi)
    grammars = Grammars(max(tokenizer.special_ids) + 1)
    grammars.set_vocabulary(tokenizer.describe([tokenizer.eos_id], max(tokenizer.special_ids) + 1))
    matcher = grammars.compiled("start: /[a-z]+ 确定/").result()
    assert matcher.consume_tokens(tokenizer.encode("hello 确定", False)) and matcher.is_accepting()


def chained(count):
    rules = [f'r{number} ::= "a" r{number + 1}' for number in range(count)]
    return "\n".join(["root ::= r0 list", 'list ::= "x" list | r1', *rules, f"r{count} ::= [b-c]"])


def test_gbnf_is_converted_as_llguidance_does_with_a_look_or_two_at_each_rule(monkeypatch):
    expected = gbnf_to_lark.gbnf_to_lark(chained(200))
    looks = []
    is_terminal = gbnf_to_lark.RuleRefNode.is_terminal
    monkeypatch.setattr(
        gbnf_to_lark.RuleRefNode, "is_terminal", lambda node: looks.append(1) or is_terminal(node)
    )
    assert gbnf_as_lark(chained(200)).split() == expected.split()
    assert 200 <= len(looks) < 400
