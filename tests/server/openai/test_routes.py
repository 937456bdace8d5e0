"""Through the real `openai` package."""

import pytest

from deepseek_det.chat.chat import Chat
from deepseek_det.config.server_args import ServerArgs
from deepseek_det.generation.native_reply import as_plain
from deepseek_det.generation.recorded import request_json
from deepseek_det.generation.request_output import RequestOutput, Update
from deepseek_det.scheduler.request import OutputDelta
from deepseek_det.server.apis import APIS
from deepseek_det.server.openai.completions import CompletionRenderer, CompletionRequest
from tests.helpers import scored_output, small_engine

from ..calls import KEY, POISON, THINK_END

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # its word for /v1/completions

HELLO = [{"role": "user", "content": "hi"}]
HELLO_TEXT = "user: hi\nassistant:"
PLAIN = {"separate_reasoning": False}


@pytest.fixture
def client(api):
    with openai.OpenAI(base_url=f"{api.server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_model_is_listed_under_its_served_name(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("org/tiny", 5120)
    ]
    assert client.models.retrieve("org/tiny").id == "org/tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


@pytest.mark.parametrize("seed", [None, 0, -5, 2**63 - 1])
def test_a_seed_means_the_same_on_every_route(api, client, seed):
    shared = {
        "temperature": 1.5,
        "top_p": 0.9,
        "n": 2,
        "frequency_penalty": 0.5,
        "logit_bias": {"300": 3},
    }
    extra = {"top_k": 100, "repetition_penalty": 1.1}
    native = api.generate(HELLO_TEXT, shared | extra | {"sampling_seed": seed, "min_new_tokens": 3})
    common = {"model": "org/tiny", "max_tokens": 8, "seed": seed, **shared}
    text = client.completions.create(
        prompt=HELLO_TEXT, logprobs=0, extra_body=extra | {"min_tokens": 3}, **common
    )
    chat = client.chat.completions.create(
        messages=HELLO, logprobs=True, extra_body=extra | PLAIN | {"min_tokens": 3}, **common
    )
    expected = [
        (r["text"], [logprob for logprob, _ in scored_output(r)], r["meta_info"]["sampling_seed"])
        for r in native
    ]
    assert [(c.text, c.logprobs.token_logprobs, c.seed) for c in text.choices] == expected
    assert [
        (c.message.content, [e.logprob for e in c.logprobs.content], c.seed) for c in chat.choices
    ] == expected
    assert expected[0] != expected[1]
    assert (
        text.system_fingerprint == chat.system_fingerprint == api.ok("/model_info")["fingerprint"]
    )
    tokens = sum(len(result["output_ids"]) for result in native)
    for usage in (text.usage, chat.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
            20,
            tokens,
            20 + tokens,
        )


def test_chats_follow_the_models_defaults_and_completions_do_not(api, client):
    chat = client.chat.completions.create(
        model="m", messages=HELLO, max_completion_tokens=16, extra_body=PLAIN
    )
    text = client.completions.create(model="m", prompt=HELLO_TEXT)
    by_model, plain = (
        api.generate(HELLO_TEXT, {"max_new_tokens": 16} | s)
        for s in ({"temperature": 0.6, "top_p": 0.95}, {})
    )
    assert (
        chat.choices[0].message.content == by_model["text"] != plain["text"] == text.choices[0].text
    )


