"""How each family writes a tool call. One layout serves the parser, the prompt and the grammar."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from .markers import TAG, Markers

NAME = "NAME"
NUMBER = "NUMBER"
ARGUMENTS = "ARGUMENTS"
NAMESPACE_END = "::"  # as DeepSeek's models write it
TOOL_NAME = rf"[A-Za-z0-9_.\-]+(?:{NAMESPACE_END}[A-Za-z0-9_.\-]+)?"

_SLOTS = {
    NAME: f"(?P<name>{TOOL_NAME})",
    NUMBER: r"(?P<number>[0-9]{1,9})",
    ARGUMENTS: r"(?P<arguments>\{.*\})",
}
_PIECE = re.compile(f"({TAG.pattern}|{'|'.join(_SLOTS)})")


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # a JSON object as the model wrote it, or the start of a long one
    number: int | None = None  # Kimi counts a conversation's calls


def pieces(layout: str) -> list[str]:
    """Split a layout into its tags, its slots and the texts between them."""
    return [piece for piece in _PIECE.split(layout) if piece]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(name)


def is_json(source: str) -> bool:
    try:
        json.loads(source, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return False
    return True


def json_object(source: str) -> dict[str, object] | None:
    try:
        value = json.loads(source, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def as_object(arguments: object) -> dict[str, object]:
    """Return a call's arguments as an object. Malformed ones become one argument, as in DSML."""
    value = json_object(arguments or "{}") if isinstance(arguments, str) else arguments
    return value if isinstance(value, dict) else {"arguments": arguments}


class ObjectEnd:
    """Finds the end of a JSON object that arrives in pieces."""

    def __init__(self) -> None:
        self.is_reached = False
        self._depth = 0
        self._in_string = False
        self._is_escaped = False

    def inside(self, piece: str) -> str:
        """Return the start of the piece that still belongs to the object."""
        for index, character in enumerate(piece):
            if self.is_reached:
                return piece[:index]
            if self._is_escaped:
                self._is_escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._is_escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
                self.is_reached = not self._depth
        return piece


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    section_open: str = ""
    open: str
    body: str
    close: str = ""  # without one, the call runs to the end of the answer
    section_close: str = ""
    separator: str = ""  # between calls
    lead: str = ""  # that the template puts between a text and the first call
    open_is_optional: bool = False  # at the start of an answer

    @property
    def first_tag(self) -> str:
        return self.section_open or self.open

    @property
    def before_name(self) -> str:
        """The text from the first tag up to the name of the first call."""
        return self.write([ParsedCall(NAME, "{}", 0)]).partition(NAME)[0]

    @property
    def tags(self) -> list[str]:
        parts = (self.section_open, self.open, self.body, self.close, self.section_close)
        return TAG.findall("".join(parts))

    @property
    def is_numbered(self) -> bool:
        return NUMBER in self.body

    def write(self, calls: Sequence[ParsedCall]) -> str:
        written = []
        for call in calls:
            slots = {NAME: call.name, NUMBER: str(call.number), ARGUMENTS: call.arguments}
            body = "".join(slots.get(piece, piece) for piece in pieces(self.body))
            written.append(("" if self.open_is_optional else self.open) + body + self.close)
        return self.section_open + self.separator.join(written) + self.section_close

    def _pattern(self, layout: str, markers: Markers) -> str:
        """White space may differ from the layout's."""
        words = [word for piece in pieces(layout) for word in piece.split()]
        return r"\s*".join(_SLOTS.get(word) or re.escape(markers.sign(word)) for word in words)

    def head(self, markers: Markers) -> re.Pattern[str]:
        """Return the pattern of what stands between `open` and the arguments."""
        layout = self.body.partition(ARGUMENTS)[0]
        return re.compile(rf"\s*{self._pattern(layout, markers)}\s*(?=\{{)")

    def is_tail(self, text: str) -> bool:
        """Return whether the text is what belongs between the arguments and `close`."""
        return text.split() == self.body.partition(ARGUMENTS)[2].split()

    def read(self, body: str, markers: Markers) -> ParsedCall | None:
        """Parse the text between `open` and `close`."""
        if match := re.fullmatch(self._pattern(self.body, markers), body.strip(), re.DOTALL):
            arguments = markers.spelled(match["arguments"])
            if json_object(arguments) is not None:
                number = int(match["number"]) if self.is_numbered else None
                return ParsedCall(match["name"], arguments, number)
        return _read_object(markers.spelled(body)) if self.body.lstrip()[0] == "{" else None


def _read_object(source: str) -> ParsedCall | None:
    """Parse a call that is one JSON object: keys in any order, `arguments` or `parameters`."""
    members = json_object(source) or {}
    name = members.get("name")
    arguments = members.get("arguments", members.get("parameters"))
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return None
    try:
        written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        written.encode()
    except ValueError:  # a number too large for a float, or a lone surrogate
        return None
    return ParsedCall(name, written)


_QWEN = CallFormat(
    open="<tool_call>",
    body='\n{"name": "NAME", "arguments": ARGUMENTS}\n',
    close="</tool_call>",
    separator="\n",
    lead="\n",
)
# gpt-oss's calls are messages of their own; see harmony.py. The rest are in elements.py.
CALL_FORMATS = {
    "deepseekv3": CallFormat(
        section_open="<｜tool▁calls▁begin｜>",
        open="<｜tool▁call▁begin｜>",
        body="function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```",
        close="<｜tool▁call▁end｜>",
        section_close="<｜tool▁calls▁end｜>",
        separator="\n",
    ),
    "deepseekv31": CallFormat(
        section_open="<｜tool▁calls▁begin｜>",
        open="<｜tool▁call▁begin｜>",
        body="NAME<｜tool▁sep｜>ARGUMENTS",
        close="<｜tool▁call▁end｜>",
        section_close="<｜tool▁calls▁end｜>",
    ),
    "kimi_k2": CallFormat(
        section_open="<|tool_calls_section_begin|>",
        open="<|tool_call_begin|>",
        body="functions.NAME:NUMBER<|tool_call_argument_begin|>ARGUMENTS",
        close="<|tool_call_end|>",
        section_close="<|tool_calls_section_end|>",
    ),
    "llama3": CallFormat(
        open="<|python_tag|>",
        body='{"name": "NAME", "parameters": ARGUMENTS}',
        open_is_optional=True,
    ),
    "qwen": _QWEN,
    "qwen25": _QWEN,
}
