"""Turns the rows of `run`'s input file into requests and labels."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..generation.native_request import (
    OPENAI_SPELLINGS,
    OPTIONS,
    SAMPLING_KEYS,
    UNSUPPORTED_SAMPLING_KEYS,
)
from ..server.transcripts import CHAT_FIELDS
from ..transcripts.format import Json
from ..transcripts.jsonl import Record
from ..transcripts.run import PromptRow
from ..transcripts.tasks import CHAT, COMPLETIONS, GENERATE, RESPONSES, Route
from .tables import DIALECTS, read_rows

BATCH_ROUTES = (CHAT, COMPLETIONS, RESPONSES)
PROMPT_KEYS = ("text", "prompt", "input_ids")


def _plain(key: str) -> str:
    """Return one spelling for max_tokens, maxTokens and "Max tokens"."""
    return re.sub(r"[\W_]", "", key.lower())


# What transformers, OpenAI, Gemini, Ollama and lm-eval call the settings.
_OTHER_SPELLINGS = """max_length min_length max_completion_tokens max_output_tokens max_gen_toks
    num_predict do_sample num_beams num_return_sequences stop_sequences stop_strings
    repeat_penalty""".split()  # noqa: SIM905
# Whoever puts one of these beside the prompt expects it to act, so it is refused as a label.
_SAMPLING = set(
    map(_plain, [*SAMPLING_KEYS, *UNSUPPORTED_SAMPLING_KEYS, *OPENAI_SPELLINGS, *_OTHER_SPELLINGS])
)
_SAMPLING.remove("sampleindex")  # data sets have such a column
_UNRECORDED = set(map(_plain, OPTIONS - {"sampling_params", "rid", "return_logprob"}))
# An object with such a name is a label only if it holds no setting.
_GROUP_ENDINGS = ("params", "parameters", "config", "kwargs", "args", "options", "settings")


def _is_setting(key: str, value: Any) -> bool:
    name = _plain(key)
    if name.endswith(_GROUP_ENDINGS) and isinstance(value, dict):
        return name.startswith("sampling") or any(_plain(inner) in _SAMPLING for inner in value)
    return name in _SAMPLING or name.startswith("sampling")


def _labelled(record: Record, route: Route, body: Json, labels: Json) -> PromptRow:
    for key, value in labels.items():
        if _is_setting(key, value):
            home = "body" if _is_batch_row(record.value) else "sampling_params"
            raise record.error(
                f"{key!r} would have no effect here; settings belong in an object named {home}"
            )
        if _plain(key) in _UNRECORDED and value:
            raise record.error(f"{key!r} is not supported in a transcript")
    finite = json.loads(json.dumps(labels), parse_constant=lambda text: None)
    return PromptRow(record, route, body, finite, has_nonfinite_label=finite != labels)


def _for_openai(sampling: Json, route: Route) -> Json:
    """Return sampling parameters under the names that an OpenAI route has for them."""
    names = {ours: theirs for theirs, ours in OPENAI_SPELLINGS.items()}
    if route == RESPONSES:
        names["max_new_tokens"] = "max_output_tokens"
    return {names.get(key, key): value for key, value in sampling.items()}


def _set(values: Json) -> Json:
    """Drop nulls, which exported tables write for absent values."""
    return {key: value for key, value in values.items() if value is not None}


def _is_batch_row(row: Json) -> bool:
    return "url" in row and "body" in row and row.keys().isdisjoint([*PROMPT_KEYS, "messages"])


def _batch_prompt(record: Record, defaults: Json) -> PromptRow:
    """Read a line in the form of OpenAI's Batch API."""
    labels = _set(record.value)
    route = labels.pop("url", None)
    body = labels.pop("body", None)
    if labels.pop("method", "POST") != "POST":
        raise record.error("method must be POST")
    if route not in BATCH_ROUTES:
        raise record.error(f"url must be one of {', '.join(BATCH_ROUTES)}")
    if not isinstance(body, dict):
        raise record.error("body must be an object")
    body = _set(_for_openai(defaults, route)) | _set(body)
    return _labelled(record, route, body, labels)


