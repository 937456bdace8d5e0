"""Writes the grammar of calls in DSML."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from ...config.validation import Invalid, shown
from ...errors import RequestError
from ...generation import limits
from ...generation.grammars import json_rule
from ..tools import Schema
from .dsml import AS_JSON, AS_STRING, MARK, NAME_END, PARAMETER, PARAMETER_END, DsmlFormat
from .dsml_schemas import Argument, Strings, arguments_of, plain_strings
from .lark import Lark


class _Pattern(NamedTuple):
    source: str  # the right side of a terminal


def _any_of(texts: list[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"


class DsmlGrammar:
    def __init__(self, lark: Lark, calls: DsmlFormat) -> None:
        self._calls = calls
        self._lark = lark
        self.text = lark.terminal(f"TEXT & ~(TEXT {json.dumps(MARK)} TEXT)")  # without a tag

    def _lexemes(self, *parts: str | _Pattern) -> str:
        """Join the parts into one terminal, which is split only where the mark is a token.

        The lexer is greedy, so a text and the tag that ends it cannot be two terminals.
        """
        token = self._lark.ids.get(MARK)
        runs: list[list[str]] = [[]]
        for part in parts:
            if isinstance(part, _Pattern):
                runs[-1].append(f"({part.source})")
                continue
            first, *others = [part] if token is None else part.split(MARK)
            runs[-1].append(json.dumps(first))
            runs += [[json.dumps(other)] for other in others]
        return f" <[{token}]> ".join(self._lark.terminal(" ".join(run)) for run in runs)

    def opening(self, after_text: bool) -> str:
        before = self.text if after_text else f"{json.dumps(self._calls.lead)}?"
        return self._lexemes(_Pattern(before), self._calls.section_open)

    def _strings(self, strings: Strings) -> str:
        if strings.choices:
            return _any_of(strings.choices)
        if strings == Strings():
            return self.text
        longest = "" if strings.longest is None else strings.longest
        # A long bound's intersection with `text` would outgrow llguidance's lexer.
        return f"/[^{MARK[0]}]{{{strings.shortest},{longest}}}/"

    def _element(self, argument: Argument, key: str | _Pattern) -> str:
        forms = []
        if strings := plain_strings(argument.schema):
            value = _Pattern(" | ".join(map(self._strings, strings)))
            head = self._lexemes("\n" + PARAMETER, key, AS_STRING)
            forms.append(f"{head} {self._lexemes(value, PARAMETER_END)}")
        if not strings or argument.schema.get("type") != "string":
            head = self._lexemes("\n" + PARAMETER, key, AS_JSON)
            value_rule = self._lark.rule(json_rule(argument.schema))
            forms.append(f"{head} {value_rule} {self._lexemes(PARAMETER_END)}")
        return self._lark.rule(" | ".join(forms))

    def _elements(self, parameters: Schema) -> list[str]:
        terms = []
        for argument in arguments_of(parameters):
            if argument.key is None:
                listed = [*parameters.get("properties", ()), *parameters.get("required", ())]
                key = rf'/[^"\n]+/ & {self.text}' + (f" & ~{_any_of(listed)}" if listed else "")
                terms.append(self._element(argument, _Pattern(key)) + "*")
            else:
                element = self._element(argument, argument.key)
                terms.append(element if argument.is_required else f"{element}?")
            # Each argument may repeat the definitions, so this cannot wait for the end.
            if self._lark.length > limits.GRAMMAR_LENGTH:
                raise Invalid(f"make a grammar of over {limits.GRAMMAR_LENGTH} characters")
        return terms

    def _invocation(self, name: str, parameters: Schema) -> str:
        try:
            elements = self._elements(parameters)
        except Invalid as error:
            raise RequestError(
                f"tools cannot be enforced with --tool-call-parser {self._calls.parser}: "
                f"the parameters of {shown(name)} {error}"
            ) from None
        head = self._lexemes(f"\n{self._calls.open}{name}{NAME_END}")
        # DeepSeek writes an empty line where there are no arguments.
        close = self._lexemes(_Pattern(r"/\n\n?/"), self._calls.close)
        return " ".join([head, *elements, close])

    def after_opening(self, arguments: Mapping[str, Schema], one_call: bool) -> str:
        call = self._lark.rule(" | ".join(self._invocation(*tool) for tool in arguments.items()))
        close = self._lexemes("\n" + self._calls.section_close)
        return self._lark.rule(f"{call if one_call else call + '+'} {close}")
