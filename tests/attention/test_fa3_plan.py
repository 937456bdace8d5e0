"""How the fa3 backend cuts and merges, in Triton's interpreter,
with plain torch in the place of FA3.
"""

import importlib
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from deepseek_det.attention.backend import MOST_GRAPH_KEYS
from deepseek_det.attention.triton_backend import TritonBackend
from deepseek_det.config.model_config import (
    GroupedAttentionConfig,
    LatentAttentionConfig,
)
from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.transfer import Uploader

from ..helpers import relative_error
from ..kernels.conftest import INTERPRETED
from ..kernels.test_attention import Case, check_close

runs_kernels = pytest.mark.skipif(not INTERPRETED, reason="runs within test_interpreter.py")
SHAPES = {
    "mla": LatentAttentionConfig(
        heads=2, kv_lora_rank=16, qk_nope_head_dim=8, qk_rope_head_dim=8, v_head_dim=8, scale=0.2
    ),
    "gqa": GroupedAttentionConfig(heads=2, kv_heads=1, head_dim=8, scale=0.2),
}


def plain_attention(
    q,
    k,
    v,
    qv,
    softmax_scale,
    page_table=None,
    cache_seqlens=None,
    cu_seqlens_q=None,
    causal=False,
    **_,
):
    if page_table is None:  # keys are [sequences, positions, 1, dim]
        page_table = torch.arange(k.shape[:2].numel()).view(k.shape[:2])
        k = k.flatten(0, 1)[:, None]
        v = v.flatten(0, 1)[:, None]
    if qv is not None:
        q = torch.cat([q, qv], -1)
        k = torch.cat([k, v], -1)
    outputs = []
    sums = []
    if cache_seqlens is None:
        cache_seqlens = torch.full(page_table.shape[:1], page_table.shape[1])
    sequences = q if cu_seqlens_q is None else q.tensor_split(cu_seqlens_q[1:].tolist())[:-1]
    for queries, slots, count in zip(sequences, page_table, cache_seqlens.tolist(), strict=True):
        scores = torch.einsum("thd,kd->htk", queries, k[slots[:count], 0, 0]) * softmax_scale
        if causal and len(queries):
            scores += torch.full_like(scores[0], -torch.inf).triu(count - len(queries) + 1)
        outputs.append(
            torch.einsum("htk,kd->thd", scores.softmax(2), v[slots[:count], 0, 0]).contiguous()
        )
        sums.append(scores.logsumexp(2))
    return (
        (torch.stack(outputs), torch.stack(sums))
        if cu_seqlens_q is None
        else (torch.cat(outputs), torch.cat(sums, 1))
    )


@pytest.fixture
def fa3(monkeypatch):
    names = [
        "deepseek_det.attention.fa3_calls",
        "deepseek_det.attention.fa3_plans",
        "deepseek_det.attention.fa3_backend",
    ]
    library = SimpleNamespace(flash_attn_with_kvcache=plain_attention, flash_attn_varlen_func=None)
    monkeypatch.setitem(sys.modules, "sgl_kernel.flash_attn", library)
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield importlib.import_module(names[-1])
    for name in names:
        del sys.modules[name]


@runs_kernels
@pytest.mark.parametrize(
    ("name", "own_call_rows", "copy_rows"),
    [
        ("mla", 40, 60),
        pytest.param("gqa", 10**9, 0, marks=pytest.mark.slow),
        pytest.param("mla", 10**9, 0, marks=pytest.mark.slow),
        pytest.param("gqa", 40, 60, marks=pytest.mark.slow),
    ],
)
def test_segments_in_slabs_of_every_kind_are_close_to_float64(fa3, name, own_call_rows, copy_rows):
    fa3.SLAB_BYTES = 20000
    case = Case("fa3", SHAPES[name], 100, torch.float32, "cpu")
    case.backend.segment = 16
    case.backend.own_call_rows = own_call_rows
    case.backend.copy_rows = copy_rows
    check_close(case, [(1, 48, 80), (0, 64, 96)], torch.float32)  # both copied, if any is
    for runs in (
        [(0, 10, 20), (1, 55, 82), (0, 99, 100)],
        [(0, 99, 100)],
        [(0, 63, 64), (1, 64, 65), (0, 3, 4)],
    ):
        check_close(case, runs, torch.float32)


