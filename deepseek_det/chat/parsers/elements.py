"""The formats in which each argument of a call is an element: DSML, GLM's and Qwen3-Coder's.

An element holds a string as it is, and any other value as JSON. DSML says which of the two it is.
In the other formats, the tool's schema decides.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .call_formats import CallFormat, ParsedCall, as_object
from .markers import TAG

MARK = "｜DSML｜"  # one token, within every tag of DSML


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class ElementFormat(CallFormat):
    """A call is `open`, the name, `name_end`, the elements and `close`, with a `gap` between."""

    parser: str  # its name as --tool-call-parser
    body: str = ""
    name_end: str = ""
    key_open: str
    string_open: str  # follows the key
    json_open: str = ""  # takes its place before JSON, if the format tells the two apart
    value_close: str
    gap: str = "\n"
    no_arguments: str = ""  # stands in the place of the elements if there are none
    mark: str = ""  # a token that only tags may hold

    @property
    def tags(self) -> list[str]:
        parts = (self.open, self.key_open, self.string_open, self.value_close, self.close)
        return [self.mark] if self.mark else TAG.findall(" ".join(parts))

    def _element(self, key: str, value: object) -> str:
        if isinstance(value, str):
            return self.key_open + key + self.string_open + value + self.value_close
        opening = self.json_open or self.string_open
        return self.key_open + key + opening + as_json(value) + self.value_close

    def invocation(self, name: str, arguments: Mapping[str, object]) -> str:
        elements = "".join(self.gap + self._element(*member) for member in arguments.items())
        head = self.open + name + self.name_end
        return head + (elements or self.no_arguments) + self.gap + self.close

    def section(self, invocations: Sequence[str]) -> str:
        parts = [self.section_open, *invocations, self.section_close]
        return self.separator.join(filter(None, parts))

    def write(self, calls: Sequence[ParsedCall]) -> str:
        return self.section([self.invocation(c.name, as_object(c.arguments)) for c in calls])


def _dsml(parser: str, section: str, mark: str = MARK) -> ElementFormat:
    return ElementFormat(
        parser=parser,
        section_open=f"<{mark}{section}>",
        open=f'<{mark}invoke name="',
        name_end='">',
        key_open=f'<{mark}parameter name="',
        string_open='" string="true">',
        json_open='" string="false">',
        value_close=f"</{mark}parameter>",
        no_arguments="\n",
        close=f"</{mark}invoke>",
        section_close=f"</{mark}{section}>",
        separator="\n",
        lead="\n\n",
        mark=MARK,
    )


def _glm(parser: str, gap: str) -> ElementFormat:
    return ElementFormat(
        parser=parser,
        open="<tool_call>",
        key_open="<arg_key>",
        string_open=f"</arg_key>{gap}<arg_value>",
        value_close="</arg_value>",
        close="</tool_call>",
        gap=gap,
        separator=gap,
        lead=gap,
    )


V32_FORMAT = _dsml("deepseekv32", "function_calls")
V4_FORMAT = _dsml("deepseekv4", "tool_calls")
V41_FORMAT = _dsml("deepseekv41", "calls", MARK + " ")
_GLM45 = _glm("glm45", "\n")
_QWEN3_CODER = ElementFormat(
    parser="qwen3_coder",
    open="<tool_call>\n<function=",
    name_end=">",
    key_open="<parameter=",
    string_open=">\n",
    value_close="\n</parameter>",
    close="</function>\n</tool_call>",
    separator="\n",
    lead="\n\n",
)
ELEMENT_FORMATS = {
    calls.parser: calls
    for calls in (V32_FORMAT, V4_FORMAT, V41_FORMAT, _GLM45, _glm("glm47", ""), _QWEN3_CODER)
} | {"glm": _GLM45}
