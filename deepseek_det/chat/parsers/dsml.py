"""Reads and writes DSML, the form of DeepSeek-V3.2's and V4's calls.

Each argument is an element, which holds a string as it is, and any other value as JSON.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...config.validation import shown
from ...errors import RequestError
from .call_formats import ARGUMENTS, NAME, CallFormat, ParsedCall, is_json, json_object
from .scanner import Waiting
from .tagged import TaggedReader

MARK = "｜DSML｜"  # one token, within every tag
NAME_END = '">'
PARAMETER = f'<{MARK}parameter name="'
AS_STRING = '" string="true">'
AS_JSON = '" string="false">'
PARAMETER_END = f"</{MARK}parameter>"


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _element(key: str, value: object) -> str:
    written = AS_STRING + value if isinstance(value, str) else AS_JSON + as_json(value)
    return PARAMETER + key + written + PARAMETER_END


@dataclass(frozen=True, kw_only=True)
class DsmlFormat(CallFormat):
    parser: str  # its name as --tool-call-parser

    @property
    def tags(self) -> list[str]:
        return [MARK]

    def invocation(self, name: str, arguments: Mapping[str, object]) -> str:
        elements = "\n".join(_element(key, value) for key, value in arguments.items())
        return f"{self.open}{name}{NAME_END}\n{elements}\n{self.close}"

    def section(self, invocations: Sequence[str]) -> str:
        return self.separator.join([self.section_open, *invocations, self.section_close])

    def write(self, calls: Sequence[ParsedCall]) -> str:
        invocations = []
        for call in calls:
            arguments = json_object(call.arguments)
            if arguments is None:
                rule = f"must have a JSON object as its arguments; got {shown(call.arguments)}"
                raise RequestError(f"a call of {shown(call.name)} in messages {rule}")
            invocations.append(self.invocation(call.name, arguments))
        return self.section(invocations)


FORMAT = DsmlFormat(
    parser="deepseekv32",
    section_open=f"<{MARK}function_calls>",
    open=f'<{MARK}invoke name="',
    body=f"{NAME}{NAME_END}\n{ARGUMENTS}\n",
    close=f"</{MARK}invoke>",
    section_close=f"</{MARK}function_calls>",
    separator="\n",
    lead="\n\n",
)
V4_FORMAT = replace(
    FORMAT,
    parser="deepseekv4",
    section_open=f"<{MARK}tool_calls>",
    section_close=f"</{MARK}tool_calls>",
)
FORMATS = {calls.parser: calls for calls in (FORMAT, V4_FORMAT)}


class DsmlReader(TaggedReader):
    """Reads DSML. Its methods add all text that they consume to `taken`.

    That text is returned as content if it turns out to be no valid call.
    """

    def _accept(self, word: str, taken: list[str]) -> Waiting[bool]:
        taken.append((yield from self._scanner.accept(self._markers.sign(word))))
        return bool(taken[-1])

    def _before(self, words: Sequence[str], taken: list[str]) -> Waiting[str]:
        pieces: list[str] = []
        yield from self._scanner.until(list(map(self._markers.sign, words)), pieces.append)
        taken += pieces
        return self._markers.spelled("".join(pieces))

    def _member(self, taken: list[str]) -> Waiting[str | None]:
        """Read the rest of a parameter element, and return it as a member of a JSON object."""
        key = yield from self._before([AS_STRING, AS_JSON, MARK], taken)
        if (yield from self._accept(AS_STRING, taken)):
            value = as_json((yield from self._before([PARAMETER_END], taken)))
        elif (yield from self._accept(AS_JSON, taken)):
            taken.append((yield from self._body(self._markers.sign(PARAMETER_END))))
            value = self._markers.spelled(taken[-1]).strip()
        else:
            return None
        is_closed = yield from self._accept(PARAMETER_END, taken)
        return f"{as_json(key)}: {value}" if is_closed and is_json(value) else None

    def _invocation(self, close: str, taken: list[str]) -> Waiting[ParsedCall | None]:
        name = yield from self._before([NAME_END, close], taken)
        if not (yield from self._accept(NAME_END, taken)):
            return None
        members: list[str] = []
        while True:
            taken.append((yield from self._scanner.space()))
            if (yield from self._scanner.sees(self._markers.sign(close))):
                return ParsedCall(name, "{" + ", ".join(members) + "}")
            if not (yield from self._accept(PARAMETER, taken)):
                return None
            if (member := (yield from self._member(taken))) is None:
                return None
            members.append(member)

    def _call(self, calls: CallFormat, opening: str) -> Waiting[bool]:
        taken = [opening]
        call = yield from self._invocation(calls.close, taken)
        yield from self._before([calls.close], taken)  # the rest of a malformed one
        yield from self._accept(calls.close, taken)
        if call is None or call.name not in self._expected.tools:
            self._text("".join(taken))
            return False
        self._called(call, calls.lead)
        return True
