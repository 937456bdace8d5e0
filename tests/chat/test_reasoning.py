import pytest

from deepseek_det import RequestError, StartupError
from deepseek_det.config.server_args import ServerArgs

from .chats import KINDS, QUESTION, TOOLS
from .test_templates import SOURCES, THINKER

EFFORT = "{{ tools | tojson }}Reasoning: {{ reasoning_effort or 'medium' }}"
QWEN = "{{ messages[0].content }}{{ '<think></think>' if enable_thinking is false }}"
ANALYSIS = "<|channel|>analysis<|message|>plan<|end|>"
FINAL = "<|start|>assistant<|channel|>final<|message|>answer"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("parser", "written", "expected", "thought"),
    [
        ("deepseek-r1", "plan</think>answer", ("plan", "answer"), "plan</think>"),
        ("qwen3-thinking", "plan</think>\nanswer", ("plan", "\nanswer"), "plan</think>"),
        ("qwen3", "\n<think>plan</think>a", ("plan", "a"), "\n<think>plan</think>"),
        ("kimi_k2", "<think></think>a", ("", "a"), "<think></think>"),
        ("kimi_k2", " answer ", ("", " answer "), ""),
        ("deepseek-r1", "<think>cut off</thi", ("cut off</thi", ""), "<think>cut off</thi"),
        ("deepseek-v3", "a <think>b</think>", ("", "a <think>b</think>"), ""),
        ("qwen3", "<thi", ("", "<thi"), ""),
        ("gpt-oss", ANALYSIS + FINAL, ("plan", "answer"), ANALYSIS),
        ("gpt-oss", ANALYSIS + "<|start|>assistant<|channel|>fi", ("plan", ""), ANALYSIS),
        ("gpt-oss", ANALYSIS[:-7], ("plan", ""), ANALYSIS[:-7]),
        ("gpt-oss", "<|channel|>commentary<|message|>An <|end|>" + FINAL, ("", "An answer"), ""),
        ("gpt-oss", "no header", ("", "no header"), ""),
    ],
)
def test_reasoning_is_split_off_and_counted(route, kind, parser, written, expected, thought):
    chat = route("special" if parser == "gpt-oss" else kind, reasoning_parser=parser)
    for step in (None, 1):
        answer = chat.answer(written, step, finish="length")
        assert (answer.reasoning, answer.content) == expected
        assert answer.reasoning_tokens == len(chat.ids(thought))


@pytest.mark.parametrize("kind", KINDS)
def test_half_a_character_at_the_end_of_the_reasoning_stays_in_it(route, kind):
    chat = route(kind, reasoning_parser="deepseek-r1")
    for step in (None, 1):
        answer = chat.answer(chat.ids("中")[:2] + chat.ids("</think>{}"), step)
        assert (answer.reasoning, answer.content) == ("\ufffd", "{}")


def test_reasoning_that_is_not_separated_keeps_its_tags_beside_calls(route):
    chat = route(reasoning_parser="qwen3", tool_call_parser="qwen")
    call = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'
    answer = chat.answer(f"<think>a</think>{call}", tools=TOOLS, separate_reasoning=False)
    assert (answer.content, len(answer.calls)) == ("<think>a</think>", 1)


def test_gpt_oss_stops_at_the_end_of_a_call(route):
    chat = route("special", EFFORT, tool_call_parser="gpt-oss")
    assert chat.ids("<|call|>")[0] in chat.request(tools=TOOLS).params.stop_token_ids


def test_a_constraint_starts_after_thinking_that_the_prompt_has_opened(route):
    chat = route("added", THINKER, reasoning_parser="deepseek-v3")
    starts = [
        chat.request(
            response_format={"type": "json_object"}, thinking=thinking
        ).params.grammar_start
        for thinking in (True, False)
    ]
    assert starts == [chat.ids("</think>"), []]


@pytest.mark.parametrize(
    ("template", "fields", "ending"),
    [
        (THINKER, {}, "</think>"),
        (THINKER, {"reasoning_effort": "low"}, "]<think>"),
        (THINKER, {"reasoning_effort": "none"}, "</think>"),
        (THINKER, {"thinking": {"type": "enabled"}}, "]<think>"),
        (QWEN, {}, "q"),
        (QWEN, {"thinking": False}, "</think>"),
        (QWEN, {"reasoning_effort": "none"}, "</think>"),
        (EFFORT, {"reasoning_effort": "high"}, "high"),
        (EFFORT, {"thinking": True}, "medium"),
        (None, {"reasoning_effort": "none"}, "assistant:"),
    ],
)
def test_effort_and_the_switch_reach_the_variable_that_the_template_reads(
    route, template, fields, ending
):
    assert route("added", template).prompt(**fields).endswith(ending)


@pytest.mark.parametrize(
    ("model", "fields", "variables"),
    [
        ("DeepSeek-V3.1", {"reasoning_effort": "high"}, {"thinking": True}),
        ("Qwen3-8B", {"thinking": False}, {"enable_thinking": False}),
        ("gpt-oss-20b", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
    ],
)
def test_they_reach_the_published_templates(route, model, fields, variables):
    chat = route("added", SOURCES[model])
    assert chat.prompt(**fields) == chat.prompt(chat_template_kwargs=variables) != chat.prompt()


@pytest.mark.parametrize(
    ("template", "parser", "fields", "message"),
    [
        (None, None, {"reasoning_effort": "high"}, "reasoning_effort needs a chat template with"),
        (None, "deepseek-r1", {"thinking": False}, "thinking cannot turn thinking off"),
        (EFFORT, "gpt-oss", {"reasoning_effort": "max"}, "one of low, medium, high for gpt-oss"),
        (THINKER, None, {"reasoning_effort": "low", "thinking": False}, "contradicts thinking"),
        (
            THINKER,
            None,
            {"thinking": True, "chat_template_kwargs": {"thinking": False}},
            "contradicts chat_template_kwargs.thinking",
        ),
        (
            THINKER,
            None,
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            "thinking.budget_tokens is not supported",
        ),
    ],
)
def test_what_a_model_cannot_do_is_refused(route, template, parser, fields, message):
    with pytest.raises(RequestError, match=message):
        route("added", template, reasoning_parser=parser).made([QUESTION], **fields)


def test_gpt_oss_needs_its_tokens_and_no_other_parser(route):
    with pytest.raises(StartupError, match="need a tokenizer with the token"):
        route("text", reasoning_parser="gpt-oss")
    with pytest.raises(StartupError, match="--tool-call-parser 'qwen'.*--reasoning-parser gpt-oss"):
        ServerArgs("unused", reasoning_parser="gpt-oss", tool_call_parser="qwen")
