"""Anthropic's API, and the tools that Codex sends to /v1/responses, on live servers."""

import json

import pytest

from deepseek_det import RequestError
from deepseek_det.chat.encodings import deepseek_v41
from deepseek_det.server.anthropic.request import MessagesRequest
from deepseek_det.server.apis import APIS
from deepseek_det.server.openai.responses_tools import CustomInput
from tests.chat.chats import CITY
from tests.chat.conftest import route  # noqa: F401
from tests.chat.test_deepseek_v4 import TEMPLATES
from tests.helpers import running_server

from ..calls import DETERMINISTIC, KEY, POISON, Api
from .scripted import CUT, calling, write_scripted

MESSAGES = "/v1/messages"
LONG = [f'{number} 🙂 "{"long " * 30}\n' for number in range(8)]
SCRIPTS = {
    "weather": [calling("Ask.", "get", city="Oslo"), f"<think>So.</think>It is{CUT} sunny."],
    "long": [calling("Write.", "files::write", input=CUT.join(LONG))],
}
TOOLS = [{"name": "get", "description": "Weather", "input_schema": CITY}]
ASK = {"role": "user", "content": "Script weather."}


@pytest.fixture(scope="module")
def scripted(smollm, tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("scripted"), smollm, SCRIPTS)
    with running_server(folder, DETERMINISTIC, "--context-length", 2048) as server:
        yield Api(server)
        assert "Traceback" not in server.log


def events_of(reply):
    frames = [frame.split("\n") for frame in reply.raw.decode().split("\n\n")[:-1]]
    events = [json.loads(lines[1][6:]) for lines in frames if lines != ["data: [DONE]"]]
    assert [lines[0] for lines in frames[: len(events)]] == [f"event: {e['type']}" for e in events]
    return events


def test_a_conversation_is_the_same_as_on_the_chat_route(scripted):
    body = {"system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}]}
    body |= {"tools": [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]}
    body |= {"max_tokens": 32000}  # far beyond the context
    first = scripted.ok(MESSAGES, body | {"messages": [ASK]})
    thinking, call = first["content"]
    assert (thinking["thinking"], call["input"]) == ("Ask.", {"city": "Oslo"})
    assert first["stop_reason"] == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "sun"}
    answer = {"role": "assistant", "content": first["content"]}
    body["messages"] = [ASK, answer, {"role": "user", "content": [result]}]
    second = scripted.ok(MESSAGES, body)
    assert (second["content"][1]["text"], second["stop_reason"]) == ("It is sunny.", "end_turn")
    usage = second["usage"]
    assert usage["cache_read_input_tokens"] > 200
    prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert scripted.ok(f"{MESSAGES}/count_tokens", body) == {"input_tokens": prompt_tokens}

    function = {"name": "get", "description": "Weather", "parameters": CITY}
    chat = {
        "messages": [{"role": "system", "content": "S"}, ASK],
        "tools": [{"function": function}],
    }
    message = scripted.ok("/v1/chat/completions", chat)["choices"][0]["message"]
    assert message["tool_calls"][0]["id"] == call["id"]  # which is a hash of the prompt
    chat["messages"] += [message, {"role": "tool", "tool_call_id": call["id"], "content": "sun"}]
    assert scripted.ok("/tokenize", chat)["count"] == prompt_tokens


def test_random_weights_give_the_chat_routes_words(api):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 24}
    (choice,) = api.ok("/v1/chat/completions", body | {"seed": 1})["choices"]
    same, other = (api.ok(MESSAGES, body | {"seed": seed}) for seed in (1, 2))
    assert same["content"][0]["thinking"] == choice["message"]["reasoning_content"]
    assert same["content"] != other["content"] and same["stop_reason"] == "max_tokens"


def test_a_stream_builds_the_same_blocks(scripted):
    body = {"messages": [ASK], "tools": TOOLS}
    whole = scripted.ok(MESSAGES, body)
    reply = scripted.call(MESSAGES, body | {"stream": True})
    start, *events, ending, stop = events_of(reply)
    assert (start["type"], stop["type"]) == ("message_start", "message_stop")
    assert b"[DONE]" not in reply.raw and ending["delta"]["stop_reason"] == "tool_use"
    blocks = [event["content_block"] for event in events if "content_block" in event]
    assert sum(event["type"] == "content_block_stop" for event in events) == len(blocks)
    for event in (event for event in events if "delta" in event):
        _, (key, text) = event["delta"].items()
        blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + text
    blocks[1]["input"] = json.loads(blocks[1].pop("partial_json"))
    assert blocks == whole["content"]


