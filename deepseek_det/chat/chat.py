"""Makes a conversation's prompt with the model's template."""

import datetime
import logging
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..config.files import model_folder, read_json
from ..config.server_args import ServerArgs
from ..config.validation import Invalid, check_text
from ..errors import RequestError
from ..generation.builder import too_many_characters
from ..generation.offload import size_of
from ..generation.protocol import refusal, sampling_defaults
from ..tokenizer.template import FIXED_DATE, ChatTemplate, Turn
from ..tokenizer.tokenizer import NO_MATCH, Tokenizer
from .conversation import PART_SEPARATOR, Conversation
from .detection import choose_parsers
from .encodings.built_in import built_in_template
from .parsers import harmony
from .parsers.answer_format import AnswerFormat
from .parsers.markers import Markers
from .quoting import Quoter
from .reasoning import CLOSE, OPEN
from .thinking import thinking_variables, thinks_unasked
from .tools import check_json
from .turns import as_turns, tools_for_template

logger = logging.getLogger(__name__)

RESERVED = ("messages", "add_generation_prompt", "bos_token", "eos_token", "pad_token", "unk_token")
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def model_defaults(folder: Path) -> dict[str, Any]:
    """Return the sampling settings that the model's makers recommend."""
    config = read_json(path := folder / "generation_config.json", optional=True)
    defaults = {key: config[key] for key in MODEL_DEFAULTS if config.get(key) is not None}
    return sampling_defaults(defaults, f"{path}, which --sampling-defaults openai ignores")


class ChatPrompt(NamedTuple):
    text: str
    # Whether the answer starts as reasoning; None if the prompt leaves that to the model.
    in_reasoning: bool | None
    quoted: Sequence[int] = ()  # where a control token's spelling is only text


