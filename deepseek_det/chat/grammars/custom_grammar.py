"""Reads the grammar of a custom tool's input, and writes it as one regex if it can.

A regex also holds within JSON's quotes, and can be kept from running over a closing tag.
A Lark grammar without recursion becomes one when each of its names is replaced by its definition.
"""

import json
import re

from ...config.validation import Invalid, shown
from ...generation import limits
from ..tools import GRAMMAR_KEY

_TOKEN = re.compile(
    r"""(?P<ignored> (?://|\#)[^\n]* | ->[ \t]*\w+ )
    | (?<![^\n])[ \t]* [?!]? (?P<defined> \w+ ) [ \t]* :
    | %import[ \t]+common\. (?P<imported> \w+ )
    | (?P<first> "(?:\\.|[^"\\\n])*" ) (?: [ \t]*\.\.[ \t]* (?P<last> "(?:\\.|[^"\\\n])*" ) )?
      (?P<any_case> i\b )?
    | / (?P<regex> (?:\\.|[^/\\\n])+ ) / (?P<flags> [imsu]* )
    | (?P<name> \w+ )
    | [][()|?*+] | \{ [0-9]+ (?:,[0-9]*)? \}
    | (?P<unknown> %\w+ | \S )""",
    re.VERBOSE,
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}  # the other operators are a regex's too
_COMMON = {
    "CNAME": "[A-Za-z_][A-Za-z_0-9]*",
    "CR": r"\r",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "LETTER": "[A-Za-z]",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WORD": "[A-Za-z]+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
}


class NotRegular(Invalid):
    def __init__(self, cause: str) -> None:
        super().__init__(f"has a Lark grammar with {cause}, which this format cannot enforce")


def _literal(source: str) -> str:
    try:
        text = json.loads(source)
    except ValueError:
        raise NotRegular(f"the string {shown(source)}") from None
    return "".join(letter if letter.isalnum() else rf"\x{{{ord(letter):x}}}" for letter in text)


class _Inliner:
    def __init__(self, source: str) -> None:
        self._rules: dict[str, list[re.Match[str]]] = {}
        self._regexes: dict[str, str | None] = {}  # None while a rule is being written
        self._length = 0
        body: list[re.Match[str]] | None = None
        for token in _TOKEN.finditer(source):
            if token["defined"] and token["defined"] not in self._rules:
                body = self._rules[token["defined"]] = []
            elif token["imported"] in _COMMON:
                self._regexes[token["imported"]] = f"(?:{_COMMON[token['imported']]})"
            elif token["ignored"]:
                continue
            elif body is None or token["defined"] or token["imported"] or token["unknown"]:
                raise NotRegular(shown(token[0]))
            else:
                body.append(token)

    def _term(self, token: re.Match[str]) -> str:
        if token["name"]:
            return self.rule(token["name"])
        if token["regex"]:
            return f"(?{token['flags']}:{token['regex']})"
        if token["last"]:
            return f"[{_literal(token['first'])}-{_literal(token['last'])}]"
        if token["first"]:
            return f"(?{token['any_case'] or ''}:{_literal(token['first'])})"
        return _BRACKETS.get(token[0], token[0])

    def rule(self, name: str) -> str:
        if name not in self._regexes and name in self._rules:
            self._regexes[name] = None
            self._regexes[name] = f"(?:{''.join(map(self._term, self._rules[name]))})"
        if (regex := self._regexes.get(name)) is None:
            kind = "recursive" if name in self._rules else "undefined"
            raise NotRegular(f"the {kind} rule {shown(name)}")
        self._length += len(regex)
        if self._length > limits.GRAMMAR_LENGTH:
            raise NotRegular("so many uses of its rules")
        return regex


def as_regex(grammar: object) -> str:
    match grammar:
        case {"syntax": "regex", "definition": str(source)}:
            return source
        case {"syntax": "lark", "definition": str(source)}:
            try:
                return _Inliner(source).rule("start")
            except RecursionError:
                raise NotRegular("so long a chain of rules") from None
    raise Invalid(f"has an {GRAMMAR_KEY} without a definition whose syntax is lark or regex")