def test_stop_sequences_and_the_contexts_end_are_named(scripted, strict):
    messages = [ASK, {"role": "assistant", "content": "A"}, ASK]
    reply = scripted.ok(MESSAGES, {"messages": messages, "stop_sequences": ["sun"]})
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "sun")
    body = {"messages": [{"role": "user", "content": "a" * 3998}], "max_tokens": 9}
    reply = strict.ok(MESSAGES, body | {"ignore_eos": True})
    assert reply["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize("words", [3000, 50_000])
def test_an_overflow_is_worded_as_agents_expect(scripted, words):
    messages = [{"role": "user", "content": "word " * words}]
    for path, key in (("/v1/chat/completions", "messages"), ("/v1/responses", "input")):
        error = scripted.call(path, {key: messages}).json["error"]
        assert error["code"] == "context_length_exceeded"
        assert "This model's maximum context length is 2048 tokens" in error["message"]
    message = scripted.call(MESSAGES, {"messages": messages}).message
    assert message.startswith("prompt is too long: ")
    assert words > 3000 or "tokens > 2048 maximum" in message


def saying(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (saying(IMAGE), "messages[0].content[0].type must be text: could not process image"),
        (saying({"type": "document"}), "must have one of the types text"),
        (saying({"type": "thinking", "thinking": "a"}), "content[0] cannot be in a message"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type must be custom"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice must have a name"),
        ({"context_management": {"edits": [{"type": "compact"}]}}, "context_management.edits[0]"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
    ],
)
def test_a_refusal_has_anthropics_shape_and_names_its_cause(scripted, fields, words):
    reply = scripted.call(MESSAGES, {"messages": [ASK]} | fields)
    assert (reply.status, reply.json["type"]) == (400, "error")
    assert reply.json["error"]["type"] == "invalid_request_error" and words in reply.message


def test_the_key_and_a_streams_failure_belong_to_the_api(strict):
    body = {"messages": [ASK], "max_tokens": 3}
    keyless = Api(strict.server)
    assert keyless.call(MESSAGES, body, headers={"x-api-key": KEY}).status == 200
    refused = keyless.call(f"{MESSAGES}/count_tokens", body, headers={"x-api-key": "wrong"})
    assert (refused.status, refused.json["error"]["type"]) == (401, "authentication_error")
    assert keyless.call("/flush_cache", headers={"x-api-key": KEY}).status == 401
    failing = body | {"stream": True, "logit_bias": {str(POISON): 1e3}}
    assert events_of(strict.call(MESSAGES, failing))[-1]["error"]["type"] == "api_error"


def test_a_later_system_message_keeps_its_place(route):  # noqa: F811
    late = {"role": "system", "content": "Late."}
    for template, expected in (
        (deepseek_v41.encode, "weather.<｜System｜>Late."),
        (TEMPLATES["official"], "weather.\n\n<system-reminder>\nLate.\n</system-reminder>"),
    ):
        chat = route("added", template).chat
        conversation = MessagesRequest.read({"messages": [ASK, late]}).conversation(chat)
        assert expected in chat.prompt(conversation, 10**6).text


def test_a_last_answer_is_continued_as_an_answer(route):  # noqa: F811
    chat = route("added", deepseek_v41.encode).chat
    body = MessagesRequest.read({"messages": [ASK, {"role": "assistant", "content": "{"}]})
    assert chat.prompt(body.conversation(chat), 10**6).text.endswith("<｜Assistant｜></think>{")


def test_an_image_in_a_tools_result_is_refused_on_every_route(route):  # noqa: F811
    served = route("added", deepseek_v41.encode)
    function = {"name": "f", "arguments": "{}"}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    bodies = {
        MESSAGES: [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}],
        "/v1/chat/completions": [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
            {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url"}]},
        ],
        "/v1/responses": [
            {"type": "function_call", "call_id": "a", **function},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]},
        ],
    }
    for path, items in bodies.items():
        body = {"input" if path == "/v1/responses" else "messages": [ASK, *items]}
        with pytest.raises(RequestError, match="could not process image"):
            APIS[path].read(served.builder, served.chat, body)


def test_a_pdf_is_refused_in_a_result_and_from_a_user():
    pdf = {"type": "document", "source": {"media_type": "application/pdf", "data": ""}}
    for block in (pdf, {"type": "tool_result", "tool_use_id": "a", "content": [pdf]}):
        with pytest.raises(RequestError, match="could not process PDF"):
            MessagesRequest.read(saying(block))


def test_a_model_that_cannot_think_takes_a_request_that_allows_it(strict):
    body = {"messages": [ASK], "max_tokens": 1, "output_config": {"effort": "high"}}
    assert strict.call(MESSAGES, body | {"thinking": {"type": "adaptive"}}).status == 200


def test_a_custom_tool_in_a_namespace_streams_its_input(scripted):
    form = {"type": "grammar", "syntax": "regex", "definition": r"([0-9] [^\n]*\n)+"}
    tool = {"type": "custom", "name": "write", "format": form}
    tools = [{"type": "namespace", "name": "files", "tools": [tool]}, {"type": "web_search"}]
    body = {"input": "Script long.", "tools": tools, "store": True, "modalities": ["text"]}
    body |= {"client_metadata": {"a": "b"}, "prompt_cache_retention": "24h", "stream": True}
    events = events_of(scripted.call("/v1/responses", body))
    _, call = events[-1]["response"]["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("custom_tool_call", "files", "write")
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == call["input"] == "".join(LONG) and len(deltas) > 1


@pytest.mark.parametrize("size", [1, 5, 1000])
def test_a_custom_input_is_decoded_wherever_it_is_cut(size):
    text = 'a\\"\n🙂é' * 3
    start, rest = '{"input": "', json.dumps(text)[1:] + "}"
    decoder = CustomInput(start)
    pieces = [start, *(rest[at : at + size] for at in range(0, len(rest), size))]
    assert "".join(map(decoder.read, pieces)) == text
