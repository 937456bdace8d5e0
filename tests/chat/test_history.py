"""With every template and encoding, the parsers follow from it, and no history is lost."""

import json
import random
import re

import pytest

from deepseek_det import RequestError
from deepseek_det.chat.encodings import deepseek_v32, deepseek_v41

from .chats import QUESTION, TOOLS
from .test_deepseek_v4 import TEMPLATES as V4
from .test_deepseek_v32 import rendered
from .test_templates import SOURCES, TRL_TEMPLATES

KIMI = (
    "{% for m in messages %}[{{ m.role }}]{{ m.tool_call_id }} {{ m.content or '' }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments }}"
    "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}{% endfor %}"
)
FORMATS = SOURCES | {
    "V3.2": deepseek_v32.encode,
    "V4": V4["official"],
    "V4.1": deepseek_v41.encode,
    "Kimi": KIMI,
    "SmolLM2": (TRL_TEMPLATES / "smollm2.jinja").read_text(),
    "R1-Distill": (TRL_TEMPLATES / "deepseek_r1_distill.jinja").read_text(),
    "Llama-3": (TRL_TEMPLATES / "llama3.jinja").read_text(),
    "no system": "{% for m in messages if m.role != 'system' %}{{ m.content }}|{% endfor %}",
}
PARSERS = {
    "DeepSeek-R1": ("deepseek-r1", "deepseekv3"),
    "DeepSeek-R1-0528": ("deepseek-v3", "deepseekv3"),
    "R1-Distill": ("deepseek-r1", "deepseekv3"),
    "DeepSeek-V3-0324": (None, "deepseekv3"),
    "DeepSeek-V3.1": ("deepseek-v3", "deepseekv31"),
    "DeepSeek-V3.2-Exp": ("deepseek-v3", "deepseekv31"),
    "V3.2": ("deepseek-v3", "deepseekv32"),
    "V4": ("deepseek-v4", "deepseekv4"),
    "DeepSeek-V4.1-Flash": ("deepseek-v41", "deepseekv41"),
    "GLM-4.5": ("glm45", "glm45"),
    "GLM-4.7": ("glm45", "glm47"),
    "GLM-5.3": ("glm45", "glm47"),
    "Kimi": (None, "kimi_k2"),
    "Qwen2.5-7B-Instruct": (None, "qwen"),
    "Qwen3-8B": ("qwen3", "qwen"),
    "Qwen3-4B-Thinking-2507": ("qwen3-thinking", "qwen"),
    "Qwen3-Coder": (None, "qwen3_coder"),
    "Llama-3.1-8B-Instruct": (None, "llama3"),
    "gpt-oss-20b": ("gpt-oss", "gpt-oss"),
    "SmolLM2": (None, "qwen"),
}
KEEP_THOUGHTS = ["V3.2", "V4", "V4.1", "Qwen3-8B", "GLM-4.7", "GLM-5.3", "gpt-oss-20b"]


@pytest.fixture(scope="module")
def chat_of(route):
    return lambda name, **flags: route("added", FORMATS[name], **flags).chat


@pytest.mark.parametrize("name", PARSERS)
def test_the_parsers_follow_from_the_template(chat_of, name):
    assert chat_of(name).parsers == PARSERS[name]


def test_a_flag_wins_and_the_log_names_the_parsers(chat_of, caplog):
    caplog.set_level("INFO", "deepseek_det")
    assert chat_of("Qwen3-8B", reasoning_parser="none").parsers == (None, "qwen")
    assert "--reasoning-parser none --tool-call-parser qwen" in caplog.text
    assert chat_of("Qwen3-8B", tool_call_parser="llama3").parsers == ("qwen3", "llama3")


def test_r1_reasons_before_its_json_with_no_flag(route):
    chat = route("added", SOURCES["DeepSeek-R1"])
    params = chat.request(response_format={"type": "json_object"}).params
    assert params.grammar_start == chat.ids("</think>")


def call(name, mark):
    function = {"name": "get", "arguments": json.dumps({"city": mark})}
    return {"id": name, "type": "function", "function": function}


def result(name, mark):
    return {"role": "tool", "tool_call_id": name, "content": mark}


def marked_chat(draws):
    """Each text is a mark of its own. A result's has its call's number, and may come late."""
    numbers = iter(range(1000))

    def said(role):
        return {"role": role, "content": f"text{next(numbers)}x"}

    messages = [said(draws.choice(["system", "developer"])) for _ in range(draws.randrange(3))]
    for _ in range(draws.randint(1, 3)):
        messages += [said("user")]
        messages += [said(role) for role in draws.choice([[], [], ["user"], ["developer"]])]
        for _ in range(draws.randrange(3)):
            made = {f"id{place}": next(numbers) for place in range(draws.randint(1, 3))}
            calls = [call(name, f"call{number}x") for name, number in made.items()]
            text = draws.choice([None, "", said("")["content"]])
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            following = [result(name, f"result{number}x") for name, number in made.items()]
            following += [said("user")] * (draws.random() < 0.3)
            messages += draws.sample(following, len(following))
        messages.append(said("assistant"))
    return [*messages, said("user")]


