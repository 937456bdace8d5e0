"""FP8 has no CPU mirror: a CPU dequantizes the weights."""

from dataclasses import replace

import pytest
import torch

from deepseek_det_kernels.gemm import tiles
from deepseek_det_kernels.gemm.fp8 import fp8_linear
from deepseek_det_kernels.gemm.quantize import quantize, quantize_for
from deepseek_det_kernels.moe import grouping
from deepseek_det_kernels.moe.experts import expert_linear
from deepseek_det_kernels.weight_formats import Fp8Weight

from ..helpers import assert_same_bits, relative_error

pytestmark = pytest.mark.gpu

# Rounding to e4m3's three bits of mantissa has a relative RMS error of at most 2^-3 / sqrt(12) =
# 0.036, and errors of independent terms keep that ratio through a sum.
QUANTIZATION_ERROR = 0.036
EDGES = sorted({1, 2, 300, *(most + step for most, _ in tiles.FP8[:-1] for step in (-1, 0, 1))})


def random_weight(*shape, power_of_two_scales=False, block_rows=128):
    torch.manual_seed(0)
    values = (64 * torch.randn(shape, device="cuda")).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (
        torch.rand(*shape[:-2], -(-shape[-2] // block_rows), -(-shape[-1] // 128), device="cuda")
        + 0.5
    )
    return Fp8Weight(values, scales / 2048, block_rows, power_of_two_scales)


def quantized_in_torch(x, power_of_two_scales):
    runs = []
    for run in x.float().split(128, 1):
        scale = (run.abs().amax(1, keepdim=True).clamp(min=1e-10).double() / 448).float()
        scale = 2 ** scale.double().log2().ceil() if power_of_two_scales else scale
        runs.append((run / scale).to(torch.float8_e4m3fn).double() * scale)
    return torch.cat(runs, 1)


@pytest.mark.parametrize("ue8m0", [False, True])
def test_short_last_blocks_are_close_to_the_dequantized_product(ue8m0):
    weight = random_weight(576, 1200, power_of_two_scales=ue8m0)
    x = torch.randn(33, 1200, device="cuda").half()
    x[0] = 0
    found = fp8_linear(x, weight)
    plain = weight.dequantized(torch.float32).double()
    assert relative_error(found, quantized_in_torch(x, ue8m0) @ plain.T) < 1e-3
    assert relative_error(found, x.double() @ plain.T) < QUANTIZATION_ERROR


def test_a_neighbour_with_large_activations_changes_no_scale():
    x = torch.randn(2, 512, device="cuda").bfloat16()
    x[1] *= 1e4
    for alone, together in zip(quantize(x[:1]), quantize(x), strict=True):
        assert_same_bits(alone, together[:1])


@pytest.mark.parametrize("block_rows", [128, 64, 16])
def test_a_row_has_the_same_bits_across_the_tile_tables_edges(block_rows):
    weight = random_weight(576, 2048, block_rows=block_rows)
    x = torch.randn(3000, 2048, device="cuda").bfloat16()
    whole = fp8_linear(x, weight)
    for rows in EDGES:
        assert_same_bits(fp8_linear(x[-rows:], weight), whole[-rows:])


@pytest.mark.parametrize("rows", [2, 40, 3000, 7001])
def test_columns_that_ranks_quantized_apart_give_the_same_bits(rows):
    stack = random_weight(2, 512, 1024, power_of_two_scales=True)
    weight = replace(stack, values=stack.values[1], scales=stack.scales[1])
    x = torch.randn(rows, 1024, device="cuda").bfloat16()
    parts = [quantize_for(weight, part) for part in x.chunk(4, 1)]
    values = torch.cat([part.values.view(torch.uint8) for part in parts], 1)
    scales = torch.cat([part.scales for part in parts], 1)
    joined = replace(parts[0], values=values.view(torch.float8_e4m3fn), scales=scales)
    groups = grouping.group(torch.tensor([[1, 0]] * rows, dtype=torch.int32, device="cuda"), 2)
    blocks = torch.cat(values.chunk(4, 1)).view(torch.float8_e4m3fn)
    gathered = quantize_for(weight, torch.stack(x.chunk(4, 1)).transpose(0, 1))
    for arrived in (joined, replace(joined, values=blocks, shares=4), gathered):
        assert_same_bits(fp8_linear(arrived, weight), fp8_linear(x, weight))
        assert_same_bits(expert_linear(arrived, stack, groups), expert_linear(x, stack, groups))


def test_experts_have_the_same_bits_as_dense_layers_at_every_size():
    weight = random_weight(2, 512, 1024)
    x = torch.randn(700, 1024, device="cuda").bfloat16()
    ids = torch.tensor([[1, 0]], dtype=torch.int32, device="cuda").repeat(700, 1)
    dense = fp8_linear(x, Fp8Weight(weight.values[1], weight.scales[1]))
    for rows in EDGES:
        assert_same_bits(
            expert_linear(x[:rows], weight, grouping.group(ids[:rows], 2))[::2], dense[:rows]
        )
