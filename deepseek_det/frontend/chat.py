"""From messages to a prompt, by the model's Jinja template, which runs in a sandbox."""

import datetime
import json
import logging
import re
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import Field, PlainValidator, TypeAdapter, model_validator
from pydantic.json_schema import SkipJsonSchema

from ..config.files import model_folder, read_json
from ..config.server_args import ServerArgs
from ..config.validation import Document, Invalid, check_text, text
from ..errors import RequestError, StartupError
from . import limits
from .protocol import OWN_NAMES, Body, listing
from .tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
RESERVED = ("messages", "add_generation_prompt", *SPECIAL_TOKENS)
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# A template that reads the clock would change its answers every day.
FIXED_DATE = datetime.datetime(2025, 1, 1)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    # A `generation` block only marks tokens for a trainer.
    return environment.from_string(
        re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
    )


def read_template_file(path: str) -> jinja2.Template:
    try:
        if not (source := Path(path).expanduser().read_text("utf-8-sig")).strip():
            raise StartupError(f"--chat-template {path} is empty")
        return _compile(source)
    except OSError as error:
        raise StartupError(
            f"--chat-template {path}: {error.strerror}; give the path of a Jinja file"
        ) from error
    except (UnicodeError, jinja2.TemplateError) as error:
        raise StartupError(f"--chat-template {path} is not a Jinja template: {error}") from error


def _own_template(tokenizer: Tokenizer) -> jinja2.Template | None:
    """A broken one costs the model its chats, not the whole server."""
    path = tokenizer.folder / "chat_template.jinja"
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):
        named = (
            item.get("template")
            for item in source
            if isinstance(item, dict) and item.get("name") == "default"
        )
        source = next(named, None)
    try:
        source = path.read_text("utf-8-sig") if path.is_file() else source
        return _compile(source) if isinstance(source, str) else None
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        logger.warning(
            "Chats will be refused, because the model's chat template cannot be read: %s", error
        )
        return None


def model_defaults(folder: Path) -> dict[str, Any]:
    """The sampling settings that the model's makers recommend."""
    config = read_json(path := folder / "generation_config.json", optional=True)
    defaults = {key: config[key] for key in MODEL_DEFAULTS if config.get(key) is not None}
    for key, value in defaults.items():
        # Or every chat would be refused for a field that it never sent.
        if type(value) not in (int, float):
            raise StartupError(
                f"{path}: {key} must be a number, not {value!r}; "
                "--sampling-defaults openai ignores it"
            )
    # transformers' way to say "off".
    return defaults | {"top_k": -1} if defaults.get("top_k") == 0 else defaults


class _TextPart(Document):
    type: Literal["text"]
    text: Annotated[str, text()]


_PARTS = TypeAdapter(list[_TextPart])


def _joined(content: object) -> str:
    if not isinstance(content, list):
        return check_text(content)
    return "".join(part.text for part in _PARTS.validate_python(content))


class Message(Document):
    meaningful_nulls = ("content",)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | None, PlainValidator(_joined, json_schema_input_type=str | list[_TextPart])
    ] = None
    given: SkipJsonSchema[Any] = None  # every key that is not null, for the template

    @model_validator(mode="before")
    @classmethod
    def _keep_other_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        given = {key: value for key, value in values.items() if value is not None}
        if given.get("role") != "assistant":
            absent: dict[str, Any] = {"content": None}  # which is refused
        else:
            absent = {} if given.get("tool_calls") else {"content": ""}
        return absent | given | {"given": given}

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role  # templates drop unknown roles
        return self.given | {"role": role, "content": self.content}


class Conversation(Body):
    """The fields of a chat that make its prompt."""

    messages: Annotated[
        list[Message], Field(fail_fast=True), listing("messages", 1, limits.MESSAGES)
    ]
    chat_template_kwargs: dict[Any, Any] = Field(default_factory=dict)
    continue_final_message: bool = False


class ChatPrompt(NamedTuple):
    text: str
    token_ids: list[int]


class Chat:
    def __init__(
        self, tokenizer: Tokenizer | None, args: ServerArgs, template: jinja2.Template | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._deterministic = args.enable_deterministic_inference
        self._template = template or (_own_template(tokenizer) if tokenizer else None)
        self.defaults: dict[str, Any] = {}
        if tokenizer and args.sampling_defaults == "model":
            self.defaults = model_defaults(model_folder(args.model_path, args.revision))

    def prompt(self, body: Conversation, longest_text: int) -> ChatPrompt:
        tokenizer = self._tokenizer
        if tokenizer is None:
            raise RequestError("messages need a tokenizer, and --skip-tokenizer-init is set")
        variables = body.chat_template_kwargs
        if name := min(variables.keys() & RESERVED, default=None):
            path = f"chat_template_kwargs.{name}"
            raise OWN_NAMES.refuse(path, "is set by the server", variables[name])
        special = {
            name: token for name in SPECIAL_TOKENS if (token := tokenizer.special_token(name))
        }
        messages = [message.for_template() for message in body.messages]
        continued = body.continue_final_message
        mark = uuid.uuid4().hex
        if continued:  # the prompt ends at the mark, before whatever closes a message
            messages[-1]["content"] = (messages[-1]["content"] or "") + mark
        own = {"messages": messages, "add_generation_prompt": not continued}
        rendered, found, _ = self._render(variables | special | own).partition(mark)
        if continued and not found:
            raise RequestError(
                "continue_final_message is set, but the chat template leaves the last message out"
            )
        try:
            check_text(rendered, longest_text)
        except Invalid as error:
            raise OWN_NAMES.refuse("messages", str(error), rendered) from None
        return ChatPrompt(rendered, tokenizer.encode(rendered, add_special_tokens=False))

    def _render(self, variables: Mapping[str, Any]) -> str:
        if self._template is None:
            raise RequestError(
                "messages need a chat template, and this model has none; see --chat-template"
            )
        now = FIXED_DATE if self._deterministic else datetime.datetime.now()
        try:
            return self._template.render(
                {"tools": None, "documents": None, "strftime_now": now.strftime, **variables}
            )
        # A template is a program, and may fail in any way on what it is given.
        except Exception as error:
            raise RequestError(
                f"the chat template refused messages: {ascii(str(error))[1:-1][:500]}"
            ) from None
