"""Each backend, through the interface that the runner uses."""

import importlib.util
from dataclasses import replace

import numpy as np
import pytest
import torch

from deepseek_det.attention.registry import backend_class
from deepseek_det.config.model_config import (
    GroupedAttentionConfig,
    LatentAttentionConfig,
)
from deepseek_det_kernels.attention.plan import Spans, offsets
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.transfer import Uploader

from ..helpers import assert_same_bits, relative_error, same_bits
from .conftest import INTERPRETED, TOLERANCE

MLA = LatentAttentionConfig(
    heads=16,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    scale=0.1147,
)
GQA = GroupedAttentionConfig(heads=32, kv_heads=8, head_dim=128, scale=0.088)
SMALL = {
    "mla": LatentAttentionConfig(
        heads=5, kv_lora_rank=48, qk_nope_head_dim=24, qk_rope_head_dim=12, v_head_dim=20, scale=0.2
    ),
    "gqa": GroupedAttentionConfig(heads=6, kv_heads=2, head_dim=24, scale=0.2),
    "window": GroupedAttentionConfig(
        heads=40, kv_heads=2, head_dim=16, scale=0.2, sinks=True, windows=(70,)
    ),
}
REAL = {"mla": MLA, "mla-128": replace(MLA, heads=128), "gqa": GQA}


def key_dim(shape):
    return shape.qk_rope_head_dim if shape.is_latent else shape.head_dim


def needs(module):
    return [
        pytest.mark.gpu,
        pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}"),
    ]


TRITON = pytest.param("triton", marks=pytest.mark.gpu)
FA3 = pytest.param("fa3", marks=needs("sgl_kernel"))
FLASHINFER = pytest.param("flashinfer", marks=needs("flashinfer"))


class Case:
    """Sequences of equal length, scattered over a pool whose other slots hold NaN."""

    def __init__(self, backend, shape, length, dtype, device, sequences=2, deterministic=True):
        torch.manual_seed(0)
        self.shape = shape
        self.length = length
        self.device = torch.device(device)
        slots = (torch.randperm(2 * sequences * length)[: sequences * length] + 1).to(device)
        self.table = torch.zeros(
            sequences, -(-length // 2048) * 2048, dtype=torch.int32, device=device
        )
        self.own_slots = slots.view(sequences, length)
        self.table[:, :length] = self.own_slots
        widths = [shape.kv_heads * shape.output_dim, shape.kv_heads * key_dim(shape)]
        pool = torch.full((2 * len(slots) + 1, sum(widths)), torch.nan, dtype=dtype, device=device)
        pool[slots] = torch.randn(len(slots), sum(widths), device=device).to(dtype)
        self.v, self.k = (part.unflatten(1, (shape.kv_heads, -1)) for part in pool.split(widths, 1))
        self.q = torch.randn(length, shape.heads, shape.query_dim, device=device)
        self.q = self.q.to(dtype)
        self.sinks = torch.randn(shape.heads, device=device).to(dtype) if shape.sinks else None
        self.backend = backend_class(backend)(shape, self.table, dtype, deterministic)

    def share_prefix(self, sequence, length):
        """Let a sequence start with the first one's slots, as if they were cached."""
        self.table[sequence, : self.length] = self.own_slots[sequence]
        self.table[sequence, :length] = self.own_slots[0, :length]
        self.backend.enter_prefix(sequence, self.own_slots[0, :length].cpu().numpy())

    def attend(self, *runs, graphed=False):
        """Each run is (sequence, start, stop)."""
        rows, starts, stops = np.array(runs).T
        q = torch.cat([self.q[start:stop] for _, start, stop in runs])
        shape = self.shape
        if shape.is_latent:
            q, q_rot = (
                part.contiguous() for part in q.split([shape.output_dim, key_dim(shape)], 2)
            )
            operands = Operands(q, self.v, self.v, shape.scale, q_rot, self.k)
        else:
            operands = Operands(
                q, self.k, self.v, shape.scale, window=sum(shape.windows), sinks=self.sinks
            )
        spans = Spans(offsets(stops - starts)[:-1], stops - starts, starts, rows)
        graph = self.backend.graph_shape(spans) if graphed else None
        self.plan = self.backend.plan(spans, Uploader(self.device), graph)
        return self.plan.attend(operands)

    def reference(self, sequence, start, stop):
        slots = self.table[sequence, :stop]
        shape = self.shape
        k = torch.cat([self.v[slots], self.k[slots]], 2) if shape.is_latent else self.k[slots]
        v = self.v[slots]
        return reference(self.q[start:stop], k, v, shape.scale, sum(shape.windows), self.sinks)


def reference(q, k, v, scale, window=0, sinks=None):
    q = q.double().unflatten(1, (k.shape[1], -1))
    k = k.double()
    v = v.double()
    scores = torch.einsum("tcgd,kcd->tcgk", q, k) * scale
    distance = (torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))).to(q.device)[
        :, None, None
    ]
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(k))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(k.shape[1], -1, 1).expand(len(q), -1, -1, -1)], 3)
    return torch.einsum("tcgk,kcd->tcgd", scores.softmax(3)[..., : len(k)], v).flatten(1, 2)


def check_close(case, runs, dtype):
    expected = torch.cat([case.reference(*run) for run in runs])
    assert relative_error(case.attend(*runs), expected) < TOLERANCE[dtype]


