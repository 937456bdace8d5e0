import base64
import json
import re
import subprocess
import sys
from array import array

import pytest

from deepseek_det.generation.native_request import KEYS, SAMPLING_KEYS
from tests.helpers import child_environment, random_prompt, scored_output, small_engine

from .calls import ENDLESS, POISON, finish, lasting, wait_until

EVERY_SETTING = {
    "max_new_tokens": 12,
    "min_new_tokens": 4,
    "temperature": 0.8,
    "top_k": 50,
    "top_p": 0.9,
    "min_p": 0.01,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.3,
    "repetition_penalty": 1.2,
    "logit_bias": {"1": 9, "300": 2.5},
    "sampling_seed": -(2**63),
    "n": 2,
}
EVERY_REPORT = {
    "return_logprob": True,
    "logprob_start_len": 1,
    "top_logprobs_num": 3,
    "token_ids_logprob": [1, 7],
    "return_text_in_logprobs": True,
    "return_routed_experts": True,
}


def test_http_gives_the_bits_of_the_offline_engine(api, model):
    label = api.ok("/model_info")["weight_version"]
    with small_engine(model, enable_return_routed_experts=True, weight_version=label) as engine:
        expected = engine.generate(["Hello", "中文"], EVERY_SETTING, **EVERY_REPORT)
        assert api.ok("/model_info")["fingerprint"] == engine.fingerprint
    found = api.generate(["Hello", "中文"], EVERY_SETTING, **EVERY_REPORT)
    assert list(map(lasting, found)) == list(map(lasting, expected)) and len(found) == 4
    meta = found[0]["meta_info"]
    experts = array("i", base64.b64decode(meta["routed_experts"]))
    assert len(experts) == 2 * 3 * (meta["prompt_tokens"] + meta["completion_tokens"] - 1)


def test_a_stream_grows_to_the_unstreamed_answer(api):
    body = {
        "text": ["a", "bc"],
        "sampling_params": {"max_new_tokens": 40, "n": 2, "temperature": 3},
        **EVERY_REPORT,
    }
    whole = api.ok("/generate", body)
    events = api.call("/generate", body | {"stream": True}, "PUT").events
    assert any("\ufffd" in result["text"] for result in whole)
    for index, expected in enumerate(whole):
        *earlier, last = (event for event in events if event["index"] == index)
        assert lasting(last) == lasting(expected)
        assert all(
            expected["text"].startswith(e["text"]) and not e["meta_info"]["finish_reason"]
            for e in earlier
        )


def test_an_incremental_streams_events_add_up_to_the_unstreamed_answer(strict):
    sampling = {"max_new_tokens": 30, "n": 2, "temperature": 3, "logit_bias": {str(POISON): -1e3}}
    body = {"text": "abc", "sampling_params": sampling | {"sampling_seed": 1}, **EVERY_REPORT}
    body |= {"return_routed_experts": False, "top_logprobs_num": 400}  # so some go by a thread
    events = strict.call("/generate", body | {"stream": True}).events
    for index, whole in enumerate(strict.ok("/generate", body)):
        own = [lasting(event) for event in events if event["index"] == index]
        expected = lasting(whole)
        assert len(own) > 1 and own[-1].keys() == expected.keys()
        for key, value in expected.items():
            if key == "text":
                assert "".join(event[key] for event in own) == value
            elif key.startswith("output_") and isinstance(value, list):
                assert [item for event in own for item in event[key]] == value
            else:
                assert own[-1][key] == value
        assert own[0]["input_top_logprobs"] == expected["input_top_logprobs"]
        assert not any("input_top_logprobs" in event for event in own[1:-1])


