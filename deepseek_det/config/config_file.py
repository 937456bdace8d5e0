"""Turns the YAML file of --config into flags, as SGLang and vLLM do."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import yaml

from ..errors import StartupError
from .validation import shown


def _words(flag: str, node: yaml.Node, loader: yaml.SafeLoader) -> list[str]:
    value = loader.construct_object(node, deep=True)
    if isinstance(value, dict):
        return [f"{flag}={json.dumps(value)}"]
    if isinstance(value, list):
        return [flag, *map(str, value)]
    if flag.endswith("api-key"):  # an empty one must be refused, or the server would be open
        return [f"{flag}={'' if value is None else node.value}"]
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    return [f"{flag}={node.value}"]  # as it was written: YAML would read 1.10 as 1.1


def _read_flags(data: bytes) -> list[str]:
    loader = yaml.SafeLoader(data)
    root = loader.get_single_node()
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must have a line such as `tp-size: 8` for each flag")
    found: dict[str, list[str]] = {}
    for key, node in root.value:
        flag = "--" + str(key.value).removeprefix("--").replace("_", "-")
        if flag in found:
            raise ValueError(f"line {key.start_mark.line + 1} repeats {shown(key.value)}")
        found[flag] = _words(flag, node, loader)
    return [word for words in found.values() for word in words]


def with_config(argv: Sequence[str]) -> list[str]:
    """Replace --config by its file's flags. They go first, so that the command line's win."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action="append", default=[])
    options, others = parser.parse_known_args(argv)
    if not options.config:
        return list(argv)
    if len(options.config) > 1:
        raise StartupError("--config may be given only once")
    (path,) = options.config
    try:
        return _read_flags(Path(path).read_bytes()) + others
    except yaml.MarkedYAMLError as error:  # its own text quotes the file, which may hold a key
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise StartupError(f"--config {path}: {line}{error.problem}") from None
    except OSError as error:
        raise StartupError(f"--config {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"--config {path}: {error}") from None