def check_same_bits(case):
    end = case.length
    whole = case.attend((0, 0, end))
    edges = [
        p
        for p in (
            0,
            1,
            63,
            64,
            127,
            128,
            255,
            256,
            257,
            511,
            1023,
            1024,
            1025,
            2048,
            8191,
            8192,
            end - 1,
        )
        if p < end
    ]
    for position in edges:
        assert_same_bits(case.attend((0, position, position + 1)), whole[position : position + 1])
    decodes = [(0, position, position + 1) for position in edges]
    assert_same_bits(case.attend(*decodes, graphed=True), whole[edges])
    assert_same_bits(case.attend(*decodes, (1, 3, 290))[: len(edges)], whole[edges])
    for start, stop in (
        (1, 20),
        (250, 259),
        (131, 300),
        (end - 277, end),
        (max(end - 900, 0), end),
    ):
        assert_same_bits(case.attend((1, 0, 37), (0, start, stop))[37:], whole[start:stop])


def own_backend(device):
    return "triton" if INTERPRETED or device == "cuda" else "torch_native"


@pytest.mark.parametrize("name", SMALL)
def test_odd_shapes_are_close_to_float64(device, dtype, name):
    case = Case(own_backend(device), SMALL[name], 530, dtype, device)
    check_close(case, [(0, 529, 530), (1, 0, 1), (1, 245, 267), (0, 254, 257)], dtype)
    check_close(case, [(0, 70, 71), (1, 255, 256)], dtype)


@pytest.mark.parametrize("name", SMALL)
def test_decode_and_any_chunking_have_the_same_bits_as_one_prefill(device, dtype, name):
    check_same_bits(
        Case(own_backend(device), SMALL[name], 1100 if device == "cuda" else 400, dtype, device)
    )


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("backend", [TRITON, FA3])
def test_published_shapes_are_right_and_keep_their_bits(backend, name):
    case = Case(backend, REAL[name], 8800, torch.bfloat16, "cuda")
    check_close(
        case, [(0, 8799, 8800), (1, 1000, 1100), (1, 8170, 8210), (0, 0, 9)], torch.bfloat16
    )
    check_same_bits(case)


@pytest.mark.gpu
def test_tokens_that_fold_their_own_segments_have_the_same_bits():
    case = Case("triton", MLA, 3000, torch.bfloat16, "cuda")
    runs = [(0, 2999, 3000), (1, 700, 701)]
    split = case.attend(*runs)
    case.backend.most_parts = 0
    assert_same_bits(case.attend(*runs), split)


@pytest.mark.parametrize("backend", [TRITON, FA3])
def test_slots_beyond_two_billion_elements_are_right(backend):
    case = Case(backend, MLA, 300, torch.bfloat16, "cuda")
    expected = case.attend((0, 0, 300))
    shift = 2**31 // 576
    pool = torch.empty(shift + len(case.v), 1, 576, dtype=torch.bfloat16, device="cuda")
    pool[shift:] = torch.cat([case.v, case.k], 2)
    case.v, case.k = pool.split([512, 64], 2)
    case.table += shift
    assert_same_bits(case.attend((0, 0, 300)), expected)


@pytest.mark.parametrize("name", ["mla", "gqa"])
@pytest.mark.parametrize("backend", [TRITON, FA3, FLASHINFER])
def test_normal_mode_is_right(backend, name):
    case = Case(backend, REAL[name], 2500, torch.bfloat16, "cuda", deterministic=False)
    check_close(case, [(0, 2499, 2500), (1, 1000, 1100), (0, 0, 9)], torch.bfloat16)
    check_close(case, [(0, 2499, 2500), (1, 10, 11)], torch.bfloat16)


@pytest.mark.parametrize(
    "backend", ["triton" if INTERPRETED else "torch_native", TRITON, FA3, FLASHINFER]
)
def test_the_expanded_form_is_close_to_float64(backend):
    on_cpu = INTERPRETED or backend == "torch_native"
    device = torch.device("cpu" if on_cpu else "cuda")
    dtype = torch.float32 if on_cpu else torch.bfloat16
    shape = SMALL["mla"] if on_cpu else MLA
    nope = shape.qk_nope_head_dim
    rope = key_dim(shape)
    heads = shape.heads
    q, q_rot, k, v, k_rot = (
        torch.randn(size, device=device).to(dtype)
        for size in (
            (45, heads, nope),
            (45, heads, rope),
            (75, heads, nope),
            (75, heads, shape.v_head_dim),
            (75, 1, rope),
        )
    )
    spans = Spans(*np.array([[0, 40], [40, 5], [0, 30], [0, 1]]))
    plan = Case(backend, shape, 50, dtype, device, deterministic=False).backend.plan_expanded(
        spans, Uploader(device)
    )
    found = plan.attend(Operands(q, k, v, shape.scale, q_rot, k_rot))
    q = torch.cat([q, q_rot], 2)
    k = torch.cat([k, k_rot.expand(-1, heads, -1)], 2)
    expected = torch.cat(
        [reference(q[part], k[part], v[part], shape.scale) for part in (slice(40), slice(40, None))]
    )
    assert relative_error(found, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("backend", [FA3, FLASHINFER])
def test_free_splitting_makes_a_row_depend_on_its_batch(backend):
    """Why deterministic mode refuses FlashInfer, whose splitting cannot be turned off."""
    case = Case(backend, MLA, 4000, torch.bfloat16, "cuda", deterministic=False)
    alone = case.attend((0, 3999, 4000))
    assert not all(
        same_bits(case.attend((0, 3999, 4000), *[(1, 3000, 3001)] * n)[:1], alone)
        for n in (1, 7, 63)
    )
