"""Ways in which other deterministic servers have failed, where no test of one kernel or of schedules would show it."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from deepseek_det.engine.messages import Job
from deepseek_det.engine.transfer import Uploader
from deepseek_det.layers.ops import pick_ops
from deepseek_det.layers.step import AttnForwardMethod
from deepseek_det_kernels.attention_plan import Spans
from deepseek_det_kernels.formats import Draws

from ..helpers import ROOT, random_prompt
from ..models.driver import load
from .driver import Bench, run


@pytest.mark.parametrize(("deterministic", "forms"), [(True, "MLA MLA MLA"), (False, "MHA MLA MLA")])
def test_the_form_of_latent_attention_follows_the_step_in_normal_mode_only(checkpoint, deterministic, forms):
    backend = Bench(checkpoint("v3"), "cpu", deterministic).core().runner.backend
    steps = [(500, 0), (2, 500), (1, 500)]  # (new tokens, cached tokens)
    found = [backend.method(Spans(*np.array([[0], [count], [cached], [1]]))) for count, cached in steps]
    assert found == [AttnForwardMethod[form] for form in forms.split()]


@pytest.mark.parametrize("name", ["v3", "gpt-oss"])
def test_nan_in_the_spare_rows_of_a_graph_reaches_no_request(checkpoint, device, name):
    bench = Bench(checkpoint(name), device)
    jobs = [Job(n, random_prompt(n), n, return_logprob=True, logit_bias=[(0, -100.0)]) for n in (3, 5, 8)]
    expected = {job.id: bench.alone(job) for job in jobs}
    bench.model.decoder.embedding[0] = torch.nan  # the token of a spare row
    core = bench.core()
    if device == "cpu":  # padded in the same way, but not captured
        core.runner.graphs = SimpleNamespace(
            padded_size=lambda spans: 20, uploader=lambda: Uploader(bench.model.device), run=lambda *call: call[-1]()
        )
    assert run(core, jobs) == expected
    assert core.runner.pool.keys[0][0].isnan().any()


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("name", ["v2-lite", "v3", "qwen3-moe", "gpt-oss"])
def test_router_logits_that_bfloat16_would_tie_keep_their_order(checkpoint, device, name, deterministic):
    mlp, picks = load(checkpoint(name), device, torch.bfloat16).decoder.layers[1].mlp, []
    for bias in (getattr(mlp, "choice_bias", None), getattr(mlp, "router_bias", None)):
        if bias is not None:
            bias.zero_()
    mlp.router.zero_()
    mlp.router[:3, 0], mlp.router[:3, 1] = 1, torch.arange(3, device=device) * 2**-12
    step = SimpleNamespace(note_experts=lambda layer, ids: picks.extend(ids.tolist()))
    mlp.forward(pick_ops(device, deterministic), step, 1, mlp.router.new_ones(1, 96, dtype=torch.bfloat16))
    assert picks == [[2, 1, 0]]


@pytest.mark.parametrize("name", ["v3", "gpt-oss-mxfp4"])
def test_a_trainers_default_dtype_changes_no_bit(checkpoint, name):
    folder, job = checkpoint(name), Job(1, random_prompt(20), 3, temperature=1.0, top_p=0.9, return_logprob=True)
    expected = Bench(folder, "cpu", load_format="dummy").alone(job)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert Bench(folder, "cpu", load_format="dummy").alone(job) == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.gpu
def test_logits_beyond_two_billion_elements_are_normalized_and_drawn_from():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    ops, logits = pick_ops("cuda", deterministic=True), torch.zeros(21000, 102400, device="cuda")
    logits[-1, -2] = 30
    ones, zeros = logits.new_ones(21000), logits.new_zeros(21000, dtype=torch.int32)
    assert ops.normalizer(logits, ones).peak[-2:].tolist() == [0, 30]
    assert ops.draw(logits, Draws(ones, zeros + 1, zeros.long(), zeros, zeros))[-2:].tolist() == [0, 102398]


def sources_matching(pattern):
    sources = [path for folder in ("deepseek_det", "kernels", "patches") for path in (ROOT / folder).rglob("*.py")]
    assert sources
    return [path for path in sources if re.search(pattern, path.read_text())]


def test_no_timing_picks_a_kernel():
    assert sources_matching(r"autotune\(|do_bench|torch\.compile\(|@torch\.compile\b|cudnn\.benchmark") == []


def test_no_installed_package_of_kernels_picks_one():
    assert sources_matching(r"""(import |from |["'])(triton_)?kernels[\s."']""") == []
