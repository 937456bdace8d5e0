"""DeepSeek-V3.2's built-in chat format, and what sets its calls apart from other families'."""

import json
import random

import jsonschema
import pytest

from deepseek_det import RequestError
from deepseek_det.chat.chat import Chat
from deepseek_det.chat.encodings import deepseek_v32
from deepseek_det.chat.parsers.call_formats import ParsedCall
from deepseek_det.chat.parsers.elements import V32_FORMAT
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.errors import StartupError
from deepseek_det.tokenizer.template import ChatTemplate
from deepseek_det.tokenizer.tokenizer import Tokenizer

from .chats import KINDS, QUESTION, TOOLS, conversation, write_tokenizer
from .encoder_prompts import VALUES, calling, differing_seeds
from .test_tool_calls import BOTH, WRITTEN, allowed_answer, function, history, matcher_of

CALLS = WRITTEN["deepseekv32"]
BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"


@pytest.fixture(scope="module")
def v32(route):
    flags = {"tool_call_parser": "deepseekv32", "reasoning_parser": "deepseek-v3"}
    return lambda kind="added": route(kind, deepseek_v32.encode, **flags)


def rendered(chat, messages, **fields):
    return chat.prompt(conversation(messages, **fields), 10**7).text


def test_the_format_is_for_a_v32_without_a_template(checkpoint, tmp_path):
    write_tokenizer(checkpoint("v3"), tmp_path, "text")
    templated = Tokenizer(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    bare = Tokenizer(tmp_path)

    def prompt(tokenizer, architecture="DeepseekV32ForCausalLM", template=None, **flags):
        (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
        return rendered(Chat(tokenizer, ServerArgs(str(tmp_path), **flags), template), [QUESTION])

    assert prompt(bare) == f"{BOS}<｜User｜>q<｜Assistant｜></think>"
    assert prompt(bare, template=ChatTemplate("own")) == "own"
    assert prompt(templated) == "<bos>user: q\nassistant:"
    with pytest.raises(RequestError, match="this model has none"):
        prompt(bare, "DeepseekV3ForCausalLM")
    with pytest.raises(StartupError, match="use deepseekv32"):
        prompt(bare, tool_call_parser="deepseekv31")


@pytest.mark.parametrize("thinking", [False, True])
def test_an_answer_is_written_back_as_it_came_until_the_next_question(v32, thinking):
    chat = v32()
    fields = {"tools": TOOLS, "thinking": thinking}
    cue = "<think>" if thinking else "</think>"
    written = "So.</think>" * thinking + "Wait.\n\n" + CALLS
    answer = chat.answer(written, **fields)
    assert (answer.reasoning, answer.content, answer.calls) == ("So." * thinking, "Wait.", BOTH)

    listed = "\n".join(json.dumps(tool["function"]) for tool in TOOLS)
    head = chat.prompt(**fields).removesuffix(cue)
    assert head.startswith(f"{BOS}\n\n## Tools\n\nYou have access")
    assert head.endswith(f"<functions>\n{listed}\n</functions>\n<｜User｜>q<｜Assistant｜>")
    results = "<function_results>" + "\n<result>sunny</result>" * 2 + "\n</function_results>"
    after = f"{EOS}\n\n{results}\n\n"
    assert chat.prompt(history(answer), **fields) == head + cue + written + after + cue
    later = [*history(answer), {"role": "assistant", "content": "Sun."}, QUESTION]
    assert chat.prompt(later, **fields) == (
        f"{head}</think>Wait.\n\n{CALLS}{after}</think>Sun.{EOS}<｜User｜>q<｜Assistant｜>{cue}"
    )


def test_a_prompt_may_end_elsewhere(v32):
    chat = v32()
    begun = [QUESTION, {"role": "assistant", "content": "A"}]
    assert chat.prompt(add_generation_prompt=False) == f"{BOS}<｜User｜>q"
    assert chat.prompt(begun, continue_final_message=True).endswith("｜></think>A")
    assert chat.prompt(begun, continue_final_message=True, thinking=True).endswith("｜><think>A")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [QUESTION, calling("{}")]}, "the last must be a user's message"),
        ({"messages": [{"role": "tool", "content": ""}]}, "1 tool results for 0 calls"),
        (
            {"messages": [calling("{}", "{}"), {"role": "tool", "content": ""}]},
            "1 tool results for 2 calls",
        ),
        ({"chat_template_kwargs": {"thinking": "false"}}, "thinking must be true or false"),
    ],
)
def test_what_the_format_cannot_write_is_refused(v32, fields, message):
    with pytest.raises(RequestError, match=message):
        v32().made(**fields)


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_keep_their_types_and_their_text(v32, kind):
    values = [*VALUES, "</｜DSML｜invoke>", ['"</｜DSML｜parameter>']]
    arguments = json.dumps({f"é {n}": value for n, value in enumerate(values)}, ensure_ascii=False)
    answer = v32(kind).answer(V32_FORMAT.write([ParsedCall("get", arguments)]), 3, tools=TOOLS)
    assert answer.calls == [("get", arguments)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"get"', '"put"'),
        (' string="true"', ""),
        ('"true">Osló', '"false">NaN'),
        ('"true">Osló', '"false">1, "b": 2'),
        ("parameter>\n", "parameter>!"),
    ],
)
def test_a_malformed_call_is_text_and_the_next_is_read(v32, kind, old, new):
    written = CALLS.replace(old, new)
    answer = v32(kind).answer(written, 3, tools=TOOLS)
    text = "".join(written.partition("</｜DSML｜invoke>")[:2])
    assert (answer.content, answer.calls) == (text, BOTH[1:])