def test_a_chat_without_a_limit_runs_until_it_stops(client):
    reply = client.chat.completions.create(
        model="m", messages=HELLO, logit_bias={"1": 100}, extra_body={"min_tokens": 130}
    )
    assert (
        reply.usage.completion_tokens,
        reply.choices[0].finish_reason,
        reply.choices[0].matched_stop,
    ) == (
        131,
        "stop",
        1,
    )


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(api, client, max_tokens):
    prompts = [[300, 301, 302], [303]]
    reply = client.completions.create(
        model="m", prompt=prompts, max_tokens=max_tokens, echo=True, logprobs=2, temperature=0
    )
    native = api.generate(
        prompts,
        {"max_new_tokens": max_tokens, "temperature": 0},
        logprob_start_len=0,
        top_logprobs_num=2,
    )
    for choice, prompt, result in zip(reply.choices, prompts, native, strict=True):
        meta = result["meta_info"]
        found = choice.logprobs
        assert choice.text == "".join(f" w{token}" for token in prompt) + result["text"]
        assert found.token_logprobs == [
            entry[0] for entry in meta["input_token_logprobs"] + meta["output_token_logprobs"]
        ]
        best = [
            top and top[0][0] for top in meta["input_top_logprobs"] + meta["output_top_logprobs"]
        ]
        assert [top and max(top.values()) for top in found.top_logprobs] == best
        for token, offset in zip(found.tokens, found.text_offset, strict=True):
            assert choice.text.startswith(token, offset) or token.startswith("bytes:")


def test_streamed_completions_add_up_to_the_whole_across_split_characters_and_stop_strings(
    api, client
):
    pieces = api.ok("/tokenize", {"prompt": "éü中x", "add_special_tokens": False})["tokens"]
    request = {
        "model": "m",
        "prompt": ["a", "é"],
        "max_tokens": 24,
        "n": 4,
        "temperature": 20,
        "echo": True,
        "logprobs": 1,
        "logit_bias": {str(token): 400 for token in pieces},
        "stop": ["xx", "éx", "ü\ufffdx"],
    }
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert {choice.finish_reason for choice in whole.choices} == {"stop", "length"}
    assert any(set(choice.text[1:]) & set("éü中") for choice in whole.choices)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        for name, column in choice.logprobs:
            assert [item for piece in own for item in getattr(piece.logprobs, name)] == column
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


@pytest.mark.parametrize("stream_reasoning", [True, False])
def test_reasoning_is_split_off_whole_and_streamed(client, stream_reasoning):
    request = {
        "model": "m",
        "messages": HELLO,
        "max_tokens": 16,
        "n": 6,
        "temperature": 3,
        "logprobs": True,
        "top_logprobs": 2,
        "logit_bias": {str(THINK_END): 12},
    }
    raw = client.chat.completions.create(**request, extra_body=PLAIN)
    whole = client.chat.completions.create(**request)
    chunks = list(
        client.chat.completions.create(
            **request, stream=True, extra_body={"stream_reasoning": stream_reasoning}
        )
    )
    assert any(
        choice.message.reasoning_content and choice.message.content for choice in whole.choices
    )
    for plain, choice in zip(raw.choices, whole.choices, strict=True):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        thoughts = [piece.delta.reasoning_content for piece in own if piece.delta.reasoning_content]
        assert (
            plain.message.content.partition("</think>")[::2]
            == (choice.message.reasoning_content or "", choice.message.content)
            == ("".join(thoughts), "".join(piece.delta.content for piece in own))
        )
        assert stream_reasoning or len(thoughts) <= 1
        assert [piece.delta.role for piece in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [
            entry for piece in own for entry in piece.logprobs.content
        ] == choice.logprobs.content
        assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)


def test_the_packages_own_stream_helper_rebuilds_the_reply(client):
    request = {"model": "m", "messages": HELLO, "max_tokens": 8, "extra_body": PLAIN}
    with client.chat.completions.stream(**request) as stream:
        rebuilt = stream.until_done().current_completion_snapshot.choices[0].message
    assert (rebuilt.role, rebuilt.content) == (
        "assistant",
        client.chat.completions.create(**request).choices[0].message.content,
    )


