"""Chooses the tool-call and reasoning parsers, from what a model's chat template writes."""

import logging
from typing import NamedTuple

from ..config.server_args import ServerArgs
from ..tokenizer.template import PROBED_CALL, ChatTemplate
from .parsers import harmony
from .parsers.answer_format import FORMATS
from .parsers.call_formats import ParsedCall
from .reasoning import CLOSE, OPEN

logger = logging.getLogger(__name__)

# The server lists the tools and writes the calls for a template that does neither.
LISTED_FORMAT = "qwen"
# These families' calls tell how they mark their reasoning.
_REASONING_OF_CALLS = {
    "deepseekv31": "deepseek-v3",
    "deepseekv32": "deepseek-v3",
    "deepseekv4": "deepseek-v4",
    "deepseekv41": "deepseek-v41",
    "glm45": "glm45",
    "glm47": "glm45",
    "kimi_k2": "kimi_k2",
}


class Parsers(NamedTuple):
    reasoning_parser: str | None
    tool_call_parser: str | None


def _written_format(template: ChatTemplate) -> str | None:
    text = template.call_and_result
    if harmony.CHANNEL in text:
        return harmony.HARMONY
    if not template.writes_calls:
        return LISTED_FORMAT
    call = ParsedCall(*PROBED_CALL)
    for name, calls in FORMATS.items():
        # Kimi's template prints a call's id in the place of its name.
        written = calls.first_tag if calls.is_numbered else calls.write([call])
        if written.removesuffix(calls.section_close) in text:
            return name
    return None


def _reasoning_style(template: ChatTemplate, calls: str | None) -> str | None:
    if calls == harmony.HARMONY:
        return calls
    prompt = template.generation_prompt.rstrip()
    if not (prompt.endswith((OPEN, CLOSE)) or CLOSE in template.source):
        return None
    if calls in _REASONING_OF_CALLS:
        return _REASONING_OF_CALLS[calls]
    always_thinks = prompt.endswith(OPEN) and not template.thinking_switches
    if "<｜Assistant｜>" in prompt:
        return "deepseek-r1" if always_thinks else "deepseek-v3"
    return "qwen3-thinking" if always_thinks else "qwen3"


def choose_parsers(args: ServerArgs, template: ChatTemplate | None) -> Parsers:
    """Return the parsers that the flags name, and for `auto`, those that suit the template."""
    given = (args.reasoning_parser, args.tool_call_parser)
    found = Parsers(None, None)
    if template and "auto" in given:
        calls = _written_format(template)
        found = Parsers(_reasoning_style(template, calls), calls)
        named = set(given) - {"auto", "none", None}
        if harmony.HARMONY in named:
            found = Parsers(harmony.HARMONY, harmony.HARMONY)
        elif calls == harmony.HARMONY and set(given) != {"auto"}:  # one parser reads both
            found = Parsers(None, None)
    names = (own if flag == "auto" else flag for flag, own in zip(given, found, strict=True))
    parsers = Parsers(*(None if name == "none" else name for name in names))
    if template:
        logger.info(
            "Chats are read with --reasoning-parser %s --tool-call-parser %s",
            *(name or "none" for name in parsers),
        )
    return parsers