@runs_kernels
def test_decodes_with_more_segments_than_a_slab_holds_get_no_graph_and_stay_close(fa3):
    fa3.SLAB_BYTES = 5000
    case = Case("fa3", SHAPES["mla"], 100, torch.float32, "cpu")
    runs = [(0, 99, 100), (1, 98, 99), (0, 3, 4), (1, 70, 71)]
    case.backend.segment = 16
    spans = Spans(
        *np.array([(token, 1, start, row) for token, (row, start, _) in enumerate(runs)]).T
    )
    assert case.backend.graph_shape(spans.take(slice(1))) and not case.backend.graph_shape(spans)
    check_close(case, runs, torch.float32)


@runs_kernels
@pytest.mark.parametrize("graphed", [False, True])
def test_decodes_that_share_cached_segments_are_close_to_float64(fa3, graphed):
    case = Case("fa3", replace(SHAPES["mla"], heads=16), 100, torch.float32, "cpu", sequences=8)
    case.backend.segment = 16
    case.share_prefix(7, 90)
    for row, length in enumerate([0, 70, 64, 63, 20, 90, 33, 0]):  # the last row is taken again
        case.share_prefix(row, length)
    runs = [(row, stop - 1, stop) for row, stop in enumerate([99, 71, 65, 80, 21, 100, 50, 40])]
    runs.append((2, 65, 66))  # a draft
    expected = torch.cat([case.reference(*run) for run in runs])
    assert relative_error(case.attend(*runs, graphed=graphed), expected) < 1e-5
    assert case.plan.sequences.query_offsets.diff().max() == 4


def with_own_kernels(fa3, shape, width, deterministic=True):
    table = torch.zeros(4, width, dtype=torch.int32)
    backend = fa3.Fa3Backend(shape, table, torch.bfloat16, deterministic)
    backend.has_own_kernels = shape.is_latent
    return backend


def decodes_at(positions):
    rows = np.arange(len(positions))
    return Spans(rows, np.ones_like(rows), positions, rows % 4)


@pytest.mark.parametrize("graphed", [False, True])
def test_a_split_kv_plan_that_is_carried_on_equals_a_fresh_one(fa3, graphed):
    carried = with_own_kernels(fa3, SHAPES["mla"], 10240)
    upload = Uploader(carried.table.device)
    for step in range(150):
        spans = decodes_at(np.array([0, 2000, 8150]) + step)
        graph = carried.graph_shape(spans) if graphed else None
        fresh = with_own_kernels(fa3, SHAPES["mla"], 10240)
        plans = [backend.plan(spans, upload, graph) for backend in (carried, fresh)]
        assert isinstance(plans[0], fa3.SplitKvPlan) and all(map(torch.equal, *plans))


def launches_of(plan):
    """The shapes of all of a plan's tensors, which decide its launches and their addresses."""
    if isinstance(plan, torch.Tensor):
        return plan.shape
    if isinstance(plan, dict):
        plan = list(plan.values())
    if isinstance(plan, tuple | list):
        return type(plan), *map(launches_of, plan)
    return launches_of(plan.pages) if hasattr(plan, "pages") else plan


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("width", [2048, 6144, 65536])
@pytest.mark.parametrize("name", ["mla", "mla-128", "gqa", "triton"])
def test_decodes_of_any_lengths_have_a_graph_that_was_captured(fa3, name, width, deterministic):
    shape = replace(SHAPES["mla"], heads=128) if name == "mla-128" else SHAPES.get(name)
    backend = with_own_kernels(fa3, shape or SHAPES["gqa"], width, deterministic)
    if name == "triton":
        backend = TritonBackend(backend.shape, backend.table, backend.dtype, deterministic)
    upload = Uploader(backend.table.device)
    random = np.random.default_rng(0)
    for tokens in (1, 2, 3, 4, 7, 12, 24, 32, 40, 256):
        padding = decodes_at(np.zeros(tokens, int))
        captured = {
            graph: launches_of(backend.plan(padding, upload, graph))
            for graph in backend.graph_shapes(tokens)
        }
        for _ in range(40):
            longest = min(2 ** random.uniform(5, 17), width, MOST_GRAPH_KEYS / tokens)
            spans = decodes_at(
                (random.random(tokens) ** random.integers(1, 5) * longest).astype(int)
            )
            graph = backend.graph_shape(spans)
            assert launches_of(backend.plan(spans, upload, graph)) == captured[graph]
