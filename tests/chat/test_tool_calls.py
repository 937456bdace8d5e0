"""Each family's calls: read, streamed, written back, and forced by a grammar."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepseek_det import RequestError
from deepseek_det.chat.parsers.call_formats import ParsedCall

from .chats import CITY, EOS, KINDS, QUESTION, TAGS, TOOLS
from .test_templates import SOURCES

OSLO = '{"city": "Osló"}'
BOTH = [("get", OSLO), ("get_time", "{}")]
# As the models write them.
WRITTEN = {
    "deepseekv3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n"
    + OSLO
    + "\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_time\n```json\n{}\n"
    "```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseekv31": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>{OSLO}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>get_time<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    "<｜tool▁calls▁end｜>",
    "deepseekv32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="get">\n'
    '<｜DSML｜parameter name="city" string="true">Osló</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="get_time">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.get:0"
    f"<|tool_call_argument_begin|>{OSLO}<|tool_call_end|><|tool_call_begin|>functions.get_time:1"
    "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
    "qwen": '<tool_call>\n{"name": "get", "arguments": ' + OSLO + "}\n</tool_call>\n"
    '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>',
    "llama3": '{"name": "get", "parameters": ' + OSLO + "}",
    "gpt-oss": f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{OSLO}",
}
WRITTEN["deepseekv4"] = WRITTEN["deepseekv32"].replace("function_calls", "tool_calls")
WRITTEN["deepseekv41"] = WRITTEN["deepseekv32"].replace("function_", "").replace("L｜", "L｜ ")
WRITTEN["glm45"] = (
    "<tool_call>get\n<arg_key>city</arg_key>\n<arg_value>Osló</arg_value>\n</tool_call>\n"
    "<tool_call>get_time\n</tool_call>"
)
WRITTEN["glm47"] = WRITTEN["glm45"].replace("\n", "")
WRITTEN["qwen3_coder"] = (
    "<tool_call>\n<function=get>\n<parameter=city>\nOsló\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=get_time>\n</function>\n</tool_call>"
)
ONE_CALL = ("llama3", "gpt-oss")
LISTING = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
GPT_OSS_AS_TEMPLATED = f" to=functions.get<|channel|>commentary json<|message|>{OSLO}"
# By published template: the two parsers, and what the model writes before its calls.
PUBLISHED = {
    "DeepSeek-V3-0324": ("deepseekv3", None, ["", "Wait."]),
    "DeepSeek-R1": ("deepseekv3", None, ["", "Wait."]),
    "DeepSeek-V3.1": ("deepseekv31", "deepseek-v3", ["", "Wait.\n\n"]),
    "DeepSeek-V4.1-Flash": ("deepseekv41", "deepseek-v41", ["So.</think>Wait.\n\n"]),
    "GLM-4.5": ("glm45", "glm45", ["\n<think>So.</think>\nWait.\n"]),
    "GLM-4.7": ("glm47", "glm45", ["So.</think>", "So.</think>Wait."]),
    "GLM-5.3": ("glm47", "glm45", ["So.</think>", "So.</think>Wait."]),
    "Qwen3-Coder": ("qwen3_coder", None, ["", "Wait.\n\n"]),
    "Qwen2.5-7B-Instruct": ("qwen", None, ["", "Wait.\n"]),
    "Qwen3-8B": (
        "qwen",
        "qwen3",
        ["<think>\nSo.\n</think>\n\n", "<think>\nSo.\n</think>\n\nWait.\n"],
    ),
    "Qwen3-4B-Thinking-2507": ("qwen", "qwen3-thinking", ["So.\n</think>\n\n"]),
    "Llama-3.1-8B-Instruct": ("llama3", None, [""]),
    "Llama-3.2-3B-Instruct": ("llama3", None, [""]),
    "gpt-oss-20b": (
        "gpt-oss",
        "gpt-oss",
        ["", "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"],
    ),
}


@pytest.fixture(scope="module")
def family(route):
    def make(name, kind="added", **flags):
        if name != "gpt-oss":
            return route(kind, tool_call_parser=name, **flags)
        return route("special" if kind == "text" else kind, LISTING, tool_call_parser=name, **flags)

    return make


def history(answer):
    results = [{"role": "tool", "tool_call_id": name, "content": "sunny"} for name in answer.ids]
    return [QUESTION, answer.message, *results]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", WRITTEN)
def test_calls_are_read_whole_and_streamed(family, name, kind):
    for step in (None, 1, 7):
        answer = family(name, kind).answer(WRITTEN[name], step, tools=TOOLS)
        assert answer.calls == BOTH[: 1 if name in ONE_CALL else 2]
        assert (answer.content, answer.finish) == ("", "tool_calls")


@pytest.mark.parametrize("model", PUBLISHED)
def test_a_published_template_writes_a_parsed_answer_as_the_model_did(route, model):
    name, reasoning, openings = PUBLISHED[model]
    chat = route("added", SOURCES[model], tool_call_parser=name, reasoning_parser=reasoning)
    # R1's template drops the opening of the thinking from its history.
    prompt = chat.prompt(tools=TOOLS)
    prompt = prompt.removesuffix("<think>\n") if model == "DeepSeek-R1" else prompt
    assert "Weather" in prompt
    for opening in openings:
        written = opening + (GPT_OSS_AS_TEMPLATED if name == "gpt-oss" else WRITTEN[name])
        answer = chat.answer(written, tools=TOOLS)
        assert answer.calls[0] == BOTH[0]
        following = chat.prompt(history(answer), tools=TOOLS)
        assert following.startswith(prompt + written) and "sunny" in following


@pytest.mark.parametrize("name", sorted(WRITTEN.keys() - {"gpt-oss"}))
def test_a_template_that_knows_no_tools_gets_them_and_their_calls_as_text(family, name):
    chat = family(name)
    openings = {
        "deepseekv32": "Wait.\n\n",
        "deepseekv4": "Wait.\n\n",
        "deepseekv41": "Wait.\n\n",
        "glm45": "Wait.\n",
        "qwen3_coder": "Wait.\n\n",
        "qwen": "Wait.\n",
        "llama3": "",
    }
    written = openings.get(name, "Wait.") + WRITTEN[name]
    prompt = chat.prompt(tools=TOOLS)
    assert json.dumps(TOOLS[0]["function"]) in prompt
    following = chat.prompt(history(chat.answer(written, tools=TOOLS)), tools=TOOLS)
    assert following.startswith(f"{prompt} {written}\ntool: sunny")
    assert "get" not in chat.prompt(tools=TOOLS, tool_choice="none")


def test_a_result_that_the_template_would_drop_is_the_users(route):
    template = (
        "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    chat = route("added", template, tool_call_parser="llama3")
    answer = chat.answer(WRITTEN["llama3"], tools=TOOLS)
    assert chat.prompt(history(answer)).endswith("[user]sunny")


def test_a_template_gets_tools_as_they_were_sent_unless_it_needs_more(route):
    needy = "{% for t in tools %}{{ t.function.name + ':' + t.function.description }};{% endfor %}"
    listed = route("added", LISTING, tool_call_parser="qwen").prompt(tools=TOOLS)
    assert listed == json.dumps(TOOLS) + "q"
    assert route("added", needy, tool_call_parser="qwen").prompt(tools=TOOLS) == (
        "get:Weather;get_time:;"
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [name for name in WRITTEN if OSLO in WRITTEN[name]])
@pytest.mark.parametrize(
    ("old", "new"), [("get", "put"), ('"city"', "city"), (OSLO, "[]"), ('"Osló"', "NaN")]
)
def test_a_malformed_call_comes_back_as_text(family, name, kind, old, new):
    written = WRITTEN[name].replace(old, new).replace("{}", "{")
    answer = family(name, kind).answer(written, 3, tools=TOOLS)
    assert (answer.content, answer.calls, answer.finish) == (written, [], "stop")


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_that_is_cut_short_comes_back_as_text(family, name):
    written = WRITTEN[name].partition("Osl")[0]
    answer = family(name).answer(written, 2, finish="length", tools=TOOLS)
    assert (answer.content, answer.calls, answer.finish) == (written, [], "length")


@pytest.mark.parametrize("kind", KINDS)
def test_a_tag_within_an_argument_is_part_of_it(family, kind):
    arguments = json.dumps({"city": '\\"</tool_call><tool_call>'})
    answer = family("qwen", kind).answer(WRITTEN["qwen"].replace(OSLO, arguments), 1, tools=TOOLS)
    assert answer.calls == [("get", arguments), BOTH[1]]


def test_a_tag_that_is_spelled_in_ordinary_tokens_is_quoted(family):
    chat = family("qwen", reasoning_parser="qwen3")
    written = "<think>a</think>" + WRITTEN["qwen"]
    answer = chat.answer([token for letter in written for token in chat.ids(letter)], tools=TOOLS)
    assert (answer.content, answer.reasoning, answer.calls) == (written, "", [])


def test_a_call_that_is_an_object_may_order_its_keys_freely(family):
    written = '<|python_tag|>{"arguments":{"city":"Osló"},"type":"function","name":"get"}'
    answer = family("llama3", "special").answer(f"Wait.{written}", tools=TOOLS)
    assert (answer.content, answer.calls) == ("Wait.", BOTH[:1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "parser"),
    [("deepseekv4", "deepseek-v4"), ("glm47", "glm45"), ("kimi_k2", "kimi_k2"), ("qwen", "qwen3")],
)
def test_a_call_ends_the_thinking_but_for_qwen(family, name, parser, kind):
    chat = family(name, kind, reasoning_parser=parser)
    written = f"<think>So{WRITTEN[name]}"
    answer = chat.answer(written, 1, tools=TOOLS)
    assert answer.calls == ([] if name == "qwen" else BOTH)
    matcher = matcher_of(chat, chat.request(**ASKED["required"]).params)
    assert (matcher.consume_tokens(chat.ids(written)) and matcher.is_accepting()) == (
        name != "qwen"
    )
    quoted = f"It starts with {chat.chat.answer_format.calls.first_tag}, yes."
    answer = chat.answer(f"<think>{quoted}</think>Hi", 1, tools=TOOLS)
    assert (answer.reasoning, answer.content) == (quoted, "Hi")


LONG = '"Osló" } \\ <b>\n' * 60


def with_city(name, city):
    return WRITTEN[name].replace("Osló", json.dumps(city)[1:-1] if OSLO in WRITTEN[name] else city)


@pytest.mark.parametrize("name", WRITTEN)
def test_a_long_call_is_streamed_as_it_comes(family, name):
    chat = family(name)
    written = with_city(name, LONG)
    whole, streamed = (chat.answer(written, step, tools=TOOLS) for step in (None, 3))
    assert json.loads(whole.calls[0][1]) == {"city": LONG} and not whole.content
    assert (streamed.calls, streamed.ids, streamed.content) == (whole.calls, whole.ids, "")
    assert streamed.call_deltas > 50
    cut = chat.answer(written[: written.rindex("<b>")], 3, finish="length", tools=TOOLS)
    assert whole.calls[0][1].startswith(cut.calls[0][1]) and not cut.content
    assert (cut.ids, cut.finish) == (whole.ids[:1], "length")


@pytest.mark.parametrize("name", ["qwen", "deepseekv31", "kimi_k2", "glm47", "deepseekv4"])
def test_a_grammar_lets_an_argument_quote_tags(family, name):
    chat = family(name, reasoning_parser="qwen3")
    city = "see </tool_call> and <think> here"
    fields = {"tools": TOOLS, "parallel_tool_calls": False}
    calls = chat.chat.answer_format.calls
    written = calls.write([ParsedCall("get", json.dumps({"city": city}), 0)])
    matcher = matcher_of(chat, chat.request(**fields).params)
    for token in chat.ids(written):
        assert matcher.compute_bitmask()[token // 8] >> token % 8 & 1
        assert matcher.consume_token(token)
    assert json.loads(chat.answer(written, 1, **fields).calls[0][1]) == {"city": city}


@pytest.mark.parametrize("name", ["glm47", "qwen3_coder"])
def test_the_schema_gives_an_element_its_type(family, name):
    chat = family(name)
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    cases = [
        ({"type": "string"}, "12"),
        ({"type": "string"}, '"quoted"'),
        ({"type": "string", "pattern": "^1"}, "12"),
        ({"type": "integer"}, 12),
        ({"type": "integer"}, "twelve"),
        ({"$ref": "#/$defs/text"}, "true"),
        (optional, "12"),
        (optional, None),
        ({}, [1, "a"]),
    ]
    schema = {"properties": {str(key): case[0] for key, case in enumerate(cases)}}
    arguments = {str(key): case[1] for key, case in enumerate(cases)}
    written = chat.chat.answer_format.calls.write([ParsedCall("f", json.dumps(arguments))])
    tools = function(parameters=schema | {"$defs": {"text": {"type": "string"}}})
    assert json.loads(chat.answer(written, 2, tools=tools).calls[0][1]) == arguments


def test_without_tools_a_call_is_text(family):
    for fields in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert family("qwen").answer(WRITTEN["qwen"], **fields).content == WRITTEN["qwen"]


def test_ids_follow_from_the_prompt_and_the_call(family):
    chat = family("qwen")
    twice = WRITTEN["qwen"] * 2
    first = chat.answer(twice, tools=TOOLS)
    assert first.ids == chat.answer(twice, 1, tools=TOOLS).ids
    following = chat.answer(twice, messages=history(first), tools=TOOLS)
    assert len({*first.ids, *following.ids}) == 8


def test_kimis_ids_are_its_own_unless_they_repeat(family):
    chat = family("kimi_k2")
    first = chat.answer(WRITTEN["kimi_k2"], tools=TOOLS)
    again = chat.answer(WRITTEN["kimi_k2"], messages=history(first), tools=TOOLS)
    assert first.ids == ["functions.get:0", "functions.get_time:1"]
    assert again.ids == ["functions.get:2", "functions.get_time:3"]


@settings(max_examples=100)
@given(st.data(), st.sampled_from(sorted(WRITTEN)), st.sampled_from(KINDS))
def test_a_stream_adds_up_to_the_whole_answer(family, data, name, kind):
    chat = family(name, kind, reasoning_parser=name if name in ("gpt-oss", "kimi_k2") else "qwen3")
    whole = WRITTEN[name]
    stretches = st.tuples(*[st.integers(0, len(whole))] * 2).map(lambda ends: whole[slice(*ends)])
    words = [
        whole,
        with_city(name, LONG),
        "<think>",
        "</think>",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        *'<a \n"{',
    ]
    written = "".join(data.draw(st.lists(st.sampled_from(words) | stretches, max_size=6)))
    fields = {
        "tools": TOOLS,
        "finish": data.draw(st.sampled_from(["stop", "length"])),
        "stop": data.draw(st.sampled_from([[], [], ["a\n"], ["|>a", "call>a"], ["_call"]])),
        "skip_special_tokens": data.draw(st.booleans()),
        "separate_reasoning": data.draw(st.booleans()),
    }
    answers = [vars(chat.answer(written, step, **fields)) for step in (None, 1, 5)]
    for answer in answers:
        del answer["message"], answer["call_deltas"]
    assert answers[0] == answers[1] == answers[2]


def matcher_of(chat, params):
    source = json.loads(chat.tokenizer.describe([EOS], 520))["tokenizer_json"]
    vocabulary = llguidance.LLTokenizer(source, n_vocab=520, eos_token=EOS)
    return llguidance.LLMatcher(vocabulary, params.grammar, log_level=0)


def allowed_answer(chat, draws, **fields):
    """Random tokens that the request's grammar allows, with a liking for those that end things."""
    params = chat.request(**fields).params
    matcher = matcher_of(chat, params)
    liked = [chat.ids(word) for word in (*TAGS, '"', "}", "{", "\n", "/")] + [[EOS]]
    drawn = []
    while len(drawn) < 20000:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), matcher.get_error()
        runs = [run for run in liked if bits[run[0]] and matcher.validate_tokens(run) == len(run)]
        run = [int(draws.choice(bits.nonzero()[0]))]
        run = draws.choice(runs) if runs and draws.random() < 0.7 else run
        if run == [EOS]:
            return [*chat.ids("So" * bool(params.grammar_start)), *params.grammar_start, *drawn]
        assert matcher.consume_tokens(run), matcher.get_error()
        drawn += run
    raise AssertionError(chat.tokenizer.decode(drawn, False))


