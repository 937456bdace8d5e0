"""DeepSeek-V4's built-in chat format, against the checkpoint's encoder and `deepseek-recipe`."""

import json
import random
from functools import partial

import deepseek_recipe as recipe
import pytest

from deepseek_det import RequestError
from deepseek_det.chat.chat import Chat
from deepseek_det.chat.encodings.built_in import V4_ENCODER, V4Template
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.errors import StartupError
from deepseek_det.tokenizer.tokenizer import Tokenizer

from .chats import QUESTION, TOOLS, write_tokenizer
from .encoder_prompts import calling, differing_seeds, random_chat
from .test_deepseek_v32 import BOS, EOS, rendered
from .test_tool_calls import BOTH, WRITTEN, history

CALLS = WRITTEN["deepseekv4"]
CONFIG = {"architectures": ["DeepseekV4ForCausalLM"]}
TEMPLATES = {profile: V4Template(profile) for profile in ("preview", "official")}
ABSOLUTE = "Reasoning Effort: Absolute maximum"
BEYOND = "Reasoning Effort: Beyond maximum"


@pytest.fixture(scope="module")
def v4(route):
    flags = {"tool_call_parser": "deepseekv4", "reasoning_parser": "deepseek-v4"}
    return lambda profile="official": route("added", TEMPLATES[profile], **flags)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_the_checkpoint_picks_the_format_and_the_efforts_wording(checkpoint, tmp_path, caplog):
    write_tokenizer(checkpoint("v3"), tmp_path, "text")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def prompt(model=tmp_path, **flags):
        chat = Chat(Tokenizer(tmp_path), ServerArgs(str(model), **flags))
        return rendered(chat, [QUESTION], reasoning_effort="max").removeprefix(BOS)

    def forced(profile):
        overrides = json.dumps({"dsv4_reasoning_effort_profile": profile})
        return prompt(json_model_override_args=overrides)

    assert prompt().startswith(BEYOND) and "as for the official release" in caplog.text
    (tmp_path / "encoding").mkdir()
    for wording in (BEYOND, ABSOLUTE):
        (tmp_path / V4_ENCODER).write_text(f"raise SystemExit({wording!r})")
        assert prompt().startswith(wording)
    tuned = tmp_path / "tuned"
    tuned.mkdir()
    (tuned / "config.json").write_text(json.dumps(CONFIG))
    assert prompt(tuned, tokenizer_path=str(tmp_path)).startswith(ABSOLUTE)
    assert prompt(tokenizer_path=str(tuned)).startswith(ABSOLUTE)
    assert forced("official").startswith(BEYOND)
    assert TEMPLATES["official"].source != TEMPLATES["preview"].source
    with pytest.raises(StartupError, match="must be preview or official"):
        forced(["latest"])
    with pytest.raises(StartupError, match="use deepseekv4"):
        prompt(tool_call_parser="deepseekv32")


@pytest.mark.parametrize(
    ("profile", "fields", "opening", "cue"),
    [
        ("official", {}, "S", "</think>"),
        ("official", {"thinking": True}, "S", "<think>"),
        ("official", {"reasoning_effort": "none"}, "S", "</think>"),
        ("official", {"reasoning_effort": "low"}, "S", "<think>"),
        ("official", {"reasoning_effort": "high"}, ABSOLUTE, "<think>"),
        ("official", {"chat_template_kwargs": {"reasoning_effort": "max"}}, "S", "</think>"),
        ("preview", {"reasoning_effort": "high"}, "S", "<think>"),
        ("preview", {"reasoning_effort": "max"}, ABSOLUTE, "<think>"),
    ],
)
def test_thinking_modes(v4, profile, fields, opening, cue):
    prompt = v4(profile).prompt([said("system", "S"), QUESTION], **fields)
    assert prompt.startswith(BOS + opening)
    assert prompt.endswith(f"S<｜User｜>q<｜Assistant｜>{cue}")


@pytest.mark.parametrize("thinking", [False, True])
def test_with_tools_an_answer_is_always_written_back_as_it_came(v4, thinking):
    fields = {"tools": TOOLS, "thinking": thinking}
    cue = "<｜Assistant｜>" + ("<think>" if thinking else "</think>")
    written = "So.</think>" * thinking + "Wait.\n\n" + CALLS
    answer = v4().answer(written, **fields)
    assert (answer.reasoning, answer.content, answer.calls) == ("So." * thinking, "Wait.", BOTH)

    head = v4().prompt(**fields)
    assert head.startswith(f"{BOS}\n\n## Tools\n\nYou have access")
    assert "\n".join(json.dumps(tool["function"]) for tool in TOOLS) + "\n\nYou MUST" in head
    results = "<tool_result>sunny</tool_result>\n\n" * 2
    assert v4().prompt([*history(answer), QUESTION], **fields) == (
        f"{head}{written}{EOS}<｜User｜>{results}q{cue}"
    )


