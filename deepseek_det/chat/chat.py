"""From messages to a prompt, by the model's template."""

import datetime
import logging
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..config.files import model_folder, read_json
from ..config.server_args import ServerArgs
from ..config.validation import Invalid, check_text
from ..errors import RequestError, StartupError
from ..generation.offload import is_small
from ..generation.protocol import OWN_NAMES, FieldNames
from ..tokenizer.template import FIXED_DATE, ChatTemplate, Turn
from ..tokenizer.template import read_template_file as read_template_file
from ..tokenizer.tokenizer import Tokenizer
from .conversation import Conversation
from .encodings.built_in import built_in_template
from .parsers import harmony
from .parsers.markers import Markers
from .parsers.notation import Notation
from .reasoning import CLOSE, OPEN
from .thinking import thinking_variables
from .tool_prompt import tools_for_template, with_tools
from .tools import NamedChoice, check_json

logger = logging.getLogger(__name__)

RESERVED = ("messages", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "unk_token")
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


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


class ChatPrompt(NamedTuple):
    text: str
    # Whether the answer starts as reasoning; None if the prompt leaves that to the model.
    in_reasoning: bool | None


def _without_tags(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_tags(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_tags(item) for key, item in value.items()}
    return value.replace(">", " ") if isinstance(value, str) else value


def _ends_in_reasoning(text: str) -> bool | None:
    text = text.rstrip()
    return text.endswith(OPEN) if text.endswith((OPEN, CLOSE)) else None


@dataclass(frozen=True)
class _Renderer:
    """The template with one request's variables."""

    template: ChatTemplate
    variables: Mapping[str, Any]
    now: datetime.datetime

    def _render(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        return self.template.render(turns, add_generation_prompt, self.variables, self.now)

    def closed(self, turns: list[Turn], add_generation_prompt: bool) -> ChatPrompt:
        text = self._render(turns, add_generation_prompt)
        if _ends_in_reasoning(text) is None:
            return ChatPrompt(text, None)
        # Only a tag that the template wrote counts.
        untagged = self._render(_without_tags(turns), add_generation_prompt)
        return ChatPrompt(text, _ends_in_reasoning(untagged))

    def _left_open(self, turns: list[Turn], content: str) -> str:
        """As in transformers: it ends with the last message's text, before whatever closes that."""
        mark = uuid.uuid4().hex
        last = turns[-1] | {"content": f"{content}{mark} "}
        text, found, rest = self._render([*turns[:-1], last], False).partition(mark)
        if not found:
            raise RequestError(
                "continue_final_message is set, but the chat template leaves the last message out"
            )
        return text if rest.startswith(" ") else text.rstrip()  # the template trims messages

    def continued(self, turns: list[Turn], content: str) -> ChatPrompt:
        """Templates write a message as history, with its reasoning cut or closed.

        So an answer with reasoning follows the generation prompt, as when the model wrote it.
        """
        if turns[-1]["role"] != "assistant" or len(turns) == 1:
            return ChatPrompt(self._left_open(turns, content), False)
        opening = self.closed(turns[:-1], True)
        opens_itself = content.lstrip().startswith(OPEN)
        if not (opening.in_reasoning or opens_itself or CLOSE in content):
            return ChatPrompt(self._left_open(turns, content), False)
        head = opening.text
        reasoning = turns[-1].get("reasoning_content")
        if opening.in_reasoning and opens_itself:
            head = head.rstrip().removesuffix(OPEN)
        elif opening.in_reasoning and isinstance(reasoning, str) and CLOSE not in content:
            content = reasoning + (CLOSE + content if content else "")
        return ChatPrompt(head + content, CLOSE not in content)


def _check_tools(body: Conversation, notation: Notation, longest_text: int) -> None:
    if body.offered_tools and not notation.reads_calls:
        raise RequestError("tools need a server started with --tool-call-parser")
    check_json([tool.function.given for tool in body.tools], "tools", longest_text)
    known = set()
    for index, tool in enumerate(body.tools):
        if tool.function.name in known:
            rule = "has the name of an earlier tool"
            raise OWN_NAMES.refuse(f"tools[{index}]", rule, tool.function.name)
        known.add(tool.function.name)
    if body.tool_choice == "required" and not known:
        raise OWN_NAMES.refuse("tool_choice", "needs tools", body.tool_choice)
    if isinstance(body.tool_choice, NamedChoice) and body.tool_choice.function.name not in known:
        rule = "must name one of the tools"
        raise OWN_NAMES.refuse("tool_choice", rule, body.tool_choice.function.name)


class Chat:
    def __init__(
        self, tokenizer: Tokenizer | None, args: ServerArgs, template: ChatTemplate | None = None
    ) -> None:
        self._deterministic = args.enable_deterministic_inference
        self.template = template or (tokenizer.template if tokenizer else None)
        if tokenizer and self.template is None:
            self.template = built_in_template(args, tokenizer.folder)
        self._named_tokens = tokenizer.named_tokens if tokenizer else {}
        self.defaults: dict[str, Any] = {}
        if tokenizer and args.sampling_defaults == "model":
            self.defaults = model_defaults(model_folder(args.model_path, args.revision))
        self.notation = Notation(tokenizer, args.reasoning_parser, args.tool_call_parser)
        if not self.notation.is_harmony and Markers(tokenizer, [harmony.CHANNEL]).ids:
            logger.warning("Without --reasoning-parser gpt-oss, reasoning runs into the answer")
        if args.tool_call_parser and self.template and not self.template.shows_tools:
            logger.info("The chat template leaves tools out, so the system message will list them")

    def _renderer(self, body: Conversation, names: FieldNames) -> _Renderer:
        if self.template is None:
            raise RequestError(
                "messages need a chat template, and this model has none; see --chat-template"
            )
        variables = body.chat_template_kwargs
        reserved = [*RESERVED, "tools"] if body.offered_tools else RESERVED
        if name := min(variables.keys() & reserved, default=None):
            path = f"chat_template_kwargs.{name}"
            raise OWN_NAMES.refuse(path, "is set by the server", variables[name])
        variables = variables | thinking_variables(body, self.template, self.notation, names)
        if body.offered_tools and self.notation.is_harmony and not self.template.shows_tools:
            raise RequestError("tools need gpt-oss's own chat template, or one that lists them")
        if body.offered_tools:
            variables["tools"] = tools_for_template(body.offered_tools, self.template)
        now = FIXED_DATE if self._deterministic else datetime.datetime.now()
        return _Renderer(self.template, {**self._named_tokens, **variables}, now)

    def prompt(
        self, body: Conversation, longest_text: int, names: FieldNames = OWN_NAMES
    ) -> ChatPrompt:
        notation = self.notation
        _check_tools(body, notation, longest_text)
        renderer = self._renderer(body, names)
        if body.continue_final_message and body.add_generation_prompt:
            rule = "cannot be true with continue_final_message"
            raise OWN_NAMES.refuse("add_generation_prompt", rule, True)
        length = sum(len(part) for message in body.messages for part in message.content or ())
        if length > longest_text:
            raise names.refuse("messages", f"may have at most {longest_text} characters", length)
        calls = [call for message in body.messages for call in message.tool_calls]
        if not is_small(calls, longest_text, 1):
            rule = f"may have at most {longest_text} characters of tool calls"
            raise RequestError(f"{names.of('messages')} {rule}")
        turns = [
            message.for_template(renderer.template, names.of(f"messages[{index}]"))
            for index, message in enumerate(body.messages)
        ]
        if notation.is_harmony:
            turns = [harmony.with_analysis(turn) for turn in turns]
        elif notation.calls:
            turns = with_tools(turns, body.offered_tools, renderer.template, notation.calls)
        if body.continue_final_message:
            prompt = renderer.continued(turns, body.messages[-1].joined)
        else:
            prompt = renderer.closed(turns, body.add_generation_prompt is not False)
        try:
            check_text(prompt.text, longest_text)
        except Invalid as error:
            raise names.refuse("messages", str(error), prompt.text) from None
        return prompt