STRICT = [{"function": tool["function"] | {"strict": True}} for tool in TOOLS]
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
ASKED = {
    "required": {"tools": TOOLS, "tool_choice": "required"},
    "named": {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get"}}},
    "strict": {"tools": STRICT},
    "one": {"tools": STRICT, "parallel_tool_calls": False},
    "format": {"response_format": FORMAT},
    "format or call": {"tools": STRICT, "response_format": FORMAT},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "reasoning"),
    [
        ("deepseekv3", "deepseek-r1"),
        ("deepseekv31", None),
        pytest.param("deepseekv32", "deepseek-v3", marks=pytest.mark.slow),
        pytest.param("deepseekv4", "deepseek-v4", marks=pytest.mark.slow),
        pytest.param("deepseekv41", "deepseek-v41", marks=pytest.mark.slow),
        pytest.param("glm45", "glm45", marks=pytest.mark.slow),
        ("glm47", "glm45"),
        pytest.param("qwen3_coder", None, marks=pytest.mark.slow),
        ("kimi_k2", "kimi_k2"),
        ("qwen", "qwen3"),
        ("llama3", None),
        ("gpt-oss", "gpt-oss"),
    ],
)
def test_whatever_a_grammar_allows_is_read_as_what_was_asked_for(family, name, reasoning, kind):
    # In a string, gpt-oss's tags would end the message if they were text.
    chat = family(name, "special" if name == "gpt-oss" else kind, reasoning_parser=reasoning)
    draws = random.Random(f"{name} {kind}")
    for asked, fields in ASKED.items():
        answers = [chat.answer(allowed_answer(chat, draws, **fields), **fields) for _ in range(3)]
        for answer in answers:
            for tool, arguments in answer.calls:
                jsonschema.validate(json.loads(arguments), CITY if tool == "get" else {"const": {}})
            if asked in ("required", "named"):
                assert answer.calls and not answer.content
            if asked in ("named", "one"):
                assert len(answer.calls) <= 1
            if asked == "named":
                assert answer.calls[0][0] == "get"
            if "format" in asked and not answer.calls:
                jsonschema.validate(json.loads(answer.content), CITY)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", WRITTEN)