RICH = {
    "$defs": {"unit": {"enum": ["", "°C", 1]}, "list": {"type": "array", "maxItems": 1}},
    "properties": {
        "code": {"type": "string", "pattern": "^[a-z]{2}$"},
        "note": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 3}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "list": {"$ref": "#/$defs/list", "items": {"type": "boolean"}},
        "never": False,
    },
    "required": ["code", "unlisted"],
    "additionalProperties": {"type": "integer", "minimum": 0, "maximum": 9},
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_holds_each_argument_to_its_schema(v32, kind):
    chat = v32(kind)
    fields = {"tools": function(parameters=RICH), "tool_choice": "required"}
    fields["parallel_tool_calls"] = False
    start = matcher_of(chat, chat.request(**fields).params)

    def allows(**arguments):
        written = V32_FORMAT.write([ParsedCall("f", json.dumps({"code": "ab", **arguments}))])
        # A string with a pattern has to be written as JSON.
        written = written.replace('"code" string="true">ab', '"code" string="false">"ab"')
        matcher = start.deep_copy()
        return matcher.consume_tokens(chat.ids("\n\n" + written)) and matcher.is_accepting()

    assert allows(note='<"\n', unit="", list=[True], unlisted=1, other=2)
    assert allows(note=None, unit="°C", unlisted=1) and not allows()
    for wrong in ({"code": "a"}, {"note": "abcd"}, {"unit": "1"}, {"list": [1]}, {"never": 1}):
        assert not allows(**wrong, unlisted=1)
    assert not allows(unlisted=1, note=2)
    answer = chat.answer(allowed_answer(chat, random.Random(kind), **fields), **fields)
    jsonschema.validate(json.loads(answer.calls[0][1]), RICH)


def test_a_string_may_have_a_long_bound(v32):
    chat = v32()
    parameters = {"properties": {"a": {"type": "string", "minLength": 1, "maxLength": 10**5}}}
    request = chat.request(tools=function(parameters=parameters), tool_choice="required")
    matcher = matcher_of(chat, request.params)
    for token in chat.ids(V32_FORMAT.write([ParsedCall("f", '{"a": "<p>hi</p>"}')])):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"anyOf": [{}]}, "has anyOf at its top level"),
        ({"properties": {"a": {"$ref": "#/none"}}}, r"has a \$ref that leads to no part"),
        ({"properties": {'"': {}}}, 'has " or a tag in the name'),
        ({"required": ["a"], "additionalProperties": False}, "has 'false' as the schema of"),
        ({"required": "a"}, "has a required that is not a list"),
        (
            {
                "$defs": {"a": {"const": ["a" * 2**14]}},
                "properties": {
                    str(key): {"$ref": "#/$defs/a", "maxItems": key} for key in range(20)
                },
            },
            "makes a grammar of over",
        ),
    ],
)
def test_a_schema_that_the_notation_cannot_enforce_is_refused(v32, parameters, message):
    with pytest.raises(RequestError, match=f"deepseekv32: the schema of 'f' {message}"):
        v32().made(tools=function(parameters=parameters, strict=True))


def test_prompts_are_those_of_the_checkpoints_encoder(v32):
    def render(messages, **fields):
        """The encoder leaves results in the order in which they came."""
        unnamed = [message | {"tool_call_id": None} for message in messages]
        return rendered(v32().chat, unnamed, **fields)

    assert differing_seeds("v32", render) == []
