"""Writes the grammar of calls in an `ElementFormat`."""

import json
from collections.abc import Mapping

from ...config.validation import Invalid, shown
from ...errors import RequestError
from ...generation import limits
from ...generation.grammars import plain_json_rule
from ...generation.schemas import Schema, standing_alone
from ..parsers.arguments import Argument, Parameters, Strings
from ..parsers.elements import ElementFormat
from ..tools import GRAMMAR_KEY
from .custom_grammar import NotRegular, as_regex
from .lark import Lark, Pattern


def _any_of(texts: list[str]) -> str:
    return f"({' | '.join(map(json.dumps, texts))})"


class ElementGrammar:
    def __init__(self, lark: Lark, calls: ElementFormat) -> None:
        self._calls = calls
        self._lark = lark
        self._reserved = calls.mark or calls.value_close.strip()  # which no string may hold
        self._text = lark.text_without(self._reserved)
        self._json_rules: dict[str, str] = {}  # of one tool, by an argument's own schema

    def _strings(self, strings: Strings) -> str:
        if strings.choices:
            return f"{_any_of(strings.choices)} & {self._text}"
        if strings == Strings():
            return self._text
        if strings.longest is None:
            return f"/(?s:.{{{strings.shortest},}})/ & {self._text}"
        # A long bound's intersection with the text would outgrow llguidance's lexer.
        return f"/[^{self._reserved[0]}]{{{strings.shortest},{strings.longest}}}/"

    def _json(self, schema: Schema, parameters: Parameters) -> str:
        source = json.dumps(schema)
        if source not in self._json_rules:
            whole = standing_alone(schema, parameters.definitions)
            self._json_rules[source] = self._lark.rule(plain_json_rule(whole))
        return self._json_rules[source]

    def _own_grammar(self, grammar: Schema) -> str:
        """Match a string by the grammar that its schema brings, and then the closing tag."""
        from llguidance import regex_to_lark

        close = self._calls.value_close
        try:
            pattern = Pattern(f"/{regex_to_lark(as_regex(grammar), '')}/ & {self._text}")
        except NotRegular:
            nested = self._lark.rule(f"%lark {{\n{grammar['definition']}\n}}")
            return f"{nested} {self._lark.lexemes(close)}"
        return self._lark.lexemes(pattern, close)

    def _element(self, argument: Argument, key: str | Pattern, parameters: Parameters) -> str:
        calls = self._calls
        lexemes = self._lark.lexemes
        values = parameters.values_of(argument.key)
        head = lexemes(calls.gap + calls.key_open, key, calls.string_open)
        if values.is_text and GRAMMAR_KEY in argument.schema:
            return self._lark.rule(f"{head} {self._own_grammar(argument.schema[GRAMMAR_KEY])}")
        forms = []
        if values.strings:
            strings = Pattern(" | ".join(map(self._strings, values.strings)))
            forms.append(f"{head} {lexemes(strings, calls.value_close)}")
        if not values.is_text:
            head = lexemes(calls.gap + calls.key_open, key, calls.json_open or calls.string_open)
            value = self._json(argument.schema, parameters)
            forms.append(f"{head} {value} {lexemes(calls.value_close)}")
        return self._lark.rule(" | ".join(forms))

    def _elements(self, parameters: Parameters) -> list[str]:
        key_end = self._calls.string_open[0]
        terms = []
        for argument in parameters.arguments():
            if argument.key is None:
                key = rf"/[^{key_end}\n]+/ & {self._text}"
                key += f" & ~{_any_of(parameters.keys)}" if parameters.keys else ""
                terms.append(self._element(argument, Pattern(key), parameters) + "*")
            elif key_end in argument.key or self._reserved in argument.key:
                raise Invalid(f"has {key_end} or a tag in the name {shown(argument.key)}")
            else:
                element = self._element(argument, argument.key, parameters)
                terms.append(element if argument.is_required else f"{element}?")
            # Arguments may each repeat the definitions, so this cannot wait for the end.
            if self._lark.length > limits.GRAMMAR_LENGTH:
                raise Invalid(f"makes a grammar of over {limits.GRAMMAR_LENGTH} characters")
        return terms

    def _invocation(self, name: str, schema: Schema) -> str:
        """Match a call from its name on."""
        calls = self._calls
        self._json_rules.clear()
        try:
            elements = self._elements(Parameters(schema))
        except Invalid as error:
            raise RequestError(
                f"tools cannot be enforced with --tool-call-parser {calls.parser}: "
                f"the schema of {shown(name)} {error}"
            ) from None
        blank = [Pattern(f"{json.dumps(calls.no_arguments)}?")] if calls.no_arguments else []
        close = self._lark.lexemes(*blank, calls.gap + calls.close)
        return " ".join([self._lark.lexemes(name + calls.name_end), *elements, close])

    def after_first_tag(self, arguments: Mapping[str, Schema], one_call: bool) -> str:
        calls = self._calls
        call = self._lark.rule(" | ".join(self._invocation(*tool) for tool in arguments.items()))
        another = f"{self._lark.lexemes(calls.separator + calls.open)} {call}"
        terms = [another if calls.section_open else call]
        if not one_call:
            terms.append(f"({another})*")
        if calls.section_close:
            terms.append(self._lark.lexemes(calls.separator + calls.section_close))
        return self._lark.rule(" ".join(terms))