def _without_tags(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_tags(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_tags(item) for key, item in value.items()}
    return value.replace(">", " ") if isinstance(value, str) else value


def _may_write_tag(value: Any) -> bool:
    """Return whether a text in the value holds a thinking tag, or could complete one."""
    if isinstance(value, list | dict):
        return any(map(_may_write_tag, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str) or ">" not in value:
        return False
    return OPEN[1:] in value or OPEN.endswith(value.strip())


def _ends_in_reasoning(text: str) -> bool | None:
    text = text.rstrip()
    return text.endswith(OPEN) if text.endswith((OPEN, CLOSE)) else None


@dataclass(frozen=True)
class _BoundTemplate:
    """Renders the template with one request's variables."""

    template: ChatTemplate
    variables: Mapping[str, Any]
    now: datetime.datetime

    def _render(self, turns: list[Turn], add_generation_prompt: bool) -> str:
        return self.template.render(turns, add_generation_prompt, self.variables, self.now)

    def for_new_answer(self, turns: list[Turn], add_generation_prompt: bool) -> ChatPrompt:
        text = self._render(turns, add_generation_prompt)
        in_reasoning = _ends_in_reasoning(text)
        if in_reasoning is None or not _may_write_tag(turns):
            return ChatPrompt(text, in_reasoning)
        # Only a tag that the template wrote counts.
        untagged = self._render(_without_tags(turns), add_generation_prompt)
        return ChatPrompt(text, _ends_in_reasoning(untagged))

    def _left_open(self, turns: list[Turn], content: str) -> str:
        """Render a prompt that ends with the last message's text, as transformers does."""
        mark = uuid.uuid4().hex
        last = turns[-1] | {"content": f"{content}{mark} "}
        text, found, rest = self._render([*turns[:-1], last], False).partition(mark)
        if not found:
            raise RequestError(
                "continue_final_message is set, but the chat template leaves the last message out"
            )
        return text if rest.startswith(" ") else text.rstrip()  # the template trims messages

    def for_continuation(self, turns: list[Turn], content: str) -> ChatPrompt:
        """Render a prompt from which the model goes on with the last message.

        Templates write a message as history, with its reasoning cut or closed. So an answer that
        has reasoning is put after the generation prompt, as when the model wrote it.
        """
        if turns[-1]["role"] != "assistant" or len(turns) == 1:
            return ChatPrompt(self._left_open(turns, content), False)
        opening = self.for_new_answer(turns[:-1], True)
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


def _check_tools(
    conversation: Conversation, answer_format: AnswerFormat, longest_text: int
) -> None:
    if conversation.offered_tools and not answer_format.reads_calls:
        raise RequestError("tools need a parser for this model's calls; see --tool-call-parser")
    check_json([tool.given for tool in conversation.tools], "tools", longest_text)
    known = set()
    for index, tool in enumerate(conversation.tools):
        if tool.name in known:
            raise refusal(f"tools[{index}]", "has the name of an earlier tool", tool.name)
        known.add(tool.name)
    if conversation.named_tool and conversation.named_tool not in known:
        raise refusal("tool_choice", "must name one of the tools", conversation.named_tool)
    if conversation.tool_mode == "required" and not known:
        raise refusal("tool_choice", "needs tools", "required")


def _check_messages(conversation: Conversation, longest_text: int) -> None:
    field = conversation.messages_field
    messages = conversation.messages
    if not messages:
        raise RequestError(f"{field} has no message")
    length = sum(len(text) for message in messages for text in message.texts or ())
    if length > longest_text:
        raise too_many_characters(field, longest_text, length)
    if (
        size_of([message.calls for message in messages if message.calls], longest_text)
        > longest_text
    ):
        raise RequestError(f"{field} may have at most {longest_text} characters of tool calls")


class Chat:
    """Turns a conversation into a prompt, and knows the format of the model's answers."""

    def __init__(
        self, tokenizer: Tokenizer | None, args: ServerArgs, template: ChatTemplate | None = None
    ) -> None:
        self._deterministic = args.enable_deterministic_inference
        self.template = template or (tokenizer.template if tokenizer else None)
        if tokenizer and self.template is None:
            self.template = built_in_template(args, tokenizer.folder)
        self._named_tokens = tokenizer.named_tokens if tokenizer else {}
        self._control_tokens = tokenizer.control_tokens if tokenizer else NO_MATCH
        self.defaults: dict[str, Any] = {}
        if tokenizer and args.sampling_defaults == "model":
            self.defaults = model_defaults(model_folder(args.model_path, args.revision))
        self.parsers = choose_parsers(args, self.template)
        self.answer_format = AnswerFormat(tokenizer, *self.parsers)
        if not self.answer_format.is_harmony and Markers(tokenizer, [harmony.CHANNEL]).ids:
            logger.warning("Without --reasoning-parser gpt-oss, reasoning runs into the answer")
        if self.parsers.tool_call_parser and self.template and not self.template.shows_tools:
            logger.info("The chat template leaves tools out, so the system message will list them")

    @property
    def can_think(self) -> bool:
        if self.template is None:
            return False
        has_switch = bool(self.template.thinking_switches)
        return has_switch or thinks_unasked(self.template, self.answer_format)

    def _bound_template(self, conversation: Conversation, quoter: Quoter) -> _BoundTemplate:
        template = self.template
        if template is None:
            raise RequestError(
                f"{conversation.messages_field} needs a chat template, and this model has none; "
                "see --chat-template"
            )
        tools = conversation.offered_tools
        variables = dict(conversation.template_variables)
        reserved = [*RESERVED, "tools"] if tools else RESERVED
        if name := min(variables.keys() & reserved, default=None):
            raise refusal(f"chat_template_kwargs.{name}", "is set by the server", variables[name])
        variables |= thinking_variables(conversation, template, self.answer_format)
        if tools and self.answer_format.is_harmony and not template.shows_tools:
            raise RequestError("tools need gpt-oss's own chat template, or one that lists them")
        if tools:
            variables["tools"] = quoter.value(tools_for_template(tools, template))
        now = FIXED_DATE if self._deterministic else datetime.datetime.now()
        return _BoundTemplate(template, self._named_tokens | variables, now)

    def prompt(self, conversation: Conversation, longest_text: int) -> ChatPrompt:
        answer_format = self.answer_format
        field = conversation.messages_field
        _check_tools(conversation, answer_format, longest_text)
        _check_messages(conversation, longest_text)
        quoter = Quoter(self._control_tokens)
        bound = self._bound_template(conversation, quoter)
        if conversation.continue_final_message and conversation.add_generation_prompt:
            raise refusal(
                "add_generation_prompt", "cannot be true with continue_final_message", True
            )
        turns = as_turns(conversation, bound.template, answer_format, quoter)
        if conversation.continue_final_message:
            content = turns[-1]["content"]  # which may have gained text that the template drops
            if isinstance(content, list):
                content = PART_SEPARATOR.join(part["text"] for part in content)
            prompt = bound.for_continuation(turns, content or "")
        else:
            prompt = bound.for_new_answer(turns, conversation.add_generation_prompt is not False)
        text, quoted = quoter.unmarked(prompt.text)
        if len(text) > longest_text:
            raise too_many_characters(field, longest_text, text)
        try:
            check_text(text)
        except Invalid as error:
            raise refusal(field, str(error), text) from None
        return ChatPrompt(text, prompt.in_reasoning, quoted)