def test_a_grammar_allows_the_models_own_text_and_no_wrong_argument(family, name, kind):
    chat = family(name, kind, reasoning_parser="qwen3" if name == "qwen" else None)

    def allows(asked, text):
        matcher = matcher_of(chat, chat.request(**ASKED[asked]).params)
        return matcher.consume_tokens(chat.ids(text)) and matcher.is_accepting()

    thought = {
        "qwen": "<think>\nSo.\n</think>\n\n",
        "gpt-oss": "<|channel|>analysis<|message|>So.<|end|><|start|>assistant",
    }.get(name, "")
    call = thought + WRITTEN[name]
    final = thought + "<|channel|>final<|message|>" * (name == "gpt-oss")
    tagged = "<|python_tag|>" * (name == "llama3") + call
    assert allows("required", call) and allows("strict", call) and allows("strict", final + "Hi")
    assert allows("format or call", tagged) and allows("format or call", final + OSLO)
    assert not allows("strict", call.replace("city", "town"))
    assert not allows("required", final + "Hi")
    assert allows("one", call) == (name in ONE_CALL)


def function(**keys):
    return [{"type": "function", "function": {"name": "f", **keys}}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"type": "web_search", "size": 1}]}, r"tools\[0\].type must be function"),
        ({"tools": function(name="a b")}, r"tools\[0\].function.name may have only"),
        ({"tools": function(params={"a": 1})}, r"tools\[0\].function.params is not supported"),
        ({"tools": function(description="a" * 2**19)}, "tools may have at most 262144 char"),
        ({"tools": function(parameters={"const": float("inf")})}, "tools may have only finite"),
        (
            {"messages": [{"role": "assistant", "tool_calls": function(arguments="1" * 2**19)}]},
            "messages may have at most 262144 characters of tool calls",
        ),
        ({"tools": function() * 1025}, "tools may have at most 1024 tools"),
        ({"tools": function() * 2}, r"tools\[1\] has the name of an earlier tool"),
        ({"tools": function(parameters={"type": "array"}, strict=True)}, "of the type object"),
        ({"tool_choice": "required"}, "tool_choice needs tools"),
        ({"tool_choice": "any"}, "tool_choice must be one of none, auto, required"),
        (ASKED["named"] | {"tools": function()}, "tool_choice must name one of the tools"),
        ({"tools": TOOLS, "chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools"),
        (ASKED["required"] | {"min_tokens": 2}, "min_tokens cannot go with tools"),
        (ASKED["format"] | {"continue_final_message": True}, "cannot go with response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format must have a schema"),
        (
            {"response_format": FORMAT | {"json_schema": {"name": "a"}}},
            "response_format.json_schema.schema must be an object",
        ),
        (
            {"messages": [{"role": "assistant", "tool_calls": [5]}]},
            r"messages\[0\].tool_calls\[0\] must be an object",
        ),
    ],
)
def test_a_refusal_names_the_field(family, fields, message):
    with pytest.raises(RequestError, match=message):
        family("qwen").made(**fields)


def test_tools_need_a_parser(route):
    with pytest.raises(RequestError, match="--tool-call-parser"):
        route(tool_call_parser="none").made(tools=TOOLS)
