"""Runs a model's chat template, and finds out which forms of message it takes."""

import datetime
import json
import logging
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2

from ..errors import RequestError, StartupError

logger = logging.getLogger(__name__)

Turn = dict[str, Any]  # a message as a template sees it
Encode = Callable[[Mapping[str, Any]], str]  # from a template's variables to the prompt

# A template that reads the clock would change its answers every day.
FIXED_DATE = datetime.datetime(2025, 1, 1)
MOST_VERDICTS = 1024

_QUESTION = {"role": "user", "content": "question"}
_ANSWER = {"role": "assistant", "content": "answer"}
_SYSTEM = {"role": "system", "content": "probed_text"}
_CALL_ID = "abcde1234"  # Mistral's templates demand nine characters
_ARGUMENTS = {"probed_key": 1}
PROBED_CALL = ("tool", json.dumps(_ARGUMENTS))  # its name and its arguments
_RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "content": "probed_result"}
_BARE_FUNCTION = {"name": "probed_tool"}
SWITCHES = ("thinking", "enable_thinking")  # DeepSeek's and Qwen's

EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


def _remember_verdicts(sandbox: Any) -> None:
    """Make Jinja's sandbox judge each attribute of a type once. That halves a long chat's time."""
    judge = sandbox.is_safe_attribute
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        key = (type(owner), name)
        if key in verdicts:
            return verdicts[key]
        verdict = bool(judge(owner, name, value))
        if len(verdicts) < MOST_VERDICTS:
            verdicts[key] = verdict
        return verdict

    sandbox.is_safe_attribute = is_safe_attribute


def _compiled(source: str) -> Encode:
    """Compile a template as transformers does, so that a trainer's prompts are the server's."""
    from transformers.utils import chat_template_utils  # a slow import

    render_jinja_template = chat_template_utils.render_jinja_template

    # These are given here so that a request's variable of the same name is refused, not obeyed.
    fixed = {"return_assistant_tokens_mask": False, "continue_final_message": False}

    def encode(variables: Mapping[str, Any]) -> str:
        others = {name: value for name, value in variables.items() if name != "messages"}
        chats = [variables["messages"]]
        (text,), _ = render_jinja_template(chats, chat_template=source, **fixed, **others)
        return str(text)

    render_jinja_template([], chat_template=source)  # which raises a syntax error now
    # This function is private, and the prompts are the same without it.
    if compiled := getattr(chat_template_utils, "_compile_jinja_template", None):
        _remember_verdicts(compiled(source).environment)
    return encode


def _calling(content: str | None, arguments: object) -> list[Turn]:
    function = {"name": PROBED_CALL[0], "arguments": arguments}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return [_QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]}]


