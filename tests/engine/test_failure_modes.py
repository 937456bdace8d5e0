"""Ways in which other deterministic servers have failed,
where no test of one kernel or of schedules would show it.
"""

import re
from types import SimpleNamespace

import pytest
import torch

from deepseek_det.attention.backend import GraphShape
from deepseek_det.distributed.parallel import Parallel
from deepseek_det.layers.ops import pick_ops
from deepseek_det.layers.step import AttnForwardMethod
from deepseek_det.runner.forward_batch import GraphKey
from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.formats import DrawSettings
from deepseek_det_kernels.transfer import GraphUploader
from tests.helpers import make_request

from ..helpers import ROOT, random_prompt
from ..models.driver import load
from .driver import Bench, run


@pytest.mark.parametrize(
    ("deterministic", "forms"), [(True, "MLA MLA MLA"), (False, "MHA MLA MLA")]
)
def test_the_form_of_latent_attention_follows_the_step_in_normal_mode_only(
    checkpoint, deterministic, forms
):
    backend = Bench(checkpoint("v3"), "cpu", deterministic).core().pipeline.runner.backend
    steps = [(500, 0), (2, 500), (1, 500)]  # (new tokens, cached tokens)
    found = [backend.method(Spans.single(cached, cached + count, 1)) for count, cached in steps]
    assert found == [AttnForwardMethod[form] for form in forms.split()]


class PaddedWithoutCapture:
    def __init__(self, runner):
        self.runner = runner
        self.uploader = GraphUploader(runner.model.device, 2**16)

    def choose(self, spans, backend):
        return GraphKey(20, GraphShape())

    def replay(self, batch, previous):
        return self.runner.run_model(batch, previous)[: batch.size]


@pytest.mark.parametrize("name", ["v3", "gpt-oss"])
def test_nan_in_the_spare_rows_of_a_graph_reaches_no_request(checkpoint, device, name):
    bench = Bench(checkpoint(name), device)
    requests = [
        make_request(n, random_prompt(n), n, return_logprob=True, logit_bias=[(0, -100.0)])
        for n in (3, 5, 8)
    ]
    expected = {request.id: bench.alone(request) for request in requests}
    bench.model.decoder.embedding[0] = torch.nan  # the token of a spare row
    core = bench.core()
    if device == "cpu":
        core.pipeline.runner.graphs = PaddedWithoutCapture(core.pipeline.runner)
    assert run(core, requests) == expected
    assert core.pipeline.runner.pool.layers[0].keys[0].isnan().any()


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("name", ["v2-lite", "v3", "qwen3-moe", "gpt-oss"])
def test_router_logits_that_bfloat16_would_tie_keep_their_order(
    checkpoint, device, name, deterministic
):
    mlp = load(checkpoint(name), device, torch.bfloat16).decoder.layers[1].mlp
    picks = []
    for bias in (getattr(mlp, "choice_bias", None), getattr(mlp, "router_bias", None)):
        if bias is not None:
            bias.zero_()
    mlp.router.zero_()
    mlp.router[:3, 0] = 1
    mlp.router[:3, 1] = torch.arange(3, device=device) * 2**-12
    step = SimpleNamespace(
        ops=pick_ops(device, deterministic),
        parallel=Parallel(),
        note_experts=lambda ids: picks.extend(ids.tolist()),
    )
    mlp.forward(step, mlp.router.new_ones(1, 96, dtype=torch.bfloat16))
    assert picks == [[2, 1, 0]]


@pytest.mark.parametrize("name", ["v3", "gpt-oss-mxfp4"])
def test_a_trainers_default_dtype_changes_no_bit(checkpoint, name):
    folder = checkpoint(name)
    request = make_request(1, random_prompt(20), 3, temperature=1.0, top_p=0.9, return_logprob=True)
    expected = Bench(folder, "cpu", load_format="dummy").alone(request)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert Bench(folder, "cpu", load_format="dummy").alone(request) == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.gpu
def test_logits_beyond_two_billion_elements_are_normalized_and_drawn_from():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    ops = pick_ops("cuda", deterministic=True)
    logits = torch.zeros(21000, 102400, device="cuda")
    logits[-1, -2] = 30
    ones = logits.new_ones(21000)
    zeros = logits.new_zeros(21000, dtype=torch.int32)
    assert ops.normalizer(logits, ones).peak[-2:].tolist() == [0, 30]
    assert ops.draw(logits, DrawSettings(ones, zeros + 1, zeros.long(), zeros.long(), zeros))[
        -2:
    ].tolist() == [0, 102398]


def sources_matching(pattern):
    sources = [
        path
        for folder in ("deepseek_det", "kernels", "patches")
        for path in (ROOT / folder).rglob("*.py")
    ]
    assert sources
    return [path for path in sources if re.search(pattern, path.read_text())]


def test_no_timing_picks_a_kernel():
    assert (
        sources_matching(r"autotune\(|do_bench|torch\.compile\(|@torch\.compile\b|cudnn\.benchmark")
        == []
    )


def test_no_installed_package_of_kernels_picks_one():
    assert sources_matching(r"""(import |from |["'])(triton_)?kernels[\s."']""") == []
