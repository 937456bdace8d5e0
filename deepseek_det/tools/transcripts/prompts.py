"""The rows that `run` takes."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from ...frontend.parsing import DEFAULT_SEED
from ...frontend.protocol import OPENAI_SPELLINGS, OPTIONS, SAMPLING_KEYS, UNSUPPORTED_SAMPLING_KEYS
from ..jsonl import InputError, Record, read_records
from .format import Json

PROMPT_KEYS = ("text", "prompt", "input_ids")


def _plain(key: str) -> str:
    """The same for max_tokens, maxTokens and "Max tokens"."""
    return re.sub(r"[\W_]", "", key.lower())


# What transformers, OpenAI, Gemini, Ollama and lm-eval call the settings.
_OTHER_SPELLINGS = """max_length min_length max_completion_tokens max_output_tokens max_gen_toks
    num_predict do_sample num_beams num_return_sequences stop_sequences stop_strings
    repeat_penalty""".split()  # noqa: SIM905
# Whoever puts one of these beside the prompt expects it to act,
# so it may not pass for a mere label.
_SAMPLING = set(
    map(_plain, [*SAMPLING_KEYS, *UNSUPPORTED_SAMPLING_KEYS, *OPENAI_SPELLINGS, *_OTHER_SPELLINGS])
)
_UNRECORDED = set(map(_plain, OPTIONS - {"sampling_params", "rid", "return_logprob"}))
# An object with such a name is a label only if it holds no setting.
_GROUP_ENDINGS = ("params", "parameters", "config", "kwargs", "args", "options", "settings")


class Prompt(NamedTuple):
    record: Record
    request: Json  # a body for /generate
    labels: Json  # the row's other keys
    has_nonfinite_label: bool


def _is_setting(key: str, value: Any) -> bool:
    name = _plain(key)
    if name.endswith(_GROUP_ENDINGS) and isinstance(value, dict):
        return name.startswith("sampling") or any(_plain(inner) in _SAMPLING for inner in value)
    return name in _SAMPLING or name.startswith("sampling")


def _prompt(record: Record, keys: tuple[str, ...], defaults: Json) -> Prompt:
    labels = {key: value for key, value in record.value.items() if value is not None}
    given = [key for key in keys if key in labels]
    if len(given) != 1:
        advice = "" if given else "; --prompt-key names another"
        raise record.error(
            f"give exactly one of the keys {', '.join(keys)}; the row has {list(labels)}{advice}"
        )
    prompt = labels.pop(given[0])
    sampling = labels.pop("sampling_params", {})
    if given[0] == "input_ids":
        if not isinstance(prompt, list) or any(isinstance(item, list) for item in prompt):
            raise record.error("input_ids must be one list of token ids")
    elif not isinstance(prompt, str):
        raise record.error(f"{given[0]} must be a string")
    if not isinstance(sampling, dict):
        raise record.error("sampling_params must be an object")
    for key, value in labels.items():
        if _is_setting(key, value):
            raise record.error(
                f"{key!r} would have no effect here; "
                "settings belong in an object named sampling_params"
            )
        if _plain(key) in _UNRECORDED and value:
            raise record.error(f"{key!r} is not supported in a transcript")
    # Exported tables write null for an absent value,
    # so a null takes the default where there is one.
    sampling = {
        key: value for key, value in sampling.items() if value is not None or key not in defaults
    }
    sampling = dict(sorted((defaults | sampling).items()))
    if sampling.get("sampling_seed") is None:
        sampling["sampling_seed"] = DEFAULT_SEED
    finite_labels = json.loads(json.dumps(labels), parse_constant=lambda text: None)
    return Prompt(
        record,
        {"input_ids" if given[0] == "input_ids" else "text": prompt, "sampling_params": sampling},
        finite_labels,
        has_nonfinite_label=finite_labels != labels,
    )


def read_prompts(
    path: Path, prompt_key: str | None = None, defaults: Json | None = None
) -> list[Prompt]:
    """`defaults` are the sampling parameters of rows that do not give their own."""
    prompts = [
        _prompt(record, (prompt_key,) if prompt_key else PROMPT_KEYS, defaults or {})
        for record in read_records(path)
    ]
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    return prompts