def test_what_the_router_and_other_clients_add_is_tolerated(api):
    added = {
        "separate_reasoning": True,
        "stream_reasoning": True,
        "continue_final_message": False,
        "logprobs": False,
        "return_hidden_states": False,
        "no_stop_trim": False,
        "skip_special_tokens": True,
        "tools": [],
        "reasoning_effort": "",
        "user": "me",
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "stop": None,
        "store": False,
    }
    body = {"messages": HELLO, "max_tokens": 4}
    assert (
        api.ok("/v1/chat/completions", body | added)["choices"]
        == api.ok("/v1/chat/completions", body)["choices"]
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        *[
            (route, field, value)
            for route in ("completions", "chat/completions")
            for field, value in [
                ("seed", 2**63),
                ("max_tokens", -1),
                ("max_tokens", 5120),
                ("min_tokens", 9),
                ("n", 0),
                ("top_p", 0),
                ("logit_bias", {"9999": 1}),
                ("response_format", {"type": "yaml"}),
                ("regex", "a+"),
                ("stream_options", {"include_usage": 1}),
                ("model", 5),
                ("logprobs", "yes"),
            ]
        ],
        ("completions", "add_special_tokens", False),
        ("chat/completions", "enable_thinking", False),
        ("chat/completions", "response_format", {"json_schema": {"name": "a"}}),
        ("completions", "prompt", None),
        ("completions", "prompt", [520]),
        ("completions", "prompt", ["a", 2]),
        ("completions", "prompt", ""),
        ("completions", "suffix", "end"),
        ("completions", "best_of", 3),
        ("chat/completions", "tools", [{"type": "function"}]),
        ("chat/completions", "tool_choice", "required"),
        ("chat/completions", "reasoning_effort", "none"),
        ("chat/completions", "top_logprobs", 2),
        ("chat/completions", "max_completion_tokens", 1.5),
        ("chat/completions", "messages", [{"role": "user", "content": "a" * 5120}]),
    ],
)
def test_a_refusal_names_the_field_as_the_user_spelled_it(api, route, field, value, stream):
    body = {"prompt": "a"} if route == "completions" else {"messages": HELLO}
    reply = api.call(f"/v1/{route}", body | {"max_tokens": 4, "stream": stream, field: value})
    assert reply.status == 400 and field in reply.message and "sampling_params" not in reply.message


def test_a_chat_that_may_make_too_many_log_probs_is_told_to_set_max_tokens(api):
    body = {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "n": 400}
    reply = api.call("/v1/chat/completions", body)
    assert reply.status == 400
    assert "top_logprobs" in reply.message
    assert "set max_tokens, which counts as 5100 if unset" in reply.message


def test_half_a_character_has_its_bytes_and_an_entry_of_its_own(api, client):
    halves = api.ok("/tokenize", {"prompt": "鬱é", "add_special_tokens": False})["tokens"]
    bias = {str(token): 100 - 10 * rank for rank, token in enumerate(halves)}
    common = {"model": "m", "max_tokens": 1, "temperature": 0, "logit_bias": bias}
    chat = client.chat.completions.create(messages=HELLO, logprobs=True, top_logprobs=5, **common)
    (entry,) = chat.choices[0].logprobs.content
    assert entry.bytes == [0xE9]
    assert sorted(top.bytes[0] for top in entry.top_logprobs) == sorted("鬱é".encode())
    text = client.completions.create(prompt="a", logprobs=5, **common).choices[0].logprobs
    assert set(text.top_logprobs[0]) == {f"bytes:\\x{byte:x}" for byte in "鬱é".encode()}


def test_an_echo_of_a_special_token_keeps_the_offsets_after_it(client):
    reply = client.completions.create(
        model="m", prompt="a<eos>b", max_tokens=0, echo=True, logprobs=0
    )
    assert reply.choices[0].logprobs.tokens == ["<bos>", "a", "<eos>", "b"]
    assert reply.choices[0].logprobs.text_offset == [0, 0, 1, 6]


def test_errors_reach_the_package_as_its_own_kinds(strict):
    with openai.OpenAI(base_url=f"{strict.server.url}/v1", api_key=KEY, max_retries=0) as client:
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.BadRequestError, match="temperature"):
            client.completions.create(model="m", prompt="a", temperature=-1)
        with pytest.raises(openai.InternalServerError, match="not finite"):
            client.completions.create(model="m", prompt=[POISON])
        with pytest.raises(openai.APIError, match="not finite"):
            list(client.completions.create(model="m", prompt=[POISON], stream=True))


