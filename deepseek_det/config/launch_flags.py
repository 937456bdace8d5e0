"""Sorts a command line that was written for SGLang, so that one try shows all that must change."""

import argparse
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from .server_args import add_arguments
from .sglang_flags import IGNORED, REFUSED, Rule
from .validation import shown

RULES = (*IGNORED, *REFUSED)


class SortedFlags(NamedTuple):
    argv: list[str]  # for `parse_args`
    ignored: list[str]  # each with its reason
    refused: list[str]


def _groups(argv: Sequence[str]) -> list[list[str]]:
    """Each flag with the values that follow it."""
    groups: list[list[str]] = []
    for word in argv:
        is_flag = word == "-h" or (word.startswith("--") and " " not in word.partition("=")[0])
        if is_flag or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def _rule_of(name: str) -> Rule | None:
    """argparse takes any beginning of a name that is not ambiguous, and commands rely on it."""
    whole = [rule for rule in RULES if name in rule.names.split()]
    matching = [
        rule for rule in RULES if any(fnmatchcase(name, item) for item in rule.names.split())
    ]
    begun = [rule for rule in RULES if any(item.startswith(name) for item in rule.names.split())]
    return next(iter(whole or matching or (begun if len(begun) == 1 else [])), None)


def _own_actions(flag: str, actions: Mapping[str, argparse.Action]) -> set[argparse.Action]:
    if flag in actions:
        return {actions[flag]}
    return {actions[name] for name in actions if name.startswith(flag)}


def _wrong_choice(own: set[argparse.Action], values: list[str]) -> str:
    choices = next(iter(own)).choices if len(own) == 1 else None
    if not choices or not values or values[0] in map(str, choices):
        return ""
    return f"it must be one of {', '.join(map(str, choices))}"


def sort_flags(argv: Sequence[str]) -> SortedFlags:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    flags = SortedFlags([], [], [])
    for group in _groups(argv):
        flag, equals, attached = group[0].partition("=")
        values = [attached, *group[1:]] if equals else group[1:]
        if not flag.startswith("--"):
            flags.argv.extend(group)
            continue
        own = _own_actions(flag, parser._option_string_actions)
        rule = _rule_of(flag[2:])
        if own and rule and flag[2:] not in rule.names.split():
            rule = None
        # Only a choice is repeated: another value may be a key.
        chosen = f"{flag} {shown(' '.join(values))}"
        if rule and rule.usual and " ".join(values) not in rule.usual.split():
            flags.refused.append(f"{chosen}: {rule.reason}")
        elif own and (reason := _wrong_choice(own, values)):
            flags.refused.append(f"{chosen}: {reason}")
        elif own:
            flags.argv.extend(group)
        elif rule is None:
            flags.refused.append(f"{flag}: this server has no such flag; see --help")
        elif rule.usual:
            flags.ignored.append(f"{chosen}: it is always so")
        else:
            (flags.ignored if rule in IGNORED else flags.refused).append(f"{flag}: {rule.reason}")
    return flags
