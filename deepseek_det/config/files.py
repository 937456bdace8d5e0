"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import StartupError

V4_ENCODER = "encoding/encoding_dsv4.py"  # never run: its text tells DeepSeek-V4's releases apart
# Only files that are read are asked for, so that an offline cache may lack all others.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tiktoken.model",
    "chat_template.jinja",
    V4_ENCODER,
]
WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


def _is_folder(path: str) -> bool:
    return Path(path).expanduser().is_dir()


def model_folder(path: str, revision: str | None = None, weights: bool = False) -> Path:
    """Return `path` itself, or the cached download of the repository that it names."""
    if _is_folder(path):
        return Path(path).expanduser()
    if path.startswith((".", "/", "~")) or Path(path).exists():
        raise StartupError(f"{path} is not a folder")
    from huggingface_hub import snapshot_download
    from huggingface_hub.file_download import REGEX_COMMIT_HASH

    patterns = SMALL_FILES + WEIGHT_FILES * weights
    download = partial(snapshot_download, path, revision=revision, allow_patterns=patterns)
    try:
        return Path(download())
    except Exception as error:  # the hub client raises many kinds, and its HTTP library's too
        # Offline, the client finds a branch in the cache by itself, but a commit only on request.
        if REGEX_COMMIT_HASH.fullmatch(revision or ""):
            with suppress(OSError):
                return Path(download(local_files_only=True))
        reason = " ".join(str(error).split())  # the first line is often just a status
        raise StartupError(
            f"{path} is not a folder, and the hub did not provide it: {reason}"
        ) from error


def resolve_revision(path: str, revision: str | None = None) -> str | None:
    """Return the commit that a hub repository's branch or tag names now.

    A branch may move at any time, so everything that belongs together must be read at this commit.
    A folder has no commits, and leaves `revision` as it is.
    """
    return revision if _is_folder(path) else model_folder(path, revision).name


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise StartupError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object")
    return value
