"""Sliding windows and sinks keep their bits wherever a sequence is cut."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from deepseek_det.distributed.parallel import Parallel, Shard
from deepseek_det.models.synthetic import CONFIGS

from ..helpers import assert_same_bits, random_prompt, same_bits, scored_output, small_engine
from .driver import load, logits

WINDOW = CONFIGS["gpt-oss"]["sliding_window"]
SEGMENT = 256  # where the first key segment ends on a GPU, and the second block of keys on a CPU
PROMPT = random_prompt(SEGMENT + WINDOW + 20)
# Where a window first fills, where it reaches a segment's edge,
# and where it leaves that edge behind.
EDGES = [edge + step for edge in (WINDOW, SEGMENT, SEGMENT + WINDOW) for step in (-2, -1, 0, 1)]


@pytest.fixture
def dtype(device):
    """bfloat16 hides most of a CPU's differences, whose sums are float32."""
    return torch.float32 if device == "cpu" else torch.bfloat16


def test_a_window_has_the_same_bits_wherever_a_step_is_cut(checkpoint, device, dtype):
    model = load(checkpoint("gpt-oss-mxfp4"), device, dtype)
    whole = logits(model, PROMPT)
    for cuts in (
        EDGES,
        *(EDGES[offset::4] for offset in range(4)),
        range(WINDOW, len(PROMPT), WINDOW),
    ):
        assert_same_bits(logits(model, PROMPT, cuts), whole)


def test_normal_mode_does_differ_between_cuts(checkpoint):
    model = load(checkpoint("gpt-oss-mxfp4"))
    assert not same_bits(
        logits(model, PROMPT, EDGES, deterministic=False),
        logits(model, PROMPT, deterministic=False),
    )


@pytest.mark.parametrize("changed", [0, SEGMENT - WINDOW, SEGMENT - 1, SEGMENT])
def test_a_token_reaches_exactly_the_positions_whose_window_holds_it(
    checkpoint, device, dtype, changed
):
    model = load(checkpoint("gpt-oss", num_hidden_layers=1), device, dtype)
    other = [1 if position == changed else token for position, token in enumerate(PROMPT)]
    differs = (logits(model, PROMPT) != logits(model, other, EDGES)).any(1)
    assert differs.nonzero().flatten().tolist() == list(range(changed, changed + WINDOW))


@pytest.mark.slow
def test_a_cache_hit_at_any_edge_gives_the_bits_of_a_cold_run(checkpoint, device, dtype):
    name = str(dtype).removeprefix("torch.")
    with small_engine(
        checkpoint("gpt-oss-mxfp4"), device, dtype=name, chunked_prefill_size=100
    ) as engine:

        def ask(prompt):
            params = {"max_new_tokens": 4, "temperature": 1.0, "ignore_eos": True}
            return engine.generate(input_ids=prompt, sampling_params=params, return_logprob=True)

        cold = ask(PROMPT)
        for edge in EDGES:
            engine.flush_cache()
            ask([*PROMPT[:edge], 1])
            warm = ask(PROMPT)
            assert warm["meta_info"]["cached_tokens"] == edge
            assert scored_output(warm) == scored_output(cold)


@pytest.mark.parametrize("name", ["gpt-oss", "gpt-oss-mxfp4"])
def test_four_ranks_share_out_sinks_and_biased_experts_with_the_same_bits(checkpoint, name):
    folder = checkpoint(name)
    parts = [None] * 4
    barrier = threading.Barrier(4, timeout=60)

    def run(rank):
        def gather(x):
            parts[rank] = x
            barrier.wait()
            whole = torch.cat(parts, 1)
            barrier.wait()
            return whole

        model = load(folder, shard=Shard(rank, 4))
        parallel = Parallel()
        parallel.shard = Shard(rank, 4)
        parallel.gather = gather
        parallel.gather_input = lambda x, encode: gather(x)
        return logits(replace(model, parallel=parallel), PROMPT[:50])

    with ThreadPoolExecutor(4) as pool:
        first, *_ = pool.map(run, range(4))
    assert_same_bits(first, logits(load(folder), PROMPT[:50]))
