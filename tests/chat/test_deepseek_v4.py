"""DeepSeek-V4's built-in chat format.

A folder DeepSeek-V4-Flash/encoding in PUBLISHED_CONFIGS, as in the checkpoint, is held to be right.
So is DeepSeek's package deepseek-recipe, if it is installed.
"""

import json
import random
import runpy
from pathlib import Path

import pytest

from deepseek_det import RequestError
from deepseek_det.chat.chat import Chat
from deepseek_det.chat.encodings.built_in import V4_ENCODER, V4Template, built_in_template
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.errors import StartupError
from deepseek_det.tokenizer.tokenizer import Tokenizer

from .chats import QUESTION, TOOLS, write_tokenizer
from .test_deepseek_v32 import BOS, EOS, calling, random_chat, rendered
from .test_templates import FOLDERS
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
        ({"messages": [QUESTION, calling("{}")]}, "the last must be a user's message"),
        ({"messages": [said("system", "S")]}, "the last must be a user's message"),
        (
            {"messages": [QUESTION, said("system", "S")], "continue_final_message": True},
            "cannot end in a system message",
        ),
        ({"messages": [calling("[]"), QUESTION]}, r"tool_calls\[0\].function.arguments must be"),
        ({"messages": [said("tool", "")]}, "1 tool results for 0 calls"),
        ({"messages": [calling("{}", "{}"), said("tool", "")]}, "1 tool results for 2 calls"),
        ({"chat_template_kwargs": {"reasoning_effort": [1]}}, "reasoning_effort must be one of"),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"anyOf": [{}]}}}]},
            "deepseekv4: the parameters of 'f' have anyOf",
        ),
    ],
)
def test_what_the_format_cannot_write_is_refused(v4, fields, message):
    with pytest.raises(RequestError, match=message):
        v4().made(**fields)


@pytest.fixture(scope="module")
def published():
    folder = FOLDERS.get("DeepSeek-V4-Flash", Path())
    if not (folder / V4_ENCODER).exists():
        pytest.skip("PUBLISHED_CONFIGS has no DeepSeek-V4-Flash/encoding")
    return folder


def chat_with_ids(draws):
    """Each call has an id, and the results come in any order."""
    messages = random_chat(draws)
    for index, message in enumerate(messages):
        ids = [f"call_{index}_{place}" for place in range(len(message.get("tool_calls", ())))]
        for place, shuffled in enumerate(draws.sample(ids, len(ids))):
            message["tool_calls"][place] |= {"id": ids[place], "type": "function"}
            messages[index + 1 + place]["tool_call_id"] = shuffled
    return messages


def test_prompts_are_those_of_the_checkpoints_encoder(route, published):
    theirs = runpy.run_path(published / V4_ENCODER)["encode_messages"]
    args = ServerArgs(str(published), json_model_override_args=json.dumps(CONFIG))
    chat = route("added", built_in_template(args), tool_call_parser="deepseekv4").chat
    for seed in range(3000):
        draws = random.Random(seed)
        system, *rest = chat_with_ids(draws)
        # It writes a later system message in place, even where that costs an answer its opening.
        rest = [message for message in rest if message["role"] != "system"]
        tools = TOOLS[: draws.randrange(3)]
        mode = draws.choice(["chat", "thinking"])
        effort = draws.choice([None, "high", "max"]) if mode == "thinking" else None
        fields = {"tools": tools, "thinking": mode == "thinking", "reasoning_effort": effort}
        ours = rendered(chat, [system, *rest] if system["content"] else rest, **fields)
        assert ours == theirs([system | {"tools": tools}, *rest], mode, reasoning_effort=effort)


@pytest.mark.parametrize("number", [1, 2])  # the others have roles that are DeepSeek's internal
def test_deepseeks_examples(v4, published, number):
    example = json.loads((published / f"encoding/tests/test_input_{number}.json").read_text())
    fields = example if isinstance(example, dict) else {"messages": example}
    ours = rendered(v4().chat, **fields, thinking=True, add_generation_prompt=False)
    assert ours == (published / f"encoding/tests/test_output_{number}.txt").read_text()


@pytest.mark.parametrize("number", [1, 2, 3])
def test_the_examples_answers_are_read_as_deepseek_reads_them(v4, published, number):
    theirs = runpy.run_path(published / V4_ENCODER)["parse_message_from_completion_text"]
    text = (published / f"encoding/tests/test_output_{number}.txt").read_text()
    written = [part.partition(EOS)[0] for part in text.split("<｜Assistant｜><think>")[1:]]
    assert written
    for own in written:
        expected = theirs(own + EOS, "thinking")
        calls = [tuple(call["function"].values()) for call in expected["tool_calls"]]
        tools = [{"function": {"name": name}} for name in {"get", *dict(calls)}]
        answer = v4().answer(own, 5, tools=tools, thinking=True)
        assert answer.reasoning == expected["reasoning_content"]
        assert (answer.content, answer.calls) == (expected["content"], calls)


def test_prompts_are_those_of_deepseeks_package(v4):
    recipe = pytest.importorskip("deepseek_recipe")
    tools = TOOLS[:1]  # it fills in the keys that a tool leaves out
    for seed in range(3000):
        draws = random.Random(seed)
        effort = draws.choice(["none", "minimal", "low", "medium", "high", "xhigh", "max"])
        fields = {"messages": chat_with_ids(draws), "reasoning_effort": effort}
        fields |= draws.choice([{}, {"tools": tools}])
        for message in fields["messages"]:
            message["content"] = message["content"] or "text"
            if not message.get("tool_calls", True):
                del message["tool_calls"]
        request = recipe.ChatCompletionRequest({"model": "DeepSeek-V4-Pro", **fields})
        conversation = request.convert(recipe.ConversionOptions()).conversation
        theirs = recipe.DeepseekV4Encoding().render_conversation(conversation).prompt
        # Unlike the checkpoint's encoder, it leaves no empty line in a call without arguments.
        theirs = theirs.replace('"f">\n</', '"f">\n\n</')
        assert rendered(v4().chat, **fields) == theirs
