"""Rewords an OpenAI body as one for /generate, so that a setting means the same on every route."""

import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...chat.chat import Chat
from ...chat.parsers.answer import Answer, digest
from ...chat.parsers.constraints import Constraint, grammar_params
from ...chat.parsers.notation import Notation
from ...chat.parsers.reader import Expected
from ...chat.tools import Function, NamedChoice, Schema, check_json
from ...client.client import Client
from ...errors import RequestError
from ...generation import limits
from ...generation.grammars import json_rule
from ...generation.protocol import OPENAI_SPELLINGS, OWN_NAMES, FieldNames, SharedSampling
from ...scheduler.request import Request
from ...tokenizer.tokenizer import Tokenizer
from ..protocol import ChatRequest, CompletionRequest, OpenAIRequest

NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


def field_names(**renamed: str) -> FieldNames:
    spellings = {ours: theirs for theirs, ours in OPENAI_SPELLINGS.items()}
    return FieldNames(renamed={"sampling_params": "", **spellings, **renamed})


def reworded(body: OpenAIRequest, id_prefix: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """What the routes share."""
    given = body.model_fields_set & {*SharedSampling.model_fields, *OPENAI_SPELLINGS}
    sampling = {OPENAI_SPELLINGS.get(name, name): getattr(body, name) for name in given}
    rid = f"{id_prefix}{uuid.uuid4().hex}" if body.rid is None else body.rid
    return {
        "sampling_params": {**defaults, **sampling},
        "rid": rid,
        "stream": body.stream,
        "cache_salt": body.cache_salt,
    }


def tokenizer_of(client: Client) -> Tokenizer:
    if client.tokenizer is None:
        raise RequestError(
            "this route needs a tokenizer, and --skip-tokenizer-init is set; use /generate"
        )
    return client.tokenizer


def schema_rule(schema: Schema, field: str) -> str:
    check_json(schema, field, limits.GRAMMAR_LENGTH)
    return json_rule(schema)


class Completions(NamedTuple):
    rid: str
    requests: list[Request]


def completion_requests(client: Client, body: CompletionRequest) -> Completions:
    if body.best_of not in (1, body.n):
        raise OWN_NAMES.refuse("best_of", "must be 1 or n", body.best_of)
    generate = reworded(body, "cmpl-", {"max_new_tokens": 16} | client.parser.preferred)
    if body.response_format and (schema := body.response_format.enforced) is not None:
        generate["sampling_params"]["ebnf"] = f"start: {schema_rule(schema, 'response_format')}"
    prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    is_text = bool(prompts) and isinstance(prompts[0], str)
    generate["text" if is_text else "input_ids"] = body.prompt
    if body.logprobs is not None:
        generate["return_logprob"] = True
        generate["top_logprobs_num"] = body.logprobs
        generate["logprob_start_len"] = 0 if body.echo else -1
    names = field_names(
        text="prompt", input_ids="prompt", top_logprobs_num="logprobs", ebnf="response_format"
    )
    return Completions(generate["rid"], client.parser.parse(generate, names).requests)


def _arguments_schema(function: Function, is_enforced: bool, path: str) -> Schema:
    schema = NO_ARGUMENTS if function.parameters is None else function.parameters
    if not is_enforced:
        schema = {}
    if schema.get("type", "object") != "object":
        raise OWN_NAMES.refuse(path, "must have parameters of the type object", schema["type"])
    schema = {"type": "object", **schema}
    check_json(schema, path, limits.GRAMMAR_LENGTH)
    return schema


def _constraint(body: ChatRequest, notation: Notation, names: FieldNames) -> Constraint | None:
    """None if the model may write what it likes."""
    functions = [tool.function for tool in body.offered_tools]
    named = body.tool_choice.function.name if isinstance(body.tool_choice, NamedChoice) else None
    must_call = named is not None or body.tool_choice == "required"
    one_call = named is not None or not body.parallel_tool_calls
    schema = body.response_format.enforced if body.response_format else None
    limits_calls = bool(functions) and one_call and notation.has_parallel_calls
    if schema is None and not (must_call or limits_calls or any(item.strict for item in functions)):
        return None
    content = None if schema is None else schema_rule(schema, names.of("response_format"))
    arguments = {
        function.name: _arguments_schema(function, must_call or function.strict, f"tools[{index}]")
        for index, function in enumerate(functions)
        if named in (None, function.name)
    }
    content = None if must_call else content
    return Constraint(content=content, arguments=arguments, must_call=must_call, one_call=one_call)


def _cause(constraint: Constraint, names: FieldNames) -> str:
    fields = [names.of("response_format")] if constraint.content else []
    return " with ".join([*fields, "tools"] if constraint.arguments else fields)


class ChatRequests(NamedTuple):
    rid: str
    prompt_digest: str
    requests: list[Request]
    answers: list[Answer]


def chat_requests(
    client: Client,
    chat: Chat,
    body: ChatRequest,
    id_prefix: str,
    names: FieldNames,
    fields: Mapping[str, Any] | None = None,
) -> ChatRequests:
    """`names` are those of a route that has reworded its own body as a chat.

    `fields` are what `body` was read from, for a transcript.
    """
    tokenizer = tokenizer_of(client)
    if body.top_logprobs and not body.logprobs:
        raise OWN_NAMES.refuse("top_logprobs", "needs logprobs to be true", body.top_logprobs)
    notation = chat.notation
    prompt = chat.prompt(body, client.parser.longest_text, names)
    constraint = _constraint(body, notation, names)
    expected = Expected(
        tools={tool.function.name for tool in body.offered_tools},
        in_reasoning=notation.starts_in_reasoning(prompt.in_reasoning),
        separate_reasoning=body.separate_reasoning,
        is_continued=body.continue_final_message,
        has_grammar=constraint is not None,
        is_formatted=constraint is not None and constraint.content is not None,
    )
    limit = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    generate = reworded(body, id_prefix, chat.defaults | client.parser.preferred)
    sampling = generate["sampling_params"]
    sampling["max_new_tokens"] = getattr(body, limit)  # null runs to the end
    if not sampling.get("ignore_eos"):
        sampling["stop_token_ids"] = [
            *sampling.get("stop_token_ids", ()),
            *notation.stop_ids(expected),
        ]
    cause = _cause(constraint, names) if constraint else ""
    if constraint and body.continue_final_message:
        rule = f"cannot go with {cause}, whose grammar is that of a whole answer"
        raise OWN_NAMES.refuse("continue_final_message", rule, True)
    if constraint:
        sampling |= grammar_params(notation, constraint, expected.in_reasoning)
    generate["input_ids"] = client.parser.encode(names, "messages", prompt.text, False)
    generate["return_logprob"] = body.logprobs
    generate["top_logprobs_num"] = body.top_logprobs
    own_names = field_names(
        max_new_tokens=names.of(limit),
        input_ids=names.of("messages"),
        top_logprobs_num="top_logprobs",
        ebnf=cause,
    )
    requests = client.parser.parse(generate, own_names, fields).requests
    prompt_digest = digest(prompt.text)
    earlier_ids = body.call_ids
    answers = [Answer(tokenizer, notation, expected, prompt_digest, earlier_ids) for _ in requests]
    return ChatRequests(generate["rid"], prompt_digest, requests, answers)
