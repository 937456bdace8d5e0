"""Sorts a command line that was written for SGLang, so that one try shows all that must change."""

import argparse
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, NoReturn

from .server_args import add_arguments
from .sglang_flags import IGNORED, REFUSED, Rule
from .validation import shown

RULES = (*IGNORED, *REFUSED)


class SortedFlags(NamedTuple):
    argv: list[str]  # for `parse_args`
    ignored: list[str]  # each with its reason
    refused: list[str]


def _groups(argv: Sequence[str]) -> list[list[str]]:
    """Group each flag with the values that follow it."""
    groups: list[list[str]] = []
    for word in argv:
        is_flag = word == "-h" or (word.startswith("--") and " " not in word.partition("=")[0])
        if is_flag or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


def _rule_of(name: str) -> Rule | None:
    """Find a flag's rule. Commands rely on argparse taking any unambiguous beginning of a name."""
    matching = [
        rule for rule in RULES if any(fnmatchcase(name, item) for item in rule.names.split())
    ]
    begun = [rule for rule in RULES if any(item.startswith(name) for item in rule.names.split())]
    return next(iter(matching or (begun if len(begun) == 1 else [])), None)


def sort_flags(argv: Sequence[str]) -> SortedFlags:
    parser = _Parser(add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    add_arguments(parser, required=False)
    flags = SortedFlags([], [], [])
    for group in _groups(argv):
        flag, equals, attached = group[0].partition("=")
        rule = next((rule for rule in RULES if flag[2:] in rule.names.split()), None)
        try:
            is_unknown = rule or group[0] in parser.parse_known_args(group)[1]
        except argparse.ArgumentError as error:
            flags.refused.append(str(error).removeprefix("argument "))
            continue
        if not (is_unknown and flag.startswith("--")):
            flags.argv.extend(group)
        elif (rule := rule or _rule_of(flag[2:])) is None:
            flags.refused.append(f"{flag}: this server has no such flag; see --help")
        elif rule.usual:
            # Only these values are repeated, since another may be a key.
            value = " ".join([attached, *group[1:]] if equals else group[1:])
            if value in rule.usual.split():
                flags.ignored.append(f"{flag} {shown(value)}: it is always so")
            else:
                flags.refused.append(f"{flag} {shown(value)}: {rule.reason}")
        else:
            (flags.ignored if rule in IGNORED else flags.refused).append(f"{flag}: {rule.reason}")
    return flags
