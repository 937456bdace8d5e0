"""The kernels that quantize masters have the bits of the torch code, on which a CPU relies."""

import pytest
import torch

from deepseek_det_kernels import bit_layouts
from deepseek_det_kernels.packing import pack_words
from deepseek_det_kernels.training import rounding as kernels
from deepseek_det_patches.trainer.quantized import rounding
from tests.helpers import assert_same_bits

from ..conftest import ACCELERATED

pytestmark = pytest.mark.parametrize("device", [ACCELERATED])


def masters(*shape):
    """Numbers of few bits, so that ties are common, and of every size within a block."""
    torch.manual_seed(0)
    x = torch.randint(-64, 65, shape) * torch.exp2(torch.randint(-20, -5, shape).float())
    x[0] *= torch.rand(shape[1:])
    x[1, :, :32] = -0.0
    return x


def results(function, x, first, *block, values, device, dequantizes=True):
    x = x.to(device)
    first = first.to(device)
    out = values.to(device), torch.empty_like(first), torch.empty_like(x) if dequantizes else None
    function(x, first, *block, out)
    return [tensor.cpu().clone() for tensor in out if tensor is not None]


def assert_same_results(name, x, first, *block, values, device):
    functions = getattr(rounding, name), getattr(kernels, name)
    expected = results(functions[0], x, first, *block, values=values, device="cpu")
    for dequantizes in (True, False):
        options = {"values": torch.zeros_like(values), "device": device, "dequantizes": dequantizes}
        found = results(functions[1], x, first, *block, **options)
        for own, other in zip(found, expected, strict=False):
            assert torch.equal(own.view(torch.uint8), other.view(torch.uint8))

    x[-1, -1, -2:] = torch.tensor([torch.inf, torch.nan])
    *_, spoiled = results(functions[1], x, first, *block, values=values, device=device)
    assert not spoiled[-1, -1, -2:].isfinite().any()
    assert_same_bits(spoiled[0], expected[2][0])


@pytest.mark.parametrize(
    ("block", "shape"), [(128, (3, 192, 200)), (128, (3, 144, 256)), (32, (3, 40, 64))]
)
def test_fp8_is_as_close_as_can_be(device, dtype, block, shape):
    x = masters(*shape).to(dtype)
    first = torch.rand(shape[0], -(-shape[1] // block), -(-shape[2] // block)) / 200
    first[1] = 2.0**-8
    first[2, 0, :2] = torch.tensor([0, 1 / 464])
    values = torch.empty(shape, dtype=torch.float8_e4m3fn)
    assert_same_results("round_to_fp8", x, first, block, values=values, device=device)


def test_fp4_is_as_close_as_can_be(device, dtype):
    x = masters(3, 33, 96).to(dtype)
    first = torch.randint(118, 127, (3, 33, 3), dtype=torch.uint8)
    first[1:, 0] = 0
    first[0, 0] = 127
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7], dtype=dtype)
    near = [ties.nextafter(ties * 0), ties, ties.nextafter(ties * 2)]
    x[0, 0] = torch.cat([side.repeat(4) for side in near])
    values = torch.empty(3, 33, 3, 16, dtype=torch.uint8)
    assert_same_results("round_to_mxfp4", x, first, values=values, device=device)


@pytest.mark.parametrize("layout", [bit_layouts.FP4_LAYOUT, bit_layouts.FP8_LAYOUT])
def test_packed_codes_are_as_close_as_can_be(device, layout):
    codes = torch.randint(256, (70, 133), dtype=torch.uint8)
    tables = bit_layouts._byte_words(layout, torch.device(device))
    found = torch.empty(70, 132, dtype=torch.uint8, device=device)
    pack_words(codes.to(device)[:, 1:], tables, found)
    assert torch.equal(found.cpu(), bit_layouts.packed(codes[:, 1:], layout))
