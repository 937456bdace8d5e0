import math
from fractions import Fraction

import pytest
import torch

from deepseek_det_kernels.emulation import products, tensor_core
from deepseek_det_kernels.emulation.tensor_core import RULES, dot
from deepseek_det_kernels.weight_formats import Fp8Weight
from tests.helpers import assert_same_bits, relative_error

each_format = pytest.mark.parametrize("dtype", RULES, ids=str)


def exponent(x, least):
    return max(math.frexp(x)[1] - 1, least)


def cut(x, unit_exponent):
    unit = Fraction(2) ** unit_exponent
    return math.trunc(x / unit) * unit


def by_the_rule(row, column, rule):
    """The published rule, in exact fractions."""
    total = Fraction(0)
    for start in range(0, len(row), rule.block):
        pairs = list(zip(row, column, strict=True))[start : start + rule.block]
        least = rule.least_exponent
        terms = [
            (Fraction(a) * Fraction(b), exponent(a, least) + exponent(b, least)) for a, b in pairs
        ]
        terms = [term for term in (*terms, (total, exponent(total, -126))) if term[0]]
        if terms:
            unit = max(-133, *(power for _, power in terms)) - rule.aligned_bits
            total = sum(cut(value, unit) for value, _ in terms)
            total = cut(total, max(exponent(total, -149) - rule.kept_bits, -149))
    return float(total)


def awkward(rows, depth, dtype):
    """Rows of many sizes, down to subnormal ones, with zeros among them."""
    info = torch.finfo(dtype)
    sizes = torch.logspace(math.log2(info.tiny) - 2, min(math.log2(info.max) - 6, 40), rows, 2)
    x = torch.randn(rows, depth) * torch.randint(-3, 4, (rows, depth)).exp2() * sizes[:, None]
    return (x * (torch.rand(rows, depth) > 0.2)).to(dtype)


@each_format
def test_the_compiled_loop_follows_the_rule(dtype):
    torch.manual_seed(0)
    a = awkward(9, 75, dtype)
    b = awkward(19, 75, dtype)
    rows, columns = a.float().tolist(), b.float().tolist()
    expected = [[by_the_rule(row, column, RULES[dtype]) for column in columns] for row in rows]
    assert dot(a, b.T).tolist() == expected
    assert (a.double() @ b.double().T).float().tolist() != expected


@pytest.mark.parametrize("dtype", [*RULES, torch.float32], ids=str)
def test_an_output_is_close_and_has_the_same_bits_in_any_tile_and_thread(dtype, monkeypatch):
    monkeypatch.setattr(tensor_core, "LEAST_SHARED_WORK", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)
    a = torch.randn(2, 130, 100).to(dtype)
    b = torch.randn(2, 100, 300).to(dtype)
    whole = dot(a, b)
    assert relative_error(whole, a.double() @ b.double()) < (1e-3 if dtype.itemsize == 1 else 1e-6)
    assert_same_bits(dot(a[1, 129:], b[1, :, 290:]), whole[1, 129:, 290:].contiguous())


def test_infinities_and_nans_reach_only_their_own_outputs():
    a = torch.tensor([[1, torch.inf], [torch.nan, 1], [1, 2], [3e38, 3e38]]).bfloat16()
    b = torch.tensor([[1, 1, 0], [1, -1, 0]]).bfloat16()
    expected = [[torch.inf, -torch.inf, torch.nan], [torch.nan] * 3, [3, -1, 0], [torch.inf, 0, 0]]
    torch.testing.assert_close(dot(a, b), torch.tensor(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@each_format
def test_a_hopper_gpu_follows_the_rule_at_its_edges(dtype):
    from deepseek_det_kernels.gemm.linear import linear

    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the rule is Hopper's")
    torch.manual_seed(0)
    is_fp8 = dtype.itemsize == 1
    x = awkward(200, 640, torch.bfloat16 if is_fp8 else dtype)
    x[-3:, 5] = torch.tensor([torch.inf, torch.nan, torch.finfo(x.dtype).max])
    x = x[:-3] if is_fp8 else x
    values = awkward(256, 640, dtype)

    def product(linear, device):
        own = values.to(device)
        if is_fp8:
            return linear(x.to(device), Fp8Weight(own, torch.ones(2, 5, device=device))).cpu()
        return linear(x.to(device), own, out_dtype=torch.float32).cpu()

    found = product(products.linear, "cpu")
    torch.testing.assert_close(found, product(linear, "cuda"), rtol=0, atol=0, equal_nan=True)
