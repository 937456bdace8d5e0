"""Whatever the scheduler does, every answer has the bits of its lone run."""

import random
from collections import Counter

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from deepseek_det.chat.grammars.answer_grammar import AnswerRules, answer_grammar
from deepseek_det.chat.parsers.answer_format import AnswerFormat
from deepseek_det.chat.parsers.call_formats import CALL_FORMATS
from deepseek_det.models.synthetic import CONFIGS, PUBLISHED_HEADS
from tests.helpers import changed, make_request

from ..helpers import random_prompt
from ..kernels.test_attention import FA3
from ..models.v4_shapes import V4_DSPARK
from ..speculation.drafters import script_drafts
from .driver import Bench, run

CALL_TAGS = ["</think>", *CALL_FORMATS["deepseekv31"].tags]
CALL_IDS = {tag: 300 + place for place, tag in enumerate(CALL_TAGS)}


def calling_grammar():
    """Thinking under a mask, and then a call whose tags are tokens."""
    answer_format = AnswerFormat(None, "kimi_k2", "deepseekv31")
    answer_format.markers.ids = CALL_IDS
    rules = AnswerRules(arguments={"f": {"type": "object"}}, must_call=True)
    return answer_grammar(answer_format, rules, in_reasoning=True)[0]


SETTINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9, "top_logprobs": 3},
    {"temperature": 1.3, "top_k": 20, "min_p": 0.01, "logprob_start": 5},
    {
        "temperature": 0.2,
        "frequency_penalty": 0.8,
        "repetition_penalty": 1.3,
        "chosen_token_ids": [3, 9],
    },
    {
        "temperature": 1.0,
        "stop_token_ids": list(range(40)),
        "min_new_tokens": 4,
        "incremental": True,
    },
    {"logprob_start": 0, "logprob_temperature": 0.5, "logit_bias": [(7, 3.0)]},
    {
        "temperature": 1.0,
        "grammar": calling_grammar(),
        "logit_bias": [(CALL_IDS["</think>"], 6.5)],
        "stop_token_ids": [1],
    },
    {
        "temperature": 1.0,
        "grammar": "start: /[a-c]{3}( w4[0-9]+)+/",
        "grammar_start": [9],
        "logit_bias": [(9, 6.0)],
        "logprob_temperature": 1.0,
    },
]


def mixed_requests(stem_length, with_experts):
    """Prompts that share parts of two stems, and every kind of setting."""
    draw = random.Random(0)
    stems = [random_prompt(stem_length, seed) for seed in range(2)]
    return [
        make_request(
            number,
            stems[number % 2][: draw.randint(6, stem_length)]
            + random_prompt(draw.randrange(3), number),
            draw.choice([0, 1, 14, 20, 26]) if 3 < number < 7 else 24,
            seed=number % 3,
            cache_salt="tenant" if number == 6 else "",
            return_logprob=True,
            return_routed_experts=with_experts and number % 3 == 0,
            **SETTINGS[number % len(SETTINGS)],
        )
        for number in range(9)
    ]


def with_drafts(draw, request, answer):
    """With none, perfect ones, useless ones, or ones that hold for a while."""
    partly = answer[: draw.randrange(len(answer) + 1)] + [3, 4, 5]
    return changed(request, drafts=draw.choice([None, None, None, answer, [2] * 30, partly]))