def test_every_event_of_a_cumulative_stream_has_a_large_prompts_whole_table(api):
    body = {
        "input_ids": random_prompt(20),
        "sampling_params": {"max_new_tokens": 6, "ignore_eos": True},
        "return_logprob": True,
        "logprob_start_len": 0,
        "top_logprobs_num": 500,
    }
    whole = lasting(api.ok("/generate", body))
    events = [lasting(event) for event in api.call("/generate", body | {"stream": True}).events]
    assert events[-1] == whole
    for event in events:
        assert event["input_top_logprobs"] == whole["input_top_logprobs"]
        count = event["completion_tokens"]
        assert event["output_top_logprobs"] == whole["output_top_logprobs"][:count]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_cuts_the_text_and_ends_the_job(api, stream):
    sampling = {"max_new_tokens": 16, "logit_bias": {str(token): 50 for token in range(300, 400)}}
    text = api.generate("a", sampling)["text"]
    stop = text[22:33]
    body = {
        "text": "a",
        "sampling_params": sampling | {"stop": ["never", stop], "max_new_tokens": None},
    }
    reply = api.call("/generate", body | {"stream": stream})
    last = reply.events[-1] if stream else reply.json
    assert (last["text"], len(last["output_ids"])) == (text[:22], 7)
    assert last["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}


def test_the_cache_is_used_until_it_is_flushed(api, server):
    prompt = random_prompt(100)
    assert api.generate(prompt, {"max_new_tokens": 0})["output_ids"] == []
    warm = api.generate(prompt)
    assert api.call("/flush_cache", b"").raw.startswith(b"Cache flushed.")
    cold = api.generate(prompt)
    assert (warm["meta_info"]["cached_tokens"], cold["meta_info"]["cached_tokens"]) == (99, 0)
    assert scored_output(warm) == scored_output(cold)
    assert "Prefill batch, #new-seq: 1, #new-token: 1, #cached-token: 99," in server.log


def test_a_flush_is_refused_while_requests_run_unless_it_may_wait(api):
    running = api.begin("/generate", ENDLESS)
    api.wait_for_requests(1)
    assert "1 requests are running" in api.call("/flush_cache").message
    assert api.call("/health").status == api.call("/health_generate").status == 200
    patient = api.begin("/flush_cache?timeout=100")
    running.close()
    assert finish(patient).status == 200


def test_abort_matches_by_prefix_and_returns_what_was_drawn(api):
    doomed = [api.begin("/generate", ENDLESS | {"rid": "request-1", "stream": True})]
    doomed.append(api.begin("/generate", ENDLESS | {"rid": "request-2"}))
    spared = api.begin("/generate", ENDLESS | {"rid": "other"})
    api.wait_for_requests(3)
    wait_until(lambda: api.ok("/get_load")[0]["num_tokens"] > 20)
    assert api.call("/abort_request", {"rid": ""}).status == 400
    assert api.call("/abort_request", {"rid": "request"}).status == 200
    for result in (finish(doomed[0]).events[-1], finish(doomed[1]).json):
        assert result["meta_info"]["finish_reason"]["type"] == "abort" and set(
            result["output_ids"]
        ) == {300}
    assert api.ok("/get_load")[0]["num_reqs"] == 1
    api.call("/abort_request", {"abort_all": True})
    assert finish(spared).json["meta_info"]["finish_reason"]["type"] == "abort"


def test_tokenize_and_detokenize_undo_each_other(api):
    one = api.ok("/tokenize", {"prompt": "é!"})
    many = api.ok("/tokenize", {"prompt": ["é!", ""], "add_special_tokens": False})
    assert (one["count"], one["max_model_len"], many["count"]) == (4, 5120, [3, 0])
    assert api.ok("/detokenize", {"tokens": one["tokens"], "skip_special_tokens": False}) == {
        "text": "<bos>é!"
    }
    assert api.ok("/detokenize", {"tokens": many["tokens"]}) == {"text": ["é!", ""]}


def test_the_routes_that_the_router_polls_have_what_it_reads(api, model):
    about = api.ok("/model_info")
    flags = api.ok("/server_info")
    assert (about, flags) == (api.ok("/get_model_info"), api.ok("/get_server_info"))
    assert (about["model_path"], about["architectures"]) == (str(model), ["DeepseekV3ForCausalLM"])
    assert about["served_model_name"] == flags["served_model_name"] == "org/tiny"
    assert (
        flags["attention_backend"],
        flags["max_req_input_len"],
        len(flags["internal_states"]),
    ) == (
        "torch_native",
        5120,
        1,
    )
    assert api.ok("/get_load")[0]["num_tokens"] == 0
    assert api.call("/health").status == api.call("/health_generate").status == 200


def test_metrics_count_tokens_requests_and_aborts(api):
    from prometheus_client.parser import text_string_to_metric_families

    def read():
        families = text_string_to_metric_families(api.call("/metrics").raw.decode())
        samples = [sample for family in families for sample in family.samples]
        assert {sample.labels["model_name"] for sample in samples} == {"org/tiny"}
        return {sample.name.removeprefix("sglang:"): sample.value for sample in samples}

    before = read()
    body = {"input_ids": [5, 6, 7], "sampling_params": {"max_new_tokens": 4, "ignore_eos": True}}
    api.call("/generate", body | {"stream": True})
    api.call("/generate", body)
    abandoned = api.begin("/generate", ENDLESS)
    wait_until(lambda: read()["num_running_reqs"] == 1)
    abandoned.close()
    api.wait_until_idle()
    expected = {
        "num_requests_total": 3,
        "num_aborted_requests_total": 1,
        "prompt_tokens_total": 7,
        "generation_tokens_total": 8,
        "e2e_request_latency_seconds_count": 2,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 3,
        "num_running_reqs": 0,
    }
    after = read()
    assert {name: after[name] - before[name] for name in expected} == expected and after[
        "cache_hit_rate"
    ] > 0


def test_the_spec_describes_the_fields_that_the_parser_takes(api):
    spec = api.ok("/openapi.json")
    schemas = spec["components"]["schemas"]
    body = spec["paths"]["/generate"]["post"]["requestBody"]["content"]["application/json"]
    assert body["schema"] == {"$ref": "#/components/schemas/GenerateRequest"}
    assert set(schemas["GenerateRequest"]["properties"]) == KEYS
    assert set(schemas["GenerateSampling"]["properties"]) == SAMPLING_KEYS
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(spec))) <= schemas.keys()


def test_the_http_process_does_without_torch(server):
    import psutil

    def has_torch(process):
        return any("libtorch" in mapping.path for mapping in process.memory_maps())

    parent = psutil.Process(server.process.pid)
    assert not has_torch(parent) and any(map(has_torch, parent.children()))


def test_the_offline_engine_does_without_the_http_libraries():
    code = (
        "from deepseek_det import Engine; import sys; "
        "sys.exit(sorted({'fastapi', 'starlette', 'uvicorn'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], env=child_environment(), check=True)
