"""Writes a grammar in llguidance's Lark."""

import json
from collections.abc import Mapping
from itertools import groupby

from .call_formats import NAME, pieces

_TERMINALS = [
    "TEXT: /(?s:.*)/",
    r"NOT_JSON: /\s*[^\s{](?s:.*)/",
    r"GAP: /\n{1,2}/",  # that models leave after their thinking
    "COUNT: /0|[1-9][0-9]{0,3}/",
]


class Lark:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self.length = 0  # of the rules so far
        self._rules: list[str] = []
        self._terminals: dict[str, str] = {}

    def _add(self, rule: str) -> None:
        self._rules.append(rule)
        self.length += len(rule)

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._add(f"{name}{options}: {body}")
        return name

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = f"T{len(self._terminals)}"
            self._add(f"{self._terminals[body]}: {body}")
        return self._terminals[body]

    def literal(self, layout: str, name: str = "") -> str:
        terms = []
        for is_token, run in groupby(pieces(layout), self.ids.__contains__):
            if is_token:
                terms += [f"<[{self.ids[tag]}]>" for tag in run]
            else:
                terms.append(json.dumps("".join(name if item == NAME else item for item in run)))
        return " ".join(terms)

    def text_through(self, tag: str, text: str = "TEXT") -> str:
        """Match any text and then the tag. If the tag is no token, its first occurrence counts."""
        if tag in self.ids:
            return f"{text}? {self.literal(tag)}"
        return self.rule(f"{text}? {json.dumps(tag)}", "[lazy]")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, *_TERMINALS])