@pytest.mark.parametrize("name", FORMATS)
def test_every_text_call_and_result_reaches_the_prompt_in_its_order(chat_of, name):
    chat = chat_of(name)
    tools = {"tools": TOOLS} if chat.parsers.tool_call_parser else {}
    for seed in range(30):
        messages = marked_chat(random.Random(seed))
        prompt = rendered(chat, messages, **tools)
        marks = re.compile(r"(?:text|call|result)\d+x")
        assert sorted(marks.findall(prompt)) == sorted(marks.findall(str(messages))), seed
        assert re.findall(r"call(\d+)x", prompt) == re.findall(r"result(\d+)x", prompt), seed


@pytest.mark.parametrize("name", [name for name in PARSERS if name != "Kimi"])  # ours has no cue
def test_a_last_system_message_comes_before_the_answers_cue(chat_of, name):
    """Claude Code's first request ends with one, and Codex may send one after a result."""
    late = {"role": "developer", "content": "Late."}
    calling = {"role": "assistant", "tool_calls": [call("a", "x")]}
    chat = chat_of(name)
    for messages in ([QUESTION, late], [QUESTION, calling, result("a", "1"), late]):
        prompt = rendered(chat, messages)
        assert prompt.count("Late.") == 1 and not prompt.endswith("Late.")


def test_v32_never_puts_a_system_message_into_an_answer(chat_of):
    messages = [QUESTION, {"role": "system", "content": "Late."}, {"role": "assistant"}, QUESTION]
    assert "q\n\nLate.<｜Assistant｜>" in rendered(chat_of("V3.2"), messages)


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("name", KEEP_THOUGHTS)
def test_the_thought_before_a_call_reaches_the_prompt(chat_of, name, key):
    answer = {"role": "assistant", key: "Hmm.", "tool_calls": [call("a", "x"), call("b", "y")]}
    messages = [QUESTION, answer, result("a", "1"), result("b", "2")]
    assert "Hmm." in rendered(chat_of(name), messages, tools=TOOLS, reasoning_effort="high")


def test_a_continued_chat_loses_nothing_either(chat_of):
    messages = [{"role": "user", "content": "Ask."}, {"role": "system", "content": "Late."}]
    prompt = rendered(chat_of("gpt-oss-20b"), messages, continue_final_message=True)
    assert prompt.count("Late.") == 1 and prompt.endswith("Ask.")


def test_kimi_gets_ids_in_its_own_form(chat_of):
    answer = {"role": "assistant", "tool_calls": [call("functions.get:7", "x"), call("b", "y")]}
    messages = [QUESTION, answer, result("b", "two"), result("functions.get:7", "one")]
    prompt = rendered(chat_of("Kimi"), messages)
    assert re.findall(r"functions\.get:(\d)", prompt) == ["7", "1", "7", "1"]
    assert prompt.endswith("functions.get:1 two")


def test_a_tools_cache_control_is_a_label(chat_of):
    labelled = [tool | {"cache_control": {"type": "ephemeral"}} for tool in TOOLS]
    chat = chat_of("V4")
    assert rendered(chat, [QUESTION], tools=labelled) == rendered(chat, [QUESTION], tools=TOOLS)


def test_malformed_arguments_stay_in_the_history(chat_of):
    made = {"id": "a", "function": {"name": "get", "arguments": '{"city": "Os'}}
    messages = [QUESTION, {"role": "assistant", "tool_calls": [made]}, result("a", "bad JSON")]
    assert 'name="arguments" string="true">{"city": "Os<' in rendered(chat_of("V4"), messages)


CALLING = {"role": "assistant", "tool_calls": [call("a", "x"), call("b", "y")]}


@pytest.mark.parametrize(
    ("name", "messages", "message"),
    [
        ("Qwen3-8B", [CALLING, result("b", "2")], r"messages\[1\] has a call without a result"),
        ("Qwen3-8B", [CALLING, result("c", "2")], r"messages\[2\] is the result of no earlier"),
        ("gpt-oss-20b", [CALLING, QUESTION], "only if each has its result"),
        ("Qwen3-8B", [QUESTION | {"task": "title"}], r"messages\[1\] has a key .*'task'"),
        ("V4", [{"role": "assistant", "function_call": {"name": "f"}}], "'function_call'"),
        ("V4", [CALLING | {"reasoning": "a", "reasoning_content": "b"}], "differs from reasoning_"),
    ],
)
def test_what_would_be_lost_is_refused(chat_of, name, messages, message):
    with pytest.raises(RequestError, match=message):
        rendered(chat_of(name), [QUESTION, *messages])
