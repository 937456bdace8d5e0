"""Tools, schemas and /v1/responses on a live server, through the real `openai` package."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest

from deepseek_det.server.openai.responses_request import ResponsesRequest
from tests.chat.chats import TAGS, write_tokenizer
from tests.helpers import running_server

from ..calls import DETERMINISTIC, POISON, Api

openai = pytest.importorskip("openai")

FLAGS = [DETERMINISTIC, "--reasoning-parser", "qwen3", "--tool-call-parser", "qwen"]
FLAGS += ["--page-size", "64", "--preferred-sampling-params", '{"sampling_seed": 42}']
TEMPLATE = (
    "{{ tools | map(attribute='function.name') | join(' ') if tools }}{% for m in messages %}"
    "[{{ m.role }}{{ m.tool_call_id }}]{{ m.reasoning_content }}{{ m.content or '' }}"
    "{% for c in m.tool_calls %}{{ c.id + c.function.arguments }}{% endfor %}{% endfor %}"
    "[assistant]{{ '<think>' if thinking else '</think>' }}"
)
QUESTION = {"role": "user", "content": "Go."}


def token(tag):
    return str(520 - len(TAGS) + TAGS.index(tag))


# The thinking repeats one word until its penalty lets it end. JSON gets no white space.
BIAS = {"300": 90, token("</think>"): 70} | dict.fromkeys(("199", "200", "203", "222"), -50)
STEERING = {"logit_bias": BIAS, "frequency_penalty": 2}


class Move(pydantic.BaseModel):
    way: Literal["left", "right", "up", "down"]
    steps: Literal[1, 2, 3, 4, 5]


TOOL = openai.pydantic_function_tool(Move, name="move")
FLAT_TOOL = {"type": "function", **TOOL["function"]}
SHARED = {"model": "m", "temperature": 1.5, "parallel_tool_calls": False}
CHAT = SHARED | STEERING | {"max_tokens": 200, "reasoning_effort": "high"}
RESPONSE = SHARED | {
    "extra_body": STEERING,
    "max_output_tokens": 200,
    "reasoning": {"effort": "high"},
}


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    source = checkpoint("v3", num_hidden_layers=1)
    folder = shutil.copytree(source, tmp_path_factory.mktemp("agents") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return write_tokenizer(source, folder, "special")


@pytest.fixture(scope="module")
def agent_server(folder):
    with running_server(folder, *FLAGS) as server:
        yield server


@pytest.fixture
def api(agent_server):
    api = Api(agent_server)
    yield api
    api.wait_until_idle()
    assert "Traceback" not in agent_server.log


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture
def client(api):
    with client_of(api.server) as client:
        yield client


def chat_run(client, seed=42):
    """Two turns of calls and a last one of JSON. Every id enters the next prompt."""
    messages = [QUESTION]
    logprobs = []
    for choice in ("required", {"type": "function", "function": {"name": "move"}}, "none"):
        (reply,) = client.chat.completions.parse(
            messages=messages,
            tools=[TOOL],
            tool_choice=choice,
            response_format=Move,
            logprobs=True,
            seed=seed,
            **CHAT,
        ).choices
        assert reply.finish_reason == ("stop" if choice == "none" else "tool_calls")
        logprobs += [entry.logprob for entry in reply.logprobs.content]
        messages.append(reply.message.model_dump(warnings=False))
        for call in reply.message.tool_calls or []:
            steps = call.function.parsed_arguments.steps
            messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{steps} done"})
    assert isinstance(reply.message.parsed, Move)
    return messages, logprobs


def responses_run(client):
    items = [QUESTION]
    for choice in ("required", {"type": "function", "name": "move"}, "none"):
        response = client.responses.parse(
            input=items, tools=[TOOL], tool_choice=choice, text_format=Move, **RESPONSE
        )
        items += [item.model_dump(warnings=False, by_alias=True) for item in response.output]
        for call in (item for item in response.output if item.type == "function_call"):
            result = f"{call.parsed_arguments.steps} done"
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    assert isinstance(response.output_parsed, Move)
    return items


@pytest.mark.slow
def test_an_agents_run_is_the_same_after_a_restart(folder):
    runs = []
    for _ in range(2):
        with running_server(folder, *FLAGS) as server, client_of(server) as client:
            runs.append((chat_run(client), responses_run(client)))
    assert runs[0] == runs[1]


def test_an_agents_run_is_the_same_alone_and_in_a_crowd(client):
    messages, logprobs = chat_run(client)
    with ThreadPoolExecutor(4) as threads:
        crowd = [threads.submit(chat_run, client, seed) for seed in (1, 2, 42)]
        items = threads.submit(responses_run, client).result()
    assert crowd[2].result() == (messages, logprobs) != crowd[0].result()

    # And the two routes have the same conversation.
    ids = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert ids == [item["call_id"] for item in items if "output" in item] and len(set(ids)) == 2
    assert items[-1]["content"][0]["text"] == messages[-1]["content"]


def test_the_packages_stream_helper_rebuilds_calls_ids_and_usage(api, client):
    request = CHAT | {"messages": [QUESTION], "tools": [TOOL], "tool_choice": "required", "n": 2}
    request["extra_body"] = {"return_token_ids": True}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        rebuilt = stream.get_final_completion()
    prompt = api.ok(
        "/tokenize", {"messages": [QUESTION], "tools": [TOOL], "reasoning_effort": "high"}
    )
    thought = 0
    for choice, streamed in zip(whole.choices, rebuilt.choices, strict=True):
        calls = [
            [(call.id, call.function.arguments) for call in item.message.tool_calls]
            for item in (choice, streamed)
        ]
        assert calls[0] == calls[1] and choice.message.content is None
        own = [item for chunk in chunks for item in chunk.choices if item.index == choice.index]
        ids = choice.response_token_ids
        assert [token for item in own for token in item.response_token_ids] == ids
        assert own[0].prompt_token_ids == choice.prompt_token_ids == prompt["tokens"]
        thought += ids.index(int(token("</think>"))) + 1
    for usage in (whole.usage, rebuilt.usage):
        assert usage.completion_tokens_details.reasoning_tokens == usage.reasoning_tokens == thought


def test_a_completion_follows_a_schema_and_returns_its_ids(api):
    form = {"type": "json_schema", "json_schema": {"schema": TOOL["function"]["parameters"]}}
    body = {"prompt": [5], "max_tokens": 99, "logit_bias": BIAS, "response_format": form}
    (choice,) = api.ok("/v1/completions", body | {"return_token_ids": True})["choices"]
    assert Move.model_validate_json(choice["text"]) and choice["prompt_token_ids"] == [5]
    assert api.ok("/detokenize", {"tokens": choice["token_ids"]})["text"] == choice["text"]


@pytest.mark.parametrize(
    ("fields", "kinds", "status"),
    [
        ({"tools": [FLAT_TOOL], "tool_choice": "required"}, ["function_call"], "completed"),
        ({"text": {"format": {"type": "json_object"}}}, ["message"], "incomplete"),
    ],
)
def test_a_responses_events_are_valid_and_add_up_to_the_whole(api, fields, kinds, status):
    body = {"input": "Go.", "instructions": "Be brief.", "reasoning": {"effort": "low"}, **fields}
    body |= STEERING | {"parallel_tool_calls": False}
    if status == "incomplete":
        body |= {"logit_bias": BIAS | {"94": -50}, "max_output_tokens": 30}  # no closing brace
    whole = api.ok("/v1/responses", body)
    *frames, last, _ = api.call("/v1/responses", body | {"stream": True}).raw.decode().split("\n\n")
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.split("\n")[0] for frame in frames] == [f"event: {e['type']}" for e in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
    assert all(adapter.validate_python(event) for event in events) and last == "data: [DONE]"
    assert (events[-1]["type"], whole["status"]) == (f"response.{status}", status)
    assert events[-1]["response"]["output"] == whole["output"]
    assert [item["type"] for item in whole["output"]] == ["reasoning", *kinds]
    for item in whole["output"]:
        deltas = [e["delta"] for e in events if e.get("item_id") == item["id"] and "delta" in e]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] > 0


def test_instructions_and_a_first_developer_message_are_one_system_message(api):
    items = [{"role": "developer", "content": "b"}, QUESTION]
    response = api.ok(
        "/v1/responses", {"instructions": "a", "input": items, "max_output_tokens": 0}
    )
    assert response["usage"]["input_tokens"] == len("[system]a\n\nb[user]Go.[assistant]") + 1


def test_the_packages_responses_stream_parses_the_answer(client):
    with client.responses.stream(input="Go.", text_format=Move, **RESPONSE) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Move)


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}},
            ["response_format", "uniqueItems"],
        ),
        (
            "chat/completions",
            {"tools": [{"function": {"name": "f", "parameters": UNIQUE, "strict": True}}]},
            ["tools", "uniqueItems"],
        ),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "schema": UNIQUE}}},
            ["text.format", "uniqueItems"],
        ),
        ("responses", {"previous_response_id": "resp_1"}, ["previous_response_id", "stored"]),
        ("responses", {"modalities": ["audio"]}, ["modalities[0]"]),
        ("responses", {"truncation": "auto"}, ["truncation"]),
        ("responses", {"metadata": {"a": float("nan")}}, ["metadata.a"]),
        ("responses", {"n": 2}, ["n must"]),
        ("responses", {"max_output_tokens": 5120}, ["input has", "max_output_tokens"]),
        ("responses", {"input": []}, ["input", "empty"]),
        ("responses", {"input": [IMAGE]}, ["input[0].content[0].type"]),
        (
            "responses",
            {"input": [{"type": "item_reference", "id": "a"}]},
            ["input[0]", "types message"],
        ),
        ("responses", {"tools": [{"type": "computer"}]}, ["tools[0]", "types function"]),
        ("responses", {"include": ["message.output_text.logprobs"]}, ["include[0]"]),
    ],
)
def test_a_refusal_comes_before_a_stream_and_names_its_cause(api, route, fields, words, stream):
    body = {"input": "a"} if route == "responses" else {"messages": [QUESTION]}
    reply = api.call(f"/v1/{route}", body | fields | {"stream": stream})
    assert reply.status == 400 and all(word in reply.message for word in words), reply.raw


@pytest.mark.slow
def test_a_response_that_fails_says_so_in_its_last_event(strict):
    body = {"input": "a", "logit_bias": {str(POISON): 1e3}}
    assert strict.call("/v1/responses", body).status == 500
    frames = strict.call("/v1/responses", body | {"stream": True}).raw.decode().split("\n\n")
    assert frames[-3].startswith("event: response.failed") and "not finite" in frames[-3]


def test_tokenize_takes_a_prompt_or_messages(api):
    assert "either" in api.call("/tokenize", {"prompt": "a", "messages": [QUESTION]}).message
    tokens = api.ok("/tokenize", {"messages": [QUESTION]})["tokens"]
    text = api.ok("/detokenize", {"tokens": tokens, "skip_special_tokens": False})["text"]
    assert text == "[user]Go.[assistant]</think>"


def test_the_server_reports_its_parser_and_the_flag_that_it_ignores(api):
    assert api.ok("/model_info")["tool_call_parser"] == "qwen"
    assert api.server.log.count("Ignoring --page-size: ") == 1


def test_an_answers_items_make_one_message():
    def said(text):
        return {"role": "assistant", "content": text}

    thought = {"type": "reasoning", "content": "so"}
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "r"}
    items = [QUESTION, thought, said("a"), call, said("b"), result, said("c"), said("d"), thought]
    messages = ResponsesRequest.read({"input": items}).conversation().messages
    assert [(item.role, item.reasoning, item.texts, len(item.calls)) for item in messages] == [
        ("user", None, ["Go."], 0),
        ("assistant", "so", ["ab"], 1),
        ("tool", None, ["r"], 0),
        ("assistant", None, ["c"], 0),
        ("assistant", None, ["d"], 0),
        ("assistant", "so", None, 0),
    ]
