"""Turns a conversation of any API into samples, each with the parser of its answer."""

from typing import NamedTuple

from ..errors import RequestError
from ..generation import limits
from ..generation.builder import RequestBuilder
from ..generation.generation import Generation, Grammar, Reports, Sample
from ..generation.protocol import Sampling, refusal
from ..generation.schemas import Schema
from .chat import Chat
from .conversation import Conversation
from .grammars.answer_grammar import AnswerRules, answer_grammar
from .parsers.answer import AnswerParser, short_id
from .parsers.answer_format import AnswerFormat
from .parsers.reader import Expected
from .tools import Function, check_json, schema_rule

NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
NO_REPORTS = Reports()


class ChatSamples(NamedTuple):
    samples: list[Sample]
    parsers: list[AnswerParser]


def _arguments_schema(function: Function, is_enforced: bool, field: str) -> Schema:
    schema = NO_ARGUMENTS if function.parameters is None else function.parameters
    if not is_enforced:
        schema = {}
    if schema.get("type", "object") != "object":
        raise refusal(field, "must have parameters of the type object", schema["type"])
    schema = {"type": "object", **schema}
    check_json(schema, field, limits.GRAMMAR_LENGTH)
    return schema


def _rules(conversation: Conversation, answer_format: AnswerFormat) -> AnswerRules | None:
    """Return what the answer is held to, or None if the model may write what it likes."""
    tools = conversation.offered_tools
    schema = conversation.answer_schema
    must_call = conversation.tool_mode == "required"
    one_call = conversation.named_tool is not None or not conversation.parallel_calls
    limits_calls = bool(tools) and one_call and answer_format.has_parallel_calls
    if schema is None and not (must_call or limits_calls or any(tool.strict for tool in tools)):
        return None
    content = None if schema is None else schema_rule(schema, conversation.schema_field)
    arguments = {
        tool.name: _arguments_schema(tool, must_call or tool.strict, f"tools[{index}]")
        for index, tool in enumerate(tools)
        if conversation.named_tool in (None, tool.name)
    }
    content = None if must_call else content
    return AnswerRules(content=content, arguments=arguments, must_call=must_call, one_call=one_call)


def _grammar(
    conversation: Conversation, answer_format: AnswerFormat, rules: AnswerRules, expected: Expected
) -> Grammar:
    causes = [conversation.schema_field] * bool(rules.content) + ["tools"] * bool(rules.arguments)
    field = " with ".join(causes)
    if conversation.continue_final_message:
        rule = f"cannot go with {field}, whose grammar is that of a whole answer"
        raise refusal("continue_final_message", rule, True)
    source, start_ids = answer_grammar(answer_format, rules, expected.in_reasoning)
    if len(source) > limits.GRAMMAR_LENGTH:
        raise RequestError(
            f"the grammar of {field} may have at most {limits.GRAMMAR_LENGTH} characters"
        )
    return Grammar(source, field, start_ids)


def chat_samples(
    builder: RequestBuilder,
    chat: Chat,
    conversation: Conversation,
    *,
    sampling: Sampling,
    rid: str,
    stream: bool,
    cache_salt: str,
    reports: Reports = NO_REPORTS,
    may_end_early: bool = False,
) -> ChatSamples:
    tokenizer = builder.tokenizer_for("this route")
    answer_format = chat.answer_format
    prompt = chat.prompt(conversation, builder.longest_text)
    rules = _rules(conversation, answer_format)
    expected = Expected(
        tools={tool.name: tool.parameters or {} for tool in conversation.offered_tools},
        in_reasoning=answer_format.starts_in_reasoning(prompt.in_reasoning),
        separate_reasoning=conversation.separate_reasoning,
        is_continued=conversation.continue_final_message,
        is_formatted=rules is not None and rules.content is not None,
    )
    generation = Generation(
        prompt=prompt.text,
        prompt_field=conversation.messages_field,
        sampling=sampling,
        rid=rid,
        stream=stream,
        cache_salt=cache_salt,
        reports=reports,
        may_end_early=may_end_early,
        grammar=_grammar(conversation, answer_format, rules, expected) if rules else None,
        conversation=conversation,
        quoted=prompt.quoted,
        defaults=chat.defaults,
        end_ids=answer_format.end_ids(expected),
    )
    samples = builder.samples([generation])
    prompt_digest = short_id(prompt.text)
    earlier_ids = conversation.call_ids
    parsers = [
        AnswerParser(tokenizer, answer_format, expected, prompt_digest, earlier_ids)
        for _ in samples
    ]
    return ChatSamples(samples, parsers)
