"""Writes a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

_TERMINALS = [
    "TEXT: /(?s:.*)/",
    r"NOT_JSON: /\s*[^\s{](?s:.*)/",
    r"GAP: /\n{1,2}/",  # that models leave after their thinking
    "COUNT: /0|[1-9][0-9]{0,3}/",
]


class Pattern(NamedTuple):
    source: str  # the right side of a terminal


class Lark:
    def __init__(self, ids: Mapping[str, int]) -> None:
        """`ids` holds the tags that are tokens."""
        self._ids = ids
        self._tokens = re.compile(f"({'|'.join(map(re.escape, ids)) or '(?!)'})")
        self.length = 0  # of the rules so far
        self._names: dict[tuple[str, str], str] = {}

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = f"{prefix}{len(self._names)}"
            self.length += len(body)
        return self._names[prefix, body]

    def rule(self, body: str) -> str:
        return self._named("rule_", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def lexemes(self, *parts: str | Pattern) -> str:
        """Join the parts into one terminal, which is split only at the tags that are tokens.

        The lexer is greedy, so a text and the tag that ends it cannot be two terminals.
        """
        terms = []
        run: list[str] = []
        for part in parts:
            if isinstance(part, Pattern):
                run.append(f"({part.source})")
                continue
            for piece in filter(None, self._tokens.split(part)):
                if piece not in self._ids:
                    run.append(json.dumps(piece))
                    continue
                terms += [self.terminal(" ".join(run))] if run else []
                terms.append(f"<[{self._ids[piece]}]>")
                run = []
        return " ".join([*terms, self.terminal(" ".join(run))] if run else terms)

    def text_without(self, *tags: str, text: str = "TEXT") -> str:
        """Match a text in which none of the tags stands, as a token or spelled out."""
        exclusions = [f"~(TEXT {json.dumps(tag)} TEXT)" for tag in tags]
        return self.terminal(" & ".join([text, *exclusions]))

    def text_through(self, tag: str) -> str:
        """Match any text up to the tag's first occurrence, and the tag."""
        return self.lexemes(Pattern(self.text_without(tag)), tag)

    def source(self, start: str) -> str:
        lines = (f"{name}: {body}" for (_, body), name in self._names.items())
        return "\n".join([f"start: {start}", *lines, *_TERMINALS])
