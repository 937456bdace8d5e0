"""Prompts against transformers', for published templates and small ones with their habits."""

import copy
import importlib.util
import random
from pathlib import Path

import pytest

from deepseek_det.chat.chat import Chat
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.tokenizer.template import ChatTemplate
from deepseek_det.tokenizer.tokenizer import Tokenizer

from .chats import conversation

# As DeepSeek's: the key alone picks the branch for calls, and history loses its reasoning.
THINKER = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if 'tool_calls' in m %}CALLS{% for c in m.tool_calls %}{{ '#' + c.function.arguments }}"
    "{% endfor %}{% elif m.role == 'assistant' %}</think>{{ m.content.split('</think>')[-1] }}"
    "{% else %}{{ m.content + '' }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ '<think>' if thinking else '</think>' }}"
    "{% endif %}"
)
CALLS = "{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}"
TEMPLATES = {
    "thinker": THINKER,
    "fails on null": "{% for m in messages %}{{ m.content.lstrip() }}" + CALLS + "|{% endfor %}",
    "needs null": "{% for m in messages %}{% if m.content is none %}" + CALLS + "{% else %}"
    "{{ m.content }}{% endif %}|{% endfor %}",
    "quotes arguments": "{% for m in messages %}{{ (m.content or '') | trim }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}|{% endfor %}",
    "takes parts": "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content or [] %}({{ p.text }}){% endfor %}{% endif %}|{% endfor %}",
}
# TRL ships copies of the makers' templates.
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
PUBLISHED = {
    "DeepSeek-R1": "deepseekv3",
    "DeepSeek-R1-0528": "deepseekv3_v2",
    "DeepSeek-V3-0324": "deepseekv3_v4",
    "DeepSeek-V3.1": "deepseekv3_v5",
    "DeepSeek-V3.2-Exp": "deepseekv3_v6",
    "DeepSeek-V4.1-Flash": "deepseekv4_1_flash",
    "DeepSeek-V4.1-Flash-1017": "deepseekv4_1_flash_1017",
    "GLM-4.5": "glm4moe",
    "GLM-4.7": "glm4_7",
    "GLM-5.3": "glm5_3",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen2.5-7B-Instruct": "qwen2_5",
    "Qwen3-8B": "qwen3",
    "Qwen3-4B-Thinking-2507": "qwen3_thinking_2507",
    "Llama-3.1-8B-Instruct": "llama3_1",
    "Llama-3.2-3B-Instruct": "llama3_2",
    "gpt-oss-20b": "gptoss",
}
SOURCES = TEMPLATES | {
    model: (TRL_TEMPLATES / f"{name}.jinja").read_text() for model, name in PUBLISHED.items()
}
TEXTS = ["hi", " a\n", "中文 🙂", "{{ 1 }}", "x" * 9]
QUESTION = {"role": "user", "content": "q"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": "é"}'}}


@pytest.fixture(scope="module")
def theirs(checkpoint):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(checkpoint("v3"))


@pytest.fixture(scope="module")
def prompter(tokenizer):
    def make(source, tokenizer=tokenizer):
        parsers = {"reasoning_parser": "none", "tool_call_parser": "qwen"}
        args = ServerArgs("unused", sampling_defaults="openai", **parsers)
        chat = Chat(tokenizer, args, source and ChatTemplate(source))
        return lambda messages, **fields: chat.prompt(conversation(messages, **fields), 10**6)

    return make


def random_chat(draws):
    roles = ["system"] * draws.randrange(2) + ["user", "assistant"] * draws.randrange(3) + ["user"]
    return [{"role": role, "content": draws.choice(TEXTS)} for role in roles]


def as_a_client_sends(messages, draws):
    """The same chat, with unused keys spelled out and texts in parts."""
    sent = copy.deepcopy(messages)
    for message in sent:
        if draws.random() < 0.5 and message["content"]:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if "tool_calls" not in message:
            message |= draws.choice([{}, {"tool_calls": []}, {"tool_calls": None, "name": None}])
    return sent


@pytest.mark.parametrize("name", SOURCES)
def test_a_prompt_is_what_transformers_makes_of_the_plain_chat(prompter, theirs, name):
    prompt = prompter(SOURCES[name])
    draws = random.Random(name)
    for _ in range(100):
        messages = random_chat(draws)
        variables = draws.choice([{}, {"thinking": True}, {"enable_thinking": False}])
        opens = draws.random() < 0.7
        options = {"add_generation_prompt": opens}
        opening = prompt(messages, chat_template_kwargs=variables)
        if not opens and not opening.in_reasoning and draws.random() < 0.7:
            messages.append({"role": "assistant", "content": draws.choice(TEXTS)})
            options["continue_final_message"] = True
        expected = theirs.apply_chat_template(
            messages, chat_template=SOURCES[name], tokenize=False, **options, **variables
        )
        sent = as_a_client_sends(messages, draws)
        assert prompt(sent, chat_template_kwargs=variables, **options).text == expected


def test_smollm2s_prompts_have_the_ids_of_transformers(prompter, smollm):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(smollm)
    tokenizer = Tokenizer(smollm)
    prompt = prompter(None, tokenizer)
    draws = random.Random(0)
    for continued in [False, True] * 25:
        messages = random_chat(draws) + [{"role": "assistant", "content": "It is "}] * continued
        expected = reference.apply_chat_template(
            messages, add_generation_prompt=not continued, continue_final_message=continued
        )
        text = prompt(as_a_client_sends(messages, draws), continue_final_message=continued).text
        assert tokenizer.encode(text, False) == expected["input_ids"]


@pytest.mark.parametrize("name", SOURCES)
def test_a_call_without_content_is_written_once_and_unquoted(prompter, name):
    messages = [QUESTION, {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    text = prompter(SOURCES[name])([*messages, {"role": "tool", "content": "4"}]).text
    assert "None" not in text
    assert text.count("é") == 1 and '\\"x' not in text


@pytest.mark.parametrize(
    ("name", "expected"),
    [("takes parts", "(a)(b)|"), ("needs null", "a b|"), ("fails on null", "a b|")],
)
def test_parts_are_laid_out_by_the_template_or_joined_by_a_space(prompter, name, expected):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert prompter(TEMPLATES[name])([{"role": "user", "content": parts}]).text == expected


@pytest.mark.parametrize(
    ("thinking", "answer", "tail", "in_reasoning"),
    [
        (True, {"content": "so"}, "<think>so", True),
        (True, {"content": "<think>\nso"}, "<think>\nso", True),
        (True, {"content": "<think>so</think>It"}, "<think>so</think>It", False),
        (True, {"content": "so</think>It"}, "<think>so</think>It", False),
        (True, {"content": "It", "reasoning_content": "so"}, "<think>so</think>It", False),
        (True, {"reasoning_content": "so"}, "<think>so", True),
        (False, {"content": "It"}, "</think>It", False),
        (False, {"content": "The tag <think>"}, "</think>The tag <think>", False),
    ],
)
def test_a_continued_answer_keeps_its_reasoning(prompter, thinking, answer, tail, in_reasoning):
    found = prompter(THINKER)(
        [QUESTION, {"role": "assistant", **answer}],
        continue_final_message=True,
        chat_template_kwargs={"thinking": thinking},
    )
    assert found[:2] == (f"<bos>[user]q<eos>[assistant]{tail}", in_reasoning)


@pytest.mark.parametrize("name", SOURCES)
def test_an_answer_with_reasoning_continues_from_the_prompt_that_it_was_given(prompter, name):
    prompt = prompter(SOURCES[name])
    variables = {"chat_template_kwargs": {"thinking": True}}
    opening = prompt([QUESTION], **variables)
    answer = "<think>\n" * (not opening.in_reasoning) + "so\n</think>\n\nIt is"
    for end in (answer.index("so") + 2, len(answer)):
        messages = [QUESTION, {"role": "assistant", "content": answer[:end]}]
        found = prompt(messages, continue_final_message=True, **variables)
        assert found[:2] == (opening.text + answer[:end], end < len(answer))


@pytest.mark.parametrize("source", [*SOURCES.values(), "{{ messages[0].content }}"], ids=len)
def test_a_users_text_never_sets_the_parsers_state(prompter, source):
    prompt = prompter(source)
    continued = {"role": "assistant", "content": "It"}
    for thinking in (False, True):
        for fields, last in (
            ({}, []),
            ({"add_generation_prompt": False}, []),
            ({"continue_final_message": True}, []),
            ({"continue_final_message": True}, [continued] * ("for " in source)),
        ):
            states = {
                prompt(
                    [{"role": "user", "content": text}, *last],
                    chat_template_kwargs={"thinking": thinking},
                    **fields,
                ).in_reasoning
                for text in ("plain", "What does <think> mean?", "<think>", "a</think>\n", "k>")
            }
            assert len(states) == 1


def test_the_generation_prompt_sets_the_parsers_state(prompter):
    states = [
        prompter(source)([QUESTION], chat_template_kwargs={"thinking": thinking}).in_reasoning
        for source, thinking in ((THINKER, True), (THINKER, False), ("Assistant:", True))
    ]
    assert states == [True, False, None]
