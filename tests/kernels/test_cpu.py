"""What the CPU kernels assume of torch and its libraries,
for every library that this machine can run.
"""

import itertools

import numpy as np
import pytest
import torch

from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.cpu import attention_tiles
from deepseek_det_kernels.cpu import matmul as products
from deepseek_det_kernels.cpu.attention import attend
from deepseek_det_kernels.cpu.library import library
from deepseek_det_kernels.cpu.matmul import matmul
from deepseek_det_kernels.cpu.primitives import row_sum
from deepseek_det_kernels.cpu.rope import rope_and_cache
from deepseek_det_kernels.formats import Operands, Rotary

from ..helpers import assert_same_bits, relative_error

LIBRARIES = ["BLAS", "oneDNN", "oneDNN-bf16"]
DTYPES = [torch.bfloat16, torch.float32]


@pytest.fixture(params=LIBRARIES[: LIBRARIES.index(library()) + 1])
def each_library(request, monkeypatch):
    monkeypatch.setattr(products, "library", lambda: request.param)


@pytest.fixture(autouse=True)
def seeded_and_threads_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def cancelling(rows, columns, depth, dtype):
    """Operands whose exact product is zero,
    so that even a bfloat16 result shows the order of summing.
    """
    x = torch.randn(rows, depth // 2)
    weight = torch.randn(columns, depth // 2)
    order = torch.randperm(depth)
    x, weight = (
        torch.nn.functional.pad(torch.cat(pair, 1), (0, depth % 2))
        for pair in ([x, x], [weight, -weight])
    )
    return x[:, order].to(dtype), weight[:, order].to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(530, 1100, 101), (70, 200, 2048), (40, 130, 2501), (17, 66, 33000)], ids=str
)
def test_an_output_ignores_other_rows_other_columns_and_threads(each_library, dtype, shape):
    x, weight = cancelling(*shape, dtype)
    whole = matmul(x, weight.T)
    assert (whole != 0).float().mean() > 0.2
    for threads, rows, columns in itertools.product((1, 5), (1, 17, len(x)), (1, 7, 64)):
        torch.set_num_threads(threads)
        assert_same_bits(matmul(x[-rows:], weight[-columns:].T), whole[-rows:, -columns:])
    assert_same_bits(matmul(x.T.contiguous().T[None], weight.T.contiguous()[None])[0], whole)


@pytest.mark.parametrize("shape", [(960, 576), (128, 7168)], ids=str)
def test_a_row_ignores_the_batch_where_an_older_onednn_splits_the_sum(each_library, shape):
    x = torch.randn(400, shape[1])
    weight = torch.randn(shape)
    assert_same_bits(matmul(x[:17], weight.T), matmul(x, weight.T)[:17])


@pytest.mark.parametrize("version", ["2.11.0+cu130", "2.12.1"])
def test_an_older_torchs_onednn_is_left_unused(monkeypatch, version):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert library.__wrapped__() == "BLAS"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (530, 3, 37), (3, 131, 33000)], ids=str)
def test_products_are_close_to_float64(each_library, dtype, shape):
    rows, columns, depth = shape
    x, weight, bias = (
        torch.randn(size).to(dtype) for size in ((rows, depth), (depth, columns), (columns,))
    )
    exact = x.double() @ weight.double()
    assert relative_error(matmul(x, weight), exact) < (4e-3 if dtype == torch.bfloat16 else 2e-6)
    assert relative_error(matmul(x, weight, bias, out_dtype=torch.float32), exact + bias) < 2e-6


@pytest.mark.parametrize("width", [1, 7, 63, 64, 65, 576, 16384, 16385, 70001])
def test_a_rows_sum_ignores_other_rows_and_threads(width):
    x = torch.randn(600 if width < 1000 else 9, width)
    whole = row_sum(x)
    assert relative_error(whole, x.double().sum(1, keepdim=True)) < 2e-6
    for threads, rows in itertools.product((1, 5), (1, 2, len(x))):
        torch.set_num_threads(threads)
        assert_same_bits(row_sum(x[-rows:]), whole[-rows:])
        assert_same_bits(row_sum(x.T.contiguous().T[-rows:]), whole[-rows:])


@pytest.mark.parametrize(("dim", "window"), [(22, 0), (64, 0), (64, 70), (576, 0)])
def test_attention_ignores_how_tiles_are_gathered_and_threads(monkeypatch, dim, window):
    q = torch.randn(91, 6, dim)
    k, v = torch.randn(2, 400, 2, dim)
    table = torch.randperm(400).view(2, 200).int()
    spans = Spans(*np.array([[0, 90], [90, 1], [105, 3], [0, 1]]))
    found = []
    for sharing, slab, threads in (
        (0, 2**20, 1),
        (0, 2**10, 5),
        (0, 2**12, 1),
        (2**30, 2**20, 5),
        (2**30, 2**12, 1),
    ):
        monkeypatch.setattr(attention_tiles, "WORTH_SHARING", sharing)
        monkeypatch.setattr(attention_tiles, "WORTH_A_CALL", sharing)
        monkeypatch.setattr(attention_tiles, "SLAB", slab)
        monkeypatch.setattr(attention_tiles, "_gathers", attention_tiles._gathers.__wrapped__)
        torch.set_num_threads(threads)
        found.append(attend(Operands(q, k, v, dim**-0.5, window=window), table, spans))
        monkeypatch.undo()
    for other in found[1:]:
        assert_same_bits(other, found[0])
    scores = (
        torch.einsum("cgd,kcd->cgk", q[-1].double().view(2, 3, dim), k[table[1, :4]].double())
        * dim**-0.5
    )
    expected = torch.einsum("cgk,kcd->cgd", scores.softmax(2), v[table[1, :4]].double())
    assert relative_error(found[0][-1], expected.flatten(0, 1)) < 2e-6


def test_a_slot_beyond_two_billion_elements_is_written_and_read():
    # Only the touched pages take memory.
    pool = torch.empty(2**24 + 9, 2, 1, 64, dtype=torch.bfloat16)
    slots = torch.tensor([len(pool) - 1], dtype=torch.int32)
    q, k, v = torch.randn(3, 1, 1, 64).bfloat16()
    rope_and_cache(
        q, k, v, Rotary(torch.ones(1, 64), False), slots * 0, slots, pool[:, 0], pool[:, 1]
    )
    out = attend(
        Operands(q, pool[:, 0], pool[:, 1], 0.1),
        slots[None],
        Spans(*np.array([[0], [1], [0], [0]])),
    )
    assert_same_bits(pool[-1:, 1], v)
    assert_same_bits(out, v)


def test_a_trainers_lower_matmul_precision_is_refused():
    x = torch.ones(2, 2)
    torch.set_float32_matmul_precision("medium")
    try:
        with pytest.raises(RuntimeError, match="set_float32_matmul_precision"):
            matmul(x, x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert matmul(x, x).tolist() == [[2, 2], [2, 2]]
