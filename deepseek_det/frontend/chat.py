"""From messages to a prompt, by the model's Jinja template, which runs in a sandbox."""

import datetime
import json
import logging
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import RequestError, StartupError
from ..files import model_folder, read_json
from ..server_args import ServerArgs
from . import limits
from .tokenizer import Tokenizer
from .values import Values

logger = logging.getLogger(__name__)

ROLES = ("system", "developer", "user", "assistant", "tool")
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
RESERVED = ("messages", "add_generation_prompt", *SPECIAL_TOKENS)
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
FIXED_DATE = datetime.datetime(2025, 1, 1)  # a template that reads the clock would change its answers every day


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"], environment.globals["raise_exception"] = _to_json, _raise
    # A `generation` block only marks tokens for a trainer.
    return environment.from_string(re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source))


def read_template_file(path: str) -> jinja2.Template:
    try:
        if not (source := Path(path).expanduser().read_text("utf-8-sig")).strip():
            raise StartupError(f"--chat-template {path} is empty")
        return _compile(source)
    except OSError as error:
        raise StartupError(f"--chat-template {path}: {error.strerror}; give the path of a Jinja file") from error
    except (UnicodeError, jinja2.TemplateError) as error:
        raise StartupError(f"--chat-template {path} is not a Jinja template: {error}") from error


def _own_template(tokenizer: Tokenizer) -> jinja2.Template | None:
    """A broken one costs the model its chats, not the whole server."""
    path, source = tokenizer.folder / "chat_template.jinja", tokenizer.config.get("chat_template")
    if isinstance(source, list):
        named = (item.get("template") for item in source if isinstance(item, dict) and item.get("name") == "default")
        source = next(named, None)
    try:
        source = path.read_text("utf-8-sig") if path.is_file() else source
        return _compile(source) if isinstance(source, str) else None
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        logger.warning("Chats will be refused, because the model's chat template cannot be read: %s", error)
        return None


def model_defaults(folder: Path) -> dict[str, Any]:
    """The sampling settings that the model's makers recommend."""
    config = read_json(path := folder / "generation_config.json", optional=True)
    defaults = {key: config[key] for key in MODEL_DEFAULTS if config.get(key) is not None}
    for key, value in defaults.items():
        if type(value) not in (int, float):  # or every chat would be refused for a field that it never sent
            raise StartupError(f"{path}: {key} must be a number, not {value!r}; --sampling-defaults openai ignores it")
    return defaults | {"top_k": -1} if defaults.get("top_k") == 0 else defaults  # transformers' way to say "off"


def _content(message: Values) -> str | None:
    content = message.get("content")
    if content is None and message.get("role") == "assistant":
        return None if message.get("tool_calls") else ""
    if not isinstance(content, list):
        return message.text("content")
    parts = [message.holding(f"content[{i}]", part).section(f"content[{i}]") for i, part in enumerate(content)]
    return "".join(part.text("text") for part in parts if part.choice("type", ["text"]))


def _messages(body: Values) -> list[dict[str, Any]]:
    listed = body.get("messages")
    if not isinstance(listed, list) or not 1 <= len(listed) <= limits.MESSAGES:
        raise body.refuse("messages", f"must be a list of 1 to {limits.MESSAGES} messages")
    messages = []
    for index, item in enumerate(listed):
        message = body.holding(f"messages[{index}]", item).section(f"messages[{index}]")
        role = message.choice("role", ROLES).replace("developer", "system")  # templates drop roles they do not know
        given = {key: value for key, value in message.items.items() if value is not None}
        messages.append(given | {"role": role, "content": _content(message)})
    return messages


class Chat:
    def __init__(self, tokenizer: Tokenizer | None, args: ServerArgs, template: jinja2.Template | None = None) -> None:
        self._tokenizer, self._deterministic = tokenizer, args.enable_deterministic_inference
        self._template = template or (_own_template(tokenizer) if tokenizer else None)
        self.defaults: dict[str, Any] = {}
        if tokenizer and args.sampling_defaults == "model":
            self.defaults = model_defaults(model_folder(args.model_path, args.revision))

    def prompt(self, body: Values, longest_text: int) -> tuple[str, list[int]]:
        """The text and the ids for a body's `messages`, `chat_template_kwargs` and `continue_final_message`."""
        if self._tokenizer is None:
            raise RequestError("messages need a tokenizer, and --skip-tokenizer-init is set")
        messages, variables = _messages(body), body.section("chat_template_kwargs")
        if reserved := variables.items.keys() & RESERVED:
            raise variables.refuse(min(reserved), "is set by the server")
        special = {name: token for name in SPECIAL_TOKENS if (token := self._tokenizer.special_token(name))}
        continued, mark = body.flag("continue_final_message"), uuid.uuid4().hex
        if continued:  # the prompt ends at the mark, before whatever the template closes a message with
            messages[-1]["content"] = (messages[-1]["content"] or "") + mark
        given = {**variables.items, **special, "messages": messages, "add_generation_prompt": not continued}
        text, found, _ = self._render(given).partition(mark)
        if continued and not found:
            raise RequestError("continue_final_message is set, but the chat template leaves the last message out")
        text = body.holding("messages", text).text("messages", longest_text)
        return text, self._tokenizer.encode(text, add_special_tokens=False)

    def _render(self, variables: Mapping[str, Any]) -> str:
        if self._template is None:
            raise RequestError("messages need a chat template, and this model has none; see --chat-template")
        now = FIXED_DATE if self._deterministic else datetime.datetime.now()
        try:
            return self._template.render({"tools": None, "documents": None, "strftime_now": now.strftime, **variables})
        except Exception as error:  # a template is a program, and may fail in any way on what it is given
            raise RequestError(f"the chat template refused messages: {ascii(str(error))[1:-1][:500]}") from None
