import json
import shutil

import pytest

from deepseek_det import RequestError, StartupError
from deepseek_det.chat.chat import Chat
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.tokenizer.template import read_template_file
from deepseek_det.tokenizer.tokenizer import Tokenizer

from .chats import conversation

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def make_chat(checkpoint, tmp_path):
    def make(files=None, **flags):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(checkpoint("v3") / name, tmp_path)
        for name, content in (files or {}).items():
            (tmp_path / name).write_text(
                content if isinstance(content, str) else json.dumps(content)
            )
        return Chat(Tokenizer(tmp_path), ServerArgs(str(tmp_path), **flags))

    return make


def rendered(chat, messages=HELLO, **fields):
    return chat.prompt(conversation(messages, **fields), 10**6).text


def test_a_template_gets_one_bos_and_plain_messages(make_chat):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": None},
    ]
    assert rendered(make_chat(), messages) == "<bos>system: a b\nassistant: \nassistant:"


def test_the_jinja_file_wins_over_the_config_and_has_the_usual_extras(make_chat):
    source = (
        "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% "
        "break %}{% endfor %}"
        "{{ eos_token }}{{ thinking }}"
    )
    chat = make_chat({"chat_template.jinja": source})
    messages = [{"role": "user", "content": "<é>"}, *HELLO]
    assert (
        rendered(chat, messages, chat_template_kwargs={"thinking": True})
        == '{"role": "user", "content": "<é>"}<eos>True'
    )


def test_the_default_of_several_named_templates_is_used(make_chat):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert rendered(make_chat({"tokenizer_config.json": {"chat_template": named}})) == "plain"


def test_the_date_is_fixed_in_deterministic_mode_only(make_chat):
    files = {"chat_template.jinja": "{{ strftime_now('%Y-%m-%d') }}"}
    assert (
        rendered(make_chat(files, enable_deterministic_inference=True))
        == "2025-01-01"
        != rendered(make_chat(files))
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "{{ raise_exception('roles must\nalternate') }}",
            r"refused messages: roles must\\nalternate",
        ),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "refused messages"),
        ("{% if %}", "--chat-template"),
    ],
)
def test_a_failing_or_unsafe_template_refuses_the_request(make_chat, source, message):
    with pytest.raises(RequestError, match=message):
        rendered(make_chat({"chat_template.jinja": source}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages must be a list"),
        ({"messages": ["hi"]}, r"messages\[0\] must be an object"),
        ({"messages": [None]}, r"messages\[0\].role"),
        ({"messages": [*HELLO, {"role": "robot", "content": ""}]}, r"messages\[1\].role"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\].content"),
        (
            {"messages": [{"role": "user", "content": "\ud800"}]},
            r"messages\[0\].content has a lone surrogate",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            r"messages\[0\].content\[0\].type",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": 0}]}, r"messages\[0\].tool_calls"),
        ({"messages": [{"role": "user", "content": "a" * (10**6 + 1)}]}, "at most 1000000 char"),
        (
            {"add_generation_prompt": True, "continue_final_message": True},
            "add_generation_prompt cannot be true",
        ),
        ({"chat_template_kwargs": {"messages": HELLO}}, "chat_template_kwargs.messages"),
        (
            {"chat_template_kwargs": {"add_generation_prompt": False}},
            "chat_template_kwargs.add_generation_prompt",
        ),
    ],
)
def test_bad_messages_are_named(make_chat, fields, message):
    with pytest.raises(RequestError, match=message):
        rendered(make_chat(), **fields)


def test_sampling_defaults_come_from_the_generation_config(make_chat):
    files = {
        "generation_config.json": {"temperature": 0.6, "top_p": 0.95, "top_k": 0, "max_length": 20}
    }
    assert make_chat(files).defaults == {"temperature": 0.6, "top_p": 0.95, "top_k": 0}
    assert make_chat(files, sampling_defaults="openai").defaults == {}
    with pytest.raises(
        StartupError, match="generation_config.json.*: temperature must be a number"
    ):
        make_chat({"generation_config.json": {"temperature": "0.6"}})


@pytest.mark.parametrize("content", [None, b" \n", b"{% if %}", b"\xff\xfe{\x00"])
def test_a_bad_template_file_is_refused_at_start(tmp_path, content):
    if content:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(StartupError, match="--chat-template .*chat.jinja"):
        read_template_file(str(tmp_path / "chat.jinja"))
