"""Picks the chat format of a model that is published without a template."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

from ...config.files import V4_ENCODER, model_folder, read_json
from ...config.server_args import ServerArgs
from ...errors import StartupError
from ...tokenizer.template import ChatTemplate
from ..parsers.elements import V4_FORMAT, V32_FORMAT, V41_FORMAT, ElementFormat
from . import deepseek_v4, deepseek_v32, deepseek_v41

logger = logging.getLogger(__name__)

PROFILE_KEY = "dsv4_reasoning_effort_profile"  # SGLang's


class V4Template(ChatTemplate):
    reads_effort = True  # a probe would miss this, as it is read only with thinking on

    def __init__(self, effort_profile: str) -> None:
        super().__init__(partial(deepseek_v4.encode, effort_profile))
        self.source += f" {effort_profile}"  # so that a transcript tells the two apart


def _announce(model: str, calls: ElementFormat, args: ServerArgs) -> None:
    if args.tool_call_parser not in (None, "auto", "none", calls.parser):
        raise StartupError(
            f"--tool-call-parser {args.tool_call_parser} cannot read the calls that "
            f"{model}'s built-in chat format asks for; use {calls.parser}, or --chat-template"
        )
    logger.info("The model has no chat template, so chats take %s's built-in format", model)


def _encoder_path(folder: Path, tokenizer_folder: Path | None) -> Path:
    """Find V4's encoder. The tokenizer's folder comes first, as it does for a template."""
    if tokenizer_folder and (path := tokenizer_folder / V4_ENCODER).exists():
        return path
    return folder / V4_ENCODER


def _effort_profile(encoder: Path, config: dict[str, Any]) -> str:
    """Tell V4's releases apart by the text of the checkpoint's encoder, which is never run."""
    if (profile := config.get(PROFILE_KEY)) is not None:
        if profile not in tuple(deepseek_v4.EFFORT_PROFILES):
            known = " or ".join(deepseek_v4.EFFORT_PROFILES)
            raise StartupError(f"{PROFILE_KEY} must be {known}, not {profile!r}")
        return profile
    try:
        source = encoder.read_bytes()
    except OSError as error:
        logger.warning(
            "%s: %s, so reasoning_effort is worded as for the official release; %s chooses",
            encoder,
            error.strerror,
            PROFILE_KEY,
        )
        return "official"
    return "official" if b"Beyond maximum" in source else "preview"


def built_in_template(
    args: ServerArgs, tokenizer_folder: Path | None = None
) -> ChatTemplate | None:
    folder = model_folder(args.model_path, args.revision)
    config = read_json(folder / "config.json", optional=True)
    config |= json.loads(args.json_model_override_args)
    architectures = config.get("architectures", [])[:1]
    if architectures == [deepseek_v32.ARCHITECTURE]:
        _announce("DeepSeek-V3.2", V32_FORMAT, args)
        return ChatTemplate(deepseek_v32.encode)
    if architectures == [deepseek_v4.ARCHITECTURE]:
        _announce("DeepSeek-V4", V4_FORMAT, args)
        return V4Template(_effort_profile(_encoder_path(folder, tokenizer_folder), config))
    if architectures == [deepseek_v41.ARCHITECTURE]:
        _announce("DeepSeek-V4.1", V41_FORMAT, args)
        return ChatTemplate(deepseek_v41.encode)
    return None