def _chat_prompt(
    record: Record, messages: Any, labels: Json, own: Json, defaults: Json
) -> PromptRow:
    """Read a chat. Its fields, such as `tools` and `max_tokens`, may stand beside its messages."""
    names = CHAT_FIELDS - {"messages", "sample_index"}
    fields = {key: labels.pop(key) for key in list(labels) if key in names}
    sampling = _set(_for_openai(own, CHAT))
    if twice := sampling.keys() & fields.keys():
        raise record.error(f"{min(twice)} is set both in the row and in its sampling_params")
    settings = _set(_for_openai(defaults, CHAT)) | sampling | fields
    return _labelled(record, CHAT, {"messages": messages, **settings}, labels)


def _prompt_key(record: Record, row: Json, prompt_key: str | None) -> str:
    keys = (prompt_key,) if prompt_key else PROMPT_KEYS
    given = [key for key in keys if key in row]
    if not given and not prompt_key and "messages" in row:  # beside a prompt, they are a label
        return "messages"
    # A space before a column's name is not forgiven: its cells probably begin with one too.
    given = given or [key for key in row if key.rstrip().lower() in map(str.lower, keys)]
    if not given and prompt_key in record.value:
        raise record.error(f"{prompt_key} is empty")
    if len(given) != 1:
        advice = "" if given else "; --prompt-key names another"
        if len(row) == 1 and record.path.suffix.lower() in DIALECTS:
            advice += ". Columns are parted by commas in a .csv file, and by tabs in a .tsv file"
        wanted = prompt_key or ", ".join([*keys, "messages"])
        raise record.error(
            f"give exactly one of the keys {wanted}; the row has {list(row)}{advice}"
        )
    return given[0]


def _prompt(record: Record, prompt_key: str | None, defaults: Json, as_chat: bool) -> PromptRow:
    if not prompt_key and _is_batch_row(record.value):
        made = _batch_prompt(record, defaults)
        if as_chat and not made.is_chat:
            raise record.error(f"--apply-chat-template cannot go with a request to {made.route}")
        return made
    labels = _set(record.value)
    key = _prompt_key(record, labels, prompt_key)
    prompt = labels.pop(key)
    sampling = labels.pop("sampling_params", {})
    if not isinstance(sampling, dict):
        raise record.error("sampling_params must be an object")
    key = key.rstrip().lower() if key.rstrip().lower() in PROMPT_KEYS else key
    if key == "input_ids":
        if not isinstance(prompt, list) or any(isinstance(item, list) for item in prompt):
            raise record.error("input_ids must be one list of token ids")
        if as_chat:
            raise record.error("--apply-chat-template needs text, and the row has input_ids")
    elif isinstance(prompt, list) and (key == "messages" or dict in map(type, prompt)):
        return _chat_prompt(record, prompt, labels, sampling, defaults)
    elif key == "messages" and not prompt_key:
        raise record.error("messages must be a list")
    elif not isinstance(prompt, str):
        raise record.error(f"{key} must be a string, or a list of messages")
    elif as_chat:
        messages = [{"role": "user", "content": prompt}]
        return _chat_prompt(record, messages, labels, sampling, defaults)
    # A null takes the default where there is one, and is otherwise the request's own.
    sampling = sampling | defaults | _set(sampling)
    body = {"input_ids" if key == "input_ids" else "text": prompt, "sampling_params": sampling}
    return _labelled(record, GENERATE, body, labels)


def read_prompts(
    path: Path, prompt_key: str | None = None, defaults: Json | None = None, as_chat: bool = False
) -> list[PromptRow]:
    """Read every row. `defaults` are the sampling parameters that a row does not set itself."""
    prompts = [_prompt(record, prompt_key, defaults or {}, as_chat) for record in read_rows(path)]
    if not prompts:
        raise InputError(f"{path} holds no prompts")
    return prompts