def check_random_schedules(bench, requests, examples):
    alone = {request.id: bench.alone(request) for request in requests}
    seen = Counter()
    longest = max(len(request.prompt) + request.params.max_new_tokens for request in requests)

    def check(seed):
        draw = random.Random(seed)
        algorithm = bench.args.speculative_algorithm or draw.choice([None, "NGRAM"])
        core = bench.core(
            longest + draw.choice([0, 10, 30, longest // 2, 4 * longest]),
            chunked_prefill_size=draw.choice([-1, longest // 20 + 1, 17, 64, 1000]),
            max_running_requests=draw.choice([3, 9, 16]),
            disable_radix_cache=draw.random() < 0.2,
            disable_overlap_schedule=draw.random() < 0.3,
            disable_cuda_graph=bench.args.disable_cuda_graph or draw.random() < 0.3,
            speculative_algorithm=algorithm,
            speculative_num_steps=min(draw.choice([1, 3, 6]), 5 if algorithm == "DSPARK" else 6),
        )
        if algorithm:
            answers = {number: outcome.tokens for number, outcome in alone.items()}
            script_drafts(core, draw, answers, bench.ready.vocab_size)
        order = [
            with_drafts(draw, request, alone[request.id].tokens)
            for request in draw.sample(requests, len(requests))
        ]
        arrivals = [draw.randrange(12) for _ in requests]
        aborts = {
            request.id: step + draw.randrange(20)
            for request, step in zip(order[:2], arrivals, strict=False)
        }
        for request_id, outcome in run(core, order, arrivals, aborts).items():
            if outcome.finish == "abort":
                assert request_id in aborts
                assert outcome.outputs == alone[request_id].outputs[: len(outcome.outputs)], (
                    "other bits"
                )
            else:
                assert outcome == alone[request_id], "other bits"
            seen.update(
                hits=outcome.cached_tokens,
                preemptions=outcome.retractions,
                aborts=outcome.finish == "abort",
                accepted=outcome.accepted,
                rejected=outcome.proposed - outcome.accepted,
            )

    settings(max_examples=examples, phases=[Phase.generate], database=None)(
        given(st.integers())(check)
    )()
    for seed in range(30):
        if not all(seen.values()):  # few schedules of long prompts have preemptions
            check(seed)
    assert all(seen.values()), seen


# The scheduler and the caches meet nothing in these that another entry lacks.
NEAR_TWINS = "v2 v2-lite v3-fp8 v32 v32-fp8 gpt-oss-mxfp4 qwen2 qwen3 qwen3-moe v4 v41".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow if name in NEAR_TWINS else ()) for name in CONFIGS],
)
def test_random_schedules_give_the_bits_of_lone_runs(checkpoint, device, name):
    with_experts = name.startswith("v") and name != "v41-fp4"  # they would rule out its cone
    bench = Bench(checkpoint(name), device, enable_return_routed_experts=with_experts)
    check_random_schedules(
        bench,
        mixed_requests(300 if device == "cuda" else 60 + 40 * (name == "v41-fp4"), with_experts),
        {"v3": 6, "gpt-oss": 2, "v4-fp4": 2, "v41-fp4": 1}.get(name, 4),
    )


def test_the_schedules_call_gets_from_its_thinking_into_its_arguments(checkpoint, device):
    request = mixed_requests(60, False)[7]
    tokens = Bench(checkpoint("v3"), device).alone(request).tokens
    assert tokens[0] not in CALL_IDS.values() and CALL_IDS["<｜tool▁sep｜>"] in tokens[:-2], tokens


@pytest.mark.parametrize("algorithm", ["EAGLE", pytest.param("STANDALONE", marks=pytest.mark.slow)])
def test_they_do_with_a_draft_model(checkpoint, device, algorithm):
    draft = str(checkpoint("llama", num_hidden_layers=1)) if algorithm == "STANDALONE" else None
    bench = Bench(
        checkpoint("v3", num_hidden_layers=2, num_nextn_predict_layers=1),
        device,
        enable_return_routed_experts=True,
        speculative_algorithm=algorithm,
        speculative_draft_model_path=draft,
    )
    check_random_schedules(bench, mixed_requests(300 if device == "cuda" else 60, True), 4)


@pytest.mark.parametrize("backend", [FA3])
def test_they_do_when_decodes_share_their_reads_of_a_prefix(checkpoint, backend, monkeypatch):
    from deepseek_det.attention.fa3_backend import Fa3Backend

    def may_share(self, tokens, earlier):
        return tokens > 1 and earlier > 0

    def planned(self, spans, upload, graph, plan=Fa3Backend._plan_shared):
        graphed[bool(graph)] += bool(spans.positions.any())
        return plan(self, spans, upload, graph)

    graphed = Counter()
    monkeypatch.setattr(Fa3Backend, "_may_share", may_share)
    monkeypatch.setattr(Fa3Backend, "_plan_shared", planned)
    monkeypatch.setattr(Fa3Backend, "_sharing_pays", lambda *_: True)
    monkeypatch.setattr(Fa3Backend, "split_kv_blocks", 0)
    folder = checkpoint("v2-lite", **PUBLISHED_HEADS["v2-lite"])
    bench = Bench(folder, "cuda", attention_backend=backend)
    check_random_schedules(bench, mixed_requests(5000, False), 4)
    assert graphed[True] and graphed[False]


@pytest.mark.slow
def test_they_do_when_layers_share_a_choice_of_keys(checkpoint, device):
    shared = {"architectures": ["GlmMoeDsaForCausalLM"], "index_topk_pattern": "FSS"}
    bench = Bench(checkpoint("v32", **shared), device)
    check_random_schedules(bench, mixed_requests(1300 if device == "cuda" else 60, False), 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"), [("v41-fp4", {}), ("v4-fp4", V4_DSPARK)], ids=["v41", "v4-0731"]
)
def test_they_do_with_dspark(checkpoint, device, name, changes):
    bench = Bench(checkpoint(name, **changes), device, speculative_algorithm="DSPARK")
    check_random_schedules(bench, mixed_requests(300 if device == "cuda" else 100, False), 4)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [None, "EAGLE", "STANDALONE"])
