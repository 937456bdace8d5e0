"""Requests that make an engine share prefixes, cut prompts and preempt,
and all that their answers say.
"""

from tests.helpers import random_prompt, small_engine

TIGHT = {"max_total_tokens": 96, "chunked_prefill_size": 13}
STEM = random_prompt(14)
PROMPTS = [STEM + random_prompt(length) for length in (1, 4, 9)] + [
    random_prompt(length) for length in (2, 17, 6)
]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.2},
] * 2
LISTS = ("input_token_logprobs", "output_token_logprobs", "output_top_logprobs")


def ask(engine, tokens=16):
    common = {"max_new_tokens": tokens, "ignore_eos": True, "sampling_seed": 7}
    return engine.generate(
        input_ids=PROMPTS,
        sampling_params=[item | common for item in SETTINGS],
        return_logprob=True,
        top_logprobs_num=3,
        logprob_start_len=[-1, -1, -1, 0, 0, -1],
    )


def bits(results):
    assert all(result["meta_info"]["finish_reason"]["type"] == "length" for result in results)
    return [
        repr([result["output_ids"], *(result["meta_info"][key] for key in LISTS)])
        for result in results
    ]


def unsharded(folder, device="cpu", tokens=16, **flags):
    """One rank's fingerprint and answers, with room to spare."""
    with small_engine(folder, device, **flags) as engine:
        return engine.fingerprint, bits(ask(engine, tokens))


def under_pressure(folder, size, device="cpu", **flags):
    with small_engine(folder, device, tp_size=size, **TIGHT | flags) as engine:
        results = ask(engine)
        for counter in ("cached_tokens", "num_retractions"):
            assert any(result["meta_info"][counter] for result in results), counter
        return engine.fingerprint, bits(results)
