"""The tools of /v1/responses. The model is shown each one that the client runs as a function."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from ...chat.parsers.call_formats import NAMESPACE_END
from ...chat.tools import GRAMMAR_KEY, Function, ToolName
from ...config.validation import Document, one_of_types
from ...generation.protocol import Body, GrammarText, Text
from ...generation.schemas import Schema
from .chat_fields import TOOL_LIST

SEARCH = "tool_search"  # the name of its function too
INPUT = "input"  # the one argument of a custom tool's function
# OpenAI runs the tools whose types start so. The model is not shown them.
HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}{NAMESPACE_END}{name}" if namespace else name


class ClientTool(NamedTuple):
    """A tool that the client runs. Its calls go back in the form in which it was offered."""

    kind: Literal["function", "custom", "tool_search"]
    function: Function


class FunctionTool(Function):
    labels = ["defer_loading", "output_schema"]

    type: Literal["function"]

    def client_tools(self) -> Iterator[ClientTool]:
        yield ClientTool("function", self)


class CustomFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: GrammarText = ""


class CustomTool(Body):
    labels = ["defer_loading"]

    type: Literal["custom"]
    name: ToolName
    description: Text = ""
    format: CustomFormat = Field(default_factory=CustomFormat)

    def client_tools(self) -> Iterator[ClientTool]:
        text: Schema = {"type": "string", "description": "The tool's whole input, as raw text."}
        if self.format.type == "grammar":
            text[GRAMMAR_KEY] = self.format.model_dump(include={"syntax", "definition"})
        parameters = {
            "type": "object",
            "properties": {INPUT: text},
            "required": [INPUT],
            "additionalProperties": False,
        }
        keys = {"name": self.name, "description": self.description, "parameters": parameters}
        yield ClientTool("custom", Function.read(keys | {"strict": GRAMMAR_KEY in text or None}))


_NamedTool: Any = one_of_types(function=FunctionTool, custom=CustomTool)


class Namespace(Body):
    type: Literal["namespace"]
    name: ToolName
    description: Text = ""
    tools: Annotated[list[_NamedTool], Field(fail_fast=True), TOOL_LIST]

    def client_tools(self) -> Iterator[ClientTool]:
        for tool in self.tools:
            for kind, function in tool.client_tools():
                description = "\n".join(filter(None, [self.description, function.description]))
                keys = {"name": qualified(self.name, function.name), "description": description}
                yield ClientTool(kind, Function.read(function.given | keys))


class ToolSearch(Body):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: Text = ""
    parameters: Schema | None = None

    def client_tools(self) -> Iterator[ClientTool]:
        if self.execution == "client":
            keys = {"name": SEARCH, "description": self.description, "parameters": self.parameters}
            yield ClientTool("tool_search", Function.read(keys))


class HostedTool(Document):
    type: Literal["hosted"]

    def client_tools(self) -> Iterator[ClientTool]:
        return iter(())


def _hosted_as_one(tool: object) -> object:
    is_hosted = isinstance(tool, Mapping) and str(tool.get("type")).startswith(HOSTED)
    return {"type": "hosted"} if is_hosted else tool


_AnyTool: Any = one_of_types(
    function=FunctionTool,
    custom=CustomTool,
    namespace=Namespace,
    tool_search=ToolSearch,
    hosted=HostedTool,
)
Tools: Any = Annotated[
    list[Annotated[_AnyTool, BeforeValidator(_hosted_as_one)]], Field(fail_fast=True), TOOL_LIST
]

_INPUT_START = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_HIGH = "[dD][89abAB][0-9a-fA-F]{2}"  # the first of two escapes that make one character
_WHOLE_CHARACTERS = re.compile(
    rf'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?:{_HIGH}\\u|(?!{_HIGH}))[0-9a-fA-F]{{4}})*+'
)


class CustomInput:
    """Decodes a custom tool's input from its function's arguments, as they arrive."""

    def __init__(self, start: str) -> None:
        """`start` is the call's first piece. If it has no input, the arguments are the input."""
        opening = _INPUT_START.match(start)
        self._to_skip = opening.end() if opening else None
        self._undecoded = ""

    def read(self, piece: str) -> str:
        if self._to_skip is None:
            return piece
        text = self._undecoded + piece[self._to_skip :]
        self._to_skip = 0
        end = whole.end() if (whole := _WHOLE_CHARACTERS.match(text)) else 0
        self._undecoded = text[end : end + len(r"\ud83d\ude42")]  # more follows only its end
        decoded: str = json.loads(f'"{text[:end]}"', strict=False)
        return decoded.encode(errors="replace").decode()