class ChatTemplate:
    """A Jinja template, or a built-in encoder that takes the same variables.

    Templates disagree on the form of a message, and none declares its own. So each is probed once
    with made-up chats. No request's text has a say in the form.
    """

    def __init__(self, source: str | Encode) -> None:
        self.source = source if isinstance(source, str) else "built-in"
        self._encode = _compiled(source) if isinstance(source, str) else source

    def render(
        self,
        messages: list[Turn],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
        now: datetime.datetime = FIXED_DATE,
    ) -> str:
        defaults = {"tools": None, "documents": None, "strftime_now": now.strftime}
        own = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            return self._encode({**defaults, **variables, **own})
        # A template is a program, and may fail in any way on what it is given.
        except Exception as error:
            raise RequestError(
                f"the chat template refused messages: {ascii(str(error))[1:-1][:500]}"
            ) from None

    def _probe(self, messages: list[Turn], bos: str = "", **variables: Any) -> str:
        """Render a made-up chat, or "" if it is refused. Variables add a generation prompt."""
        tokens = {"bos_token": bos, "eos_token": ""}
        try:
            return self.render(messages, bool(variables), tokens | variables)
        except RequestError:
            return ""

    def opens_with(self, bos: str) -> bool:
        """Return whether `bos` starts a whole chat, and not each turn as it does in ChatML."""
        text = self._probe([_QUESTION, _ANSWER, _QUESTION], bos)
        return text.startswith(bos) and text.count(bos) == 1

    @cached_property
    def parses_arguments(self) -> bool:
        """Whether a call's arguments must be an object, as a text would not be written right."""
        source = json.dumps(_ARGUMENTS)
        contents = (None, "")
        of_object = "".join(self._probe(_calling(content, _ARGUMENTS)) for content in contents)
        if "probed_key" not in of_object or str(_ARGUMENTS) in of_object:
            return False
        takes_text = any(source in self._probe(_calling(content, source)) for content in contents)
        return not takes_text or source not in of_object  # then it lays out each argument

    def _calls(self, content: str | None = None) -> list[Turn]:
        arguments = _ARGUMENTS if self.parses_arguments else json.dumps(_ARGUMENTS)
        return _calling(content or (None if self.takes_null_content else ""), arguments)

    @cached_property
    def takes_null_content(self) -> bool:
        """Whether content may be null beside calls. Some templates need that, and others fail."""
        arguments = _ARGUMENTS if self.parses_arguments else json.dumps(_ARGUMENTS)
        text = self._probe(_calling(None, arguments))
        return bool(text) and "None" not in text

    @cached_property
    def roles_with_parts(self) -> set[str]:
        """The roles whose lists of text parts the template lays out itself."""
        parts = [{"type": "text", "text": "first_part"}, {"type": "text", "text": "second_part"}]
        chats: dict[str, list[Turn]] = {
            "system": [{"role": "system", "content": parts}, _QUESTION],
            "user": [{"role": "user", "content": parts}],
            "assistant": [_QUESTION, {"role": "assistant", "content": parts}],
            "tool": [
                *_calling("", _ARGUMENTS if self.parses_arguments else "{}"),
                {"role": "tool", "tool_call_id": _CALL_ID, "content": parts},
            ],
        }
        # A template that only prints the list would show the key `type` between the two texts.
        laid_out = re.compile(r"first_part(?:(?!type).)*second_part", re.DOTALL)
        return {role for role, chat in chats.items() if laid_out.search(self._probe(chat))}

    def _shows(self, function: Mapping[str, Any]) -> bool:
        tools = [{"type": "function", "function": function}]
        return function["name"] in self._probe([_QUESTION], tools=tools)

    @cached_property
    def shows_tools(self) -> bool:
        return self._shows(_BARE_FUNCTION | EMPTY_FUNCTION)

    @cached_property
    def shows_bare_tools(self) -> bool:
        """Whether the template lists a tool that has no description and no parameters."""
        return self._shows(_BARE_FUNCTION)

    @cached_property
    def call_and_result(self) -> str:
        """The prompt of a chat that has `PROBED_CALL` and its result."""
        return self._probe([*self._calls(), _RESULT])

    @property
    def writes_calls(self) -> bool:
        return "probed_key" in self.call_and_result

    @property
    def writes_results(self) -> bool:
        return "probed_result" in self.call_and_result

    @cached_property
    def writes_parallel_calls(self) -> bool:
        question, answer = self._calls()
        chat = [question, answer | {"tool_calls": answer["tool_calls"] * 2}, _RESULT, _RESULT]
        return self._probe(chat).count("probed_key") == 2

    @cached_property
    def writes_text_with_calls(self) -> bool:
        text = self._probe([*self._calls("probed_text"), _RESULT] * 2)  # R1's drops the second
        return text.count("probed_text") == text.count("probed_key") == 2

    @cached_property
    def writes_system(self) -> bool:
        return "probed_text" in self._probe([_SYSTEM, _QUESTION])

    @cached_property
    def _later_system(self) -> str:
        return self._probe([_SYSTEM, _SYSTEM, _QUESTION, _ANSWER, _SYSTEM, _QUESTION])

    @property
    def writes_later_system(self) -> bool:
        return self._later_system.count("probed_text") == 3

    @property
    def keeps_system_in_place(self) -> bool:
        return (
            self.writes_later_system and "probed_text" in self._later_system.rpartition("answer")[2]
        )

    @cached_property
    def takes_system_last(self) -> bool:
        """Whether a system message may stand between a question and its answer."""
        return "probed_text" in self._probe([_QUESTION, _SYSTEM], tools=None)

    @cached_property
    def generation_prompt(self) -> str:
        """The prompt of a chat that has only a question."""
        return self._probe([_QUESTION], tools=None)

    def names(self, key: object) -> bool:
        """Return whether the template's source has this key as an attribute or as a string."""
        return key in self._keys

    @cached_property
    def _keys(self) -> set[str]:
        return set(re.findall(r"""[.'"](\w+)""", self.source))

    def _reads(self, name: str, first: object, second: object) -> bool:
        texts = {self._probe([_QUESTION], "", **{name: value}) for value in (first, second)}
        return len(texts) == 2

    @cached_property
    def thinking_switches(self) -> list[str]:
        return [name for name in SWITCHES if self._reads(name, True, False)]

    @cached_property
    def reads_effort(self) -> bool:
        return self._reads("reasoning_effort", "low", "high")


def read_template_file(path: str) -> ChatTemplate:
    try:
        if not (source := Path(path).expanduser().read_text("utf-8-sig")).strip():
            raise StartupError(f"--chat-template {path} is empty")
        return ChatTemplate(source)
    except OSError as error:
        raise StartupError(
            f"--chat-template {path}: {error.strerror}; give the path of a Jinja file"
        ) from error
    except (UnicodeError, jinja2.TemplateError) as error:
        raise StartupError(f"--chat-template {path} is not a Jinja template: {error}") from error


def own_template(folder: Path, config: Mapping[str, Any]) -> ChatTemplate | None:
    """Return the model's template. If it is broken, chats are refused, but the server starts."""
    path = folder / "chat_template.jinja"
    source = config.get("chat_template")
    if isinstance(source, list):
        named = (
            item.get("template")
            for item in source
            if isinstance(item, dict) and item.get("name") == "default"
        )
        source = next(named, None)
    try:
        source = path.read_text("utf-8-sig") if path.is_file() else source
        return ChatTemplate(source) if isinstance(source, str) else None
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        logger.warning(
            "Chats will be refused, because the model's chat template cannot be read: %s", error
        )
        return None
