"""Find a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from ..errors import StartupError

V4_ENCODER = "encoding/encoding_dsv4.py"  # never run: its text tells DeepSeek-V4's releases apart
SMALL_FILES = ["*.json", "*.jinja", "*.model", V4_ENCODER]
WEIGHT_FILES = ["model*.safetensors"]


def model_folder(path: str, revision: str | None = None, weights: bool = False) -> Path:
    """`path` itself, or the cached download of the repository that it names."""
    if Path(path).expanduser().is_dir():
        return Path(path).expanduser()
    if path.startswith((".", "/", "~")) or Path(path).exists():
        raise StartupError(f"{path} is not a folder")
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                path, revision=revision, allow_patterns=SMALL_FILES + WEIGHT_FILES * weights
            )
        )
    except Exception as error:  # the hub client raises many kinds, and its HTTP library's too
        reason = " ".join(str(error).split())  # the first line is often just a status
        raise StartupError(
            f"{path} is not a folder, and the hub did not provide it: {reason}"
        ) from error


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