def test_the_chat_template_flag_replaces_the_models(strict):
    assert strict.ok("/v1/chat/completions", {"messages": HELLO, "max_tokens": 0})["usage"][
        "prompt_tokens"
    ] == len("hi")


def test_add_generation_prompt_false_reaches_the_template(strict):
    body = {"messages": HELLO, "max_tokens": 0, "add_generation_prompt": False}
    assert strict.ok("/v1/chat/completions", body)["usage"]["prompt_tokens"] == len("hi.")


BODIES = {
    "/v1/completions": {"prompt": HELLO_TEXT, "max_tokens": 8},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 8},
    "/v1/responses": {"input": "hi", "max_output_tokens": 8},
}


def first_answer(reply):
    answer = reply.get("choices", [reply])[0]
    text = [answer.get(key) for key in ("text", "message", "output")]
    return answer["seed"], answer["sample_index"], text


@pytest.mark.parametrize("route", BODIES)
def test_a_repeat_without_a_seed_gets_a_new_sample_that_can_be_asked_for_again(strict, route):
    body = BODIES[route] | {"temperature": 2, "logit_bias": {str(POISON): -1e3}}
    strict.ok("/reset_sample_counts", {})
    first, second = (first_answer(strict.ok(route, body)) for _ in range(2))
    assert (first[1], second[1]) == (0, 1) and first[2] != second[2]
    assert first_answer(strict.ok(route, body | {"seed": second[0], "sample_index": 1})) == second
    strict.ok("/reset_sample_counts", {})
    assert first_answer(strict.ok(route, body)) == first


@pytest.mark.parametrize("route", BODIES)
def test_an_adapter_is_refused_and_any_other_model_name_is_taken(api, route):
    reply = api.call(route, BODIES[route] | {"model": "org/tiny:adapter"})
    assert reply.status == 400 and "LoRA" in reply.message
    assert api.ok(route, BODIES[route] | {"model": "any"})["model"] == "org/tiny"


@pytest.mark.parametrize("route", [*BODIES, "/generate"])
def test_a_cache_salt_reaches_the_engine(make_builder, route):
    builder = make_builder()
    chat = Chat(builder.tokenizer, ServerArgs("unused", sampling_defaults="openai"))
    body = BODIES.get(route, {"text": "a"}) | {"cache_salt": "tenant"}
    (sample,) = APIS[route].read(builder, chat, body).samples
    assert sample.request.cache_salt == "tenant" and "tenant" not in str(request_json(sample))


def test_each_prompt_of_a_reply_names_the_versions_that_answered_it(make_builder):
    builder = make_builder()
    renderer = CompletionRenderer(builder, None, {"prompt": ["a", "b"]})
    outputs = [RequestOutput(s, i, builder.tokenizer) for i, s in enumerate(renderer.samples)]
    outputs[1].apply(OutputDelta(0, [300], weight_version="old"))
    for output, version in zip(outputs, ["old", "new"], strict=True):
        output.apply(OutputDelta(0, [300], weight_version=version, finish="length"))
    reply = as_plain(renderer.whole(list(map(Update, outputs))))
    first, second = reply["choices"]
    assert first["weight_version"] == "old" and reply["metadata"] == {"weight_version": None}
    assert [span["version"] for span in second["weight_versions"]] == ["old", "new"]


def test_without_the_flag_the_log_and_the_fingerprint_say_so(make_builder, model, caplog):
    with small_engine(model, enable_deterministic_inference=False):
        assert "NOT deterministic" in caplog.text
    builder = make_builder(enable_deterministic_inference=False)
    head = CompletionRequest.read({"prompt": "a"}).head(builder, "")
    assert head["system_fingerprint"].startswith("nondeterministic-")
