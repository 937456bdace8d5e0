"""Sorts a command line that was written for SGLang or vLLM, so that one try shows every change."""

import argparse
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, NoReturn

from .server_args import KEYS, add_arguments, option
from .sglang_flags import IGNORED, KERNEL_BACKENDS, REFUSED, Rule
from .validation import shown
from .vllm_flags import VLLM_IGNORED, VLLM_REFUSED

RULES = (*IGNORED, *REFUSED, *VLLM_IGNORED, *VLLM_REFUSED)
BY_NAME = {name: rule for rule in RULES for name in rule.names.split()}


class SortedFlags(NamedTuple):
    argv: list[str]  # for `parse_args`
    ignored: list[str]  # each with its reason
    refused: list[str]
    nearest: list[str]  # the closest flags that nothing refuses, with any API key hidden


def _groups(argv: Sequence[str]) -> list[list[str]]:
    """Group each flag with the values that follow it."""
    groups: list[list[str]] = []
    for word in argv:
        name = word.partition("=")[0]
        is_short = word == "-h" or (name.startswith("-") and name in BY_NAME)
        if is_short or (word.startswith("--") and " " not in name) or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def _rule_by_pattern(name: str) -> Rule | None:
    """Find a flag's rule. Commands rely on argparse taking any unambiguous beginning of a name."""
    matching = [rule for pattern, rule in BY_NAME.items() if fnmatchcase(name, pattern)]
    begun = {rule for whole, rule in BY_NAME.items() if whole.startswith(name)}
    return next(iter(matching or (begun if len(begun) == 1 else [])), None)


def _apply(rule: Rule, flag: str, values: list[str], flags: SortedFlags) -> None:
    value = " ".join(values)
    if rule.usual and value in rule.usual.split():
        flags.ignored.append(f"{flag} {shown(value)}: it is always so")
    elif rule.usual:  # only these rules repeat a value, since another flag's may be a key
        flags.refused.append(f"{flag} {shown(value)}: {rule.reason}")
    elif rule in IGNORED or rule in VLLM_IGNORED:
        flags.ignored.append(f"{flag}: {rule.reason}")
    else:
        flags.refused.append(f"{flag}: {rule.reason}")
        if rule.instead:
            flags.nearest.extend([rule.instead, *values])


def _sort(group: list[str], parser: _Parser, flags: SortedFlags) -> None:
    flag, equals, attached = group[0].partition("=")
    values = [attached, *group[1:]] if equals else group[1:]
    if flag == "--attention-backend" and " ".join(values) in KERNEL_BACKENDS:
        flags.ignored.append(f"{flag} {values[0]}: the server picks its own kernel for the model")
        return
    if flag.startswith("-") and (rule := BY_NAME.get(flag.removeprefix("--"))):
        return _apply(rule, flag, values, flags)
    try:
        parsed, unknown = parser.parse_known_args(group)
    except argparse.ArgumentError as error:
        flags.refused.append(str(error).removeprefix("argument "))
        return
    if not (flag.startswith("--") and group[0] in unknown):
        keys = [option(name) for name in KEYS if getattr(parsed, name)]
        flags.argv.extend(group)
        flags.nearest.extend([*keys, "KEY"] if keys else group)
    elif rule := _rule_by_pattern(flag[2:]):
        _apply(rule, flag, values, flags)
    else:
        flags.refused.append(f"{flag}: this server has no such flag; see --help")


def sort_flags(argv: Sequence[str]) -> SortedFlags:
    parser = _Parser(add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    add_arguments(parser, required=False)
    flags = SortedFlags([], [], [], [])
    for group in _groups(argv):
        _sort(group, parser, flags)
    return flags