def test_without_tools_earlier_reasoning_is_dropped(v4):
    messages = [QUESTION, said("assistant", "A", reasoning_content="So."), QUESTION]
    assert v4().prompt(messages, thinking=True) == (
        f"{BOS}<｜User｜>q<｜Assistant｜></think>A{EOS}<｜User｜>q<｜Assistant｜><think>"
    )


def test_results_take_their_calls_order(v4):
    _, message, *results = history(v4().answer(CALLS, tools=TOOLS))
    results = [result | {"content": str(place)} for place, result in enumerate(results)]
    unnamed = [said("tool", result["content"]) for result in results]
    expected = v4().prompt([QUESTION, message, *unnamed])
    assert v4().prompt([QUESTION, message, *results[::-1]]) == expected
    assert v4().prompt([QUESTION, message, *unnamed[::-1]]) != expected


def test_system_messages_come_first_and_parts_are_paragraphs(v4):
    parts = [{"type": "text", "text": text} for text in "xy"]
    messages = [said("system", "S"), said("user", parts), said("developer", "D")]
    assert v4().prompt(messages) == f"{BOS}S\n\nD<｜User｜>x\n\ny<｜Assistant｜></think>"


def test_a_prompt_may_end_elsewhere(v4):
    begun = [QUESTION, said("assistant", "A")]
    assert v4().prompt(add_generation_prompt=False) == f"{BOS}<｜User｜>q"
    assert v4().prompt(begun, continue_final_message=True).endswith("｜></think>A")
    assert v4().prompt(begun, continue_final_message=True, thinking=True).endswith("｜><think>A")


def test_v32s_calls_are_text(v4):
    answer = v4().answer(WRITTEN["deepseekv32"], tools=TOOLS)
    assert (answer.content, answer.calls) == (WRITTEN["deepseekv32"], [])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [QUESTION, calling("{}")]}, "0 tool results for 1 calls"),
        (
            {"messages": [QUESTION, said("system", "S")], "continue_final_message": True},
            "cannot end in a system message",
        ),
        ({"messages": [said("tool", "")]}, "1 tool results for 0 calls"),
        ({"messages": [calling("{}", "{}"), said("tool", "")]}, "1 tool results for 2 calls"),
        ({"chat_template_kwargs": {"reasoning_effort": [1]}}, "reasoning_effort must be one of"),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"anyOf": [{}]}}}]},
            "deepseekv4: the schema of 'f' has anyOf",
        ),
    ],
)
def test_what_the_format_cannot_write_is_refused(v4, fields, message):
    with pytest.raises(RequestError, match=message):
        v4().made(**fields)


@pytest.mark.parametrize(("profile", "is_equal"), [("preview", True), ("official", False)])
def test_prompts_are_those_of_the_checkpoints_encoder(v4, profile, is_equal):
    assert (differing_seeds("v4", partial(rendered, v4(profile).chat)) == []) == is_equal


def test_prompts_are_those_of_deepseeks_package(v4):
    tools = TOOLS[:1]  # it fills in the keys that a tool leaves out
    for seed in range(500):
        draws = random.Random(seed)
        effort = draws.choice(["none", "minimal", "low", "medium", "high", "xhigh", "max"])
        fields = {"messages": random_chat(draws), "reasoning_effort": effort}
        fields |= draws.choice([{}, {"tools": tools}])
        for message in fields["messages"]:
            message["content"] = message["content"] or "text"
            if not message.get("tool_calls", True):
                del message["tool_calls"]
        if seed % 10 == 0:  # an agent that asks for a summary may end on an answer
            fields["messages"].append({"role": "assistant", "content": "Done."})
        request = recipe.ChatCompletionRequest({"model": "DeepSeek-V4-Pro", **fields})
        conversation = request.convert(recipe.ConversionOptions()).conversation
        theirs = recipe.DeepseekV4Encoding().render_conversation(conversation).prompt
        # Unlike the checkpoint's encoder, it leaves no empty line in a call without arguments.
        theirs = theirs.replace('"f">\n</', '"f">\n\n</')
        assert rendered(v4().chat, **fields) == theirs
