"""The rows that `run` takes."""

from pathlib import Path
from typing import NamedTuple

from ...frontend.parsing import DEFAULT_SEED
from ...frontend.protocol import OPENAI_SPELLINGS, OPTIONS, SAMPLING_KEYS, UNSUPPORTED_SAMPLING_KEYS
from ..jsonl import InputError, Record, read_records
from .format import Json

PROMPT_KEYS = ("text", "prompt", "input_ids")
# Whoever puts one of these beside the prompt expects it to act,
# so it may not pass for a mere label.
_SAMPLING = {*SAMPLING_KEYS, *UNSUPPORTED_SAMPLING_KEYS, *OPENAI_SPELLINGS}
_UNRECORDED = OPTIONS - {"sampling_params", "rid", "return_logprob"}


class Prompt(NamedTuple):
    record: Record
    request: Json  # a body for /generate
    labels: Json  # the row's other keys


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
        name = key.strip().lower().replace("-", "_").replace(" ", "_")
        if name in _SAMPLING or name.startswith("sampling"):
            raise record.error(
                f"{key!r} would have no effect here; "
                "settings belong in an object named sampling_params"
            )
        if name in _UNRECORDED and value:
            raise record.error(f"{key!r} is not supported in a transcript")
    # Exported tables write null for an absent value,
    # so a null takes the default where there is one.
    sampling = {
        key: value for key, value in sampling.items() if value is not None or key not in defaults
    }
    sampling = dict(sorted((defaults | sampling).items()))
    if sampling.get("sampling_seed") is None:
        sampling["sampling_seed"] = DEFAULT_SEED
    return Prompt(
        record,
        {"input_ids" if given[0] == "input_ids" else "text": prompt, "sampling_params": sampling},
        labels,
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