def test_they_do_with_v4s_published_window_and_groups(checkpoint, device, algorithm):
    draft = str(checkpoint("llama", num_hidden_layers=1)) if algorithm == "STANDALONE" else None
    bench = Bench(
        checkpoint("v4-fp4", sliding_window=128, compress_rates=None, num_nextn_predict_layers=1),
        device,
        speculative_algorithm=algorithm,
        speculative_draft_model_path=draft,
    )
    check_random_schedules(bench, mixed_requests(400, False), 4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_they_do_in_the_other_dtypes(checkpoint, device, dtype):
    check_random_schedules(
        Bench(checkpoint("v2"), device, dtype=dtype), mixed_requests(60, False), 4
    )


def test_normal_mode_fails_that_test(checkpoint, device):
    with pytest.raises(AssertionError, match="other bits"):
        check_random_schedules(
            Bench(checkpoint("v2"), device, deterministic=False), mixed_requests(60, False), 4
        )


def test_every_chunk_size_and_cache_state_gives_the_same_bits(checkpoint, device):
    bench = Bench(checkpoint("v2-lite"), device)
    request = make_request(1, random_prompt(270), 4, temperature=1.0, return_logprob=True)
    expected = bench.alone(request)
    for size in (7, 127, 128, 129, 256, 269):
        assert run(bench.core(chunked_prefill_size=size), [request])[1] == expected
    for cached in (1, 128, 257, 270):
        core = bench.core()
        run(core, [make_request(2, request.prompt[:cached], 0)])
        outcome = run(core, [request])[1]
        assert outcome == expected and outcome.cached_tokens == min(cached, 269)


def test_one_prefill_rescores_and_replays_a_long_generation(checkpoint, device):
    bench = Bench(checkpoint("v3"), device)
    request = make_request(
        1,
        random_prompt(200),
        70,
        temperature=0.7,
        top_p=0.9,
        presence_penalty=1.0,
        return_logprob=True,
    )
    generated = run(bench.core(), [request])[1]
    assert bench.alone(changed(request, drafts=generated.tokens)) == generated

    plain = bench.alone(changed(request, logprob_temperature=0.7))
    scoring = make_request(
        2,
        request.prompt + plain.tokens,
        0,
        return_logprob=True,
        logprob_start=199,
        logprob_temperature=0.7,
    )
    assert plain.tokens == generated.tokens
    assert bench.alone(scoring).inputs == plain.outputs


def test_v4_replays_long_claims_and_a_nan_spares_its_prefix(checkpoint, device):
    """A claim's drafts are longer than a run that can be taken back."""
    bench = Bench(checkpoint("v4"), device)
    prompt = [token for token in random_prompt(20) if token != 5]
    settings = {"temperature": 1.0, "return_logprob": True, "logit_bias": [(5, -100.0)]}
    request = make_request(1, prompt, 45, **settings)
    expected = bench.alone(request)
    wrong = [*expected.tokens[:17], *[2] * 27]
    core = bench.core()
    claimed = run(core, [changed(request, drafts=wrong, ends_with_drafts=True)])[1]
    assert claimed.outputs == expected.outputs[:18]

    bench.model.decoder.embedding[5] = float("nan")
    spoiled = make_request(2, [*prompt, *expected.tokens[:18], 5], 3)
    outcomes = run(core, [spoiled, changed(request, drafts=expected.tokens)])
    assert outcomes[2].finish == "error" and outcomes[2].cached_tokens == 36
    assert outcomes[1] == expected and outcomes[1].cached_tokens == 12


def test_a_grammar_that_has_ended_allows_its_stop_token_for_ever(checkpoint, device):
    bench = Bench(checkpoint("llama"), device)
    request = make_request(1, random_prompt(5), 8, grammar='start: "a"')
    outcome = bench.alone(request)
    assert (outcome.tokens[1:], outcome.finish) == ([1] * 7, "length")
    assert bench.alone(changed(request, drafts=outcome.tokens)) == outcome


def test_a_restart_gives_the_same_bits(checkpoint, device):
    request = make_request(1, random_prompt(30), 8, temperature=1.0, return_logprob=True)
    first, second = (Bench(checkpoint("v3"), device) for _ in range(2))
    assert first.ready.fingerprint == second.ready.fingerprint
    assert first.alone(request) == second.alone(request)


def test_a_nan_fails_its_own_request_and_spares_the_prefix_that_it_shares(checkpoint, device):
    bench = Bench(checkpoint("v2-lite"), device)
    prefix = [token for token in random_prompt(41) if token != 5]
    good = make_request(2, [*prefix, 6], 3, return_logprob=True, logit_bias=[(5, -100.0)])
    expected = bench.alone(good)
    bench.model.decoder.embedding[5] = float("nan")
    outcomes = run(bench.core(), [make_request(1, [*prefix, 5, 7, 8], 3), good])
    assert outcomes[1].finish == "error" and "not finite" in outcomes[1].error
    assert outcomes[2] == expected and outcomes[2].cached_tokens == len(prefix)
