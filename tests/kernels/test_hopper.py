"""Hopper's own kernels have the bits of the general ones, and are close to float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from deepseek_det_kernels.formats import SWIGLU, Activation
from deepseek_det_kernels.gemm import tiles
from deepseek_det_kernels.gemm.fp8 import fp8_linear
from deepseek_det_kernels.gemm.linear import head_product, linear
from deepseek_det_kernels.gemm.matmul import matmul
from deepseek_det_kernels.gemm.quantize import quantize_for
from deepseek_det_kernels.launch import chip_of, has_hopper_kernels, recorded
from deepseek_det_kernels.moe import fp4_product
from deepseek_det_kernels.moe.experts import expert_linear
from deepseek_det_kernels.moe.grouping import group
from deepseek_det_kernels.weight_formats import Fp4Weight

from ..helpers import assert_same_bits, relative_error, same_bits
from ..models.reference import dequantize_mxfp4
from .conftest import TOLERANCE
from .test_attention import FA3, MLA, Case, check_close
from .test_fp8 import QUANTIZATION_ERROR, random_weight

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def on_hopper():
    if not has_hopper_kernels(GPU):
        pytest.skip("needs Hopper and Triton 3.6")
    torch.manual_seed(0)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=GPU)


def through(kernel, compute):
    """The result, once it is sure that this kernel gives it."""
    with recorded(chip_of(GPU)) as launches:
        compute()
    assert kernel in [launch.kernel.__name__ for launch in launches]
    return compute()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width, depth", [(3648, 2048), (61, 512), (256, 7168)])
def test_a_few_rows(width, depth, dtype):
    x = random(300, depth, dtype=dtype)
    weight = random(width, depth, dtype=dtype)
    whole = matmul(x, weight.T, out_dtype=torch.float32)
    for rows in (1, 3, 8, 13, *([70, 250] if width <= 256 else [])):
        found = through(
            "_few_rows_kernel", lambda n=rows: linear(x[:n], weight, None, torch.float32)
        )
        assert_same_bits(found, whole[:rows])
        assert relative_error(found, x[:rows].double() @ weight.double().T) < 1e-4


@pytest.mark.parametrize("is_value", [False, True])
def test_a_few_rows_of_each_head(is_value):
    keys, values = random(5, 256, 512).split(128, 1)
    matrices = values.mT if is_value else keys
    x = random(300, 5, matrices.shape[1] + 64)[..., :-64]
    whole = head_product(x, matrices)
    for rows in (1, 8, 13):
        found = through("_few_heads_kernel", lambda n=rows: head_product(x[:n], matrices))
        assert_same_bits(found, whole[:rows])
        exact = torch.einsum("thd,hdw->thw", x[:rows].double(), matrices.double())
        assert relative_error(found, exact) < TOLERANCE[torch.bfloat16]


def test_a_few_rows_of_deep_heads():
    matrices = random(8, 1024, 4096).mT
    x = random(70, 8, 4096)
    found = through("_few_rows_kernel", lambda: head_product(x[:3], matrices))
    assert_same_bits(found, head_product(x, matrices)[:3])
    exact = torch.einsum("thd,hdw->thw", x[:3].double(), matrices.double())
    assert relative_error(found, exact) < TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize("width, depth", [(2100, 7168), (12288, 1536), (128, 512)])
def test_a_few_fp8_rows(width, depth):
    weight = random_weight(width, depth)
    x = random(70, depth)
    whole = fp8_linear(x, weight, tile=tiles.FP8[-1][1])
    exact = x.double() @ weight.dequantized(torch.float32).double().T
    for rows in (1, 13, *([40, 70] if width < 4096 else [])):
        found = through("_few_fp8_rows_kernel", lambda n=rows: fp8_linear(x[:n], weight))
        assert_same_bits(found, whole[:rows])
        assert relative_error(found, exact[:rows]) < QUANTIZATION_ERROR


@pytest.mark.parametrize(
    ("width", "depth", "block_rows", "ue8m0"), [(896, 16384, 128, False), (2112, 7168, 64, True)]
)
def test_a_narrow_fp8_product_that_is_spread_along_k(width, depth, block_rows, ue8m0):
    weight = random_weight(width, depth, block_rows=block_rows, power_of_two_scales=ue8m0)
    x = random(70, depth)
    whole = fp8_linear(x, weight, tile=tiles.FP8[-1][1])
    exact = x.double() @ weight.dequantized(torch.float32).double().T
    for rows in (x[-1:], x[-3:], quantize_for(weight, x[-2:])):
        found = through("_run_products_kernel", partial(fp8_linear, rows, weight))
        assert_same_bits(found, whole[-len(rows) :])
        assert relative_error(found, exact[-len(rows) :]) < QUANTIZATION_ERROR


@pytest.mark.parametrize(
    ("kernel", "width", "depth", "rows", "activation"),
    [("_run_products_kernel", 512, 7168, 1, SWIGLU), ("_few_fp8_rows_kernel", 864, 2560, 9, None)],
)
def test_a_lone_tokens_narrow_fp8_experts(kernel, width, depth, rows, activation):
    weight = random_weight(12, width, depth)
    x = random(5 * rows, depth)
    ids = torch.rand(5, 12, device=GPU).argsort(1)[:, :9].int()
    whole = expert_linear(x, weight, group(ids, 12), activation)
    lone = group(ids[:1], 12)
    found = through(kernel, lambda: expert_linear(x[:rows], weight, lone, activation))
    assert_same_bits(found, whole[:9])
    matrices = weight.dequantized(torch.float32)[ids[0]].double()
    exact = (matrices @ x[:rows, :, None].double())[..., 0]
    if activation:
        exact = F.silu(exact[:, : width // 2]) * exact[:, width // 2 :]
    assert relative_error(found, exact) < 2 * QUANTIZATION_ERROR


@pytest.mark.parametrize(("limit", "runs"), [(None, 48), (0.5, 48), (None, 72)])
def test_fp4_experts_with_few_rows_and_with_many(limit, runs):
    blocks = torch.randint(256, (20, 192, runs, 16), dtype=torch.uint8, device=GPU)
    scales = torch.randint(119, 124, (20, 192, runs), dtype=torch.uint8, device=GPU)
    weight = Fp4Weight(Fp4Weight.laid_out(blocks), scales)
    x = random(900, 32 * runs)
    liking = torch.rand(900, 20, device=GPU) * torch.arange(1, 21, device=GPU)
    ids = liking.topk(2).indices.int()
    operands = x, weight, group(ids, 20), limit and Activation(limit)
    whole = expert_linear(*operands, tile=fp4_product.TILES[-1][1])
    assert_same_bits(
        through("_specialized_product_kernel", lambda: expert_linear(*operands)), whole
    )
    for tokens in (1, 7, 40, 70):
        compute = partial(
            expert_linear, x[:tokens], weight, group(ids[:tokens], 20), limit and Activation(limit)
        )
        found = through("_few_fp4_rows_kernel", compute)
        assert_same_bits(found, whole[: 2 * tokens])
    matrices = dequantize_mxfp4(blocks, scales)[ids[:70].long()]
    exact = torch.einsum("tkwd,td->tkw", matrices, x[:70].double()).flatten(0, 1)
    if limit:
        gates, ups = exact.chunk(2, 1)
        exact = torch.nn.functional.silu(gates.clamp(max=limit)) * ups.clamp(-limit, limit)
    assert relative_error(found, exact) < 2 * TOLERANCE[torch.bfloat16]


def test_a_large_fp8_product_that_ends_inside_a_tile():
    weight = random_weight(2112, 1024)
    x = random(2001, 1024)
    found = through("_specialized_product_kernel", lambda: fp8_linear(x, weight))
    assert_same_bits(found, fp8_linear(x, weight, tile=tiles.FP8[-1][1]))
    exact = x.double() @ weight.dequantized(torch.float32).double().T
    assert relative_error(found, exact) < QUANTIZATION_ERROR


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize("is_fp8", [False, True])
def test_experts_with_full_short_and_empty_blocks(is_fp8, gate):
    weight = random_weight(9, 768, 512) if is_fp8 else random(9, 832, 512) / 23
    plain = weight.dequantized(torch.float32) if is_fp8 else weight
    x = random(1501, 512)
    ids = (torch.rand(1501, 8, device=GPU) * torch.arange(1, 9, device=GPU)).topk(2).indices
    groups = group(ids.int(), 9)
    found = through(
        "_specialized_product_kernel",
        lambda: expert_linear(x, weight, groups, SWIGLU if gate else None),
    )
    tile = tiles.expert_tile(16, 1 if is_fp8 else 2, chip_of(GPU))
    assert_same_bits(found, expert_linear(x, weight, groups, SWIGLU if gate else None, tile=tile))
    exact = torch.einsum("td,ewd->tew", x.double(), plain.double())
    exact = exact[torch.arange(1501, device=GPU)[:, None], ids].flatten(0, 1)
    if gate:
        gates, ups = exact.chunk(2, 1)
        exact = torch.nn.functional.silu(gates) * ups
    tolerance = QUANTIZATION_ERROR if is_fp8 else TOLERANCE[torch.bfloat16]
    assert relative_error(found, exact) < tolerance * (1 + gate)


@pytest.mark.parametrize("depth", [64, 1408])
def test_experts_with_many_tiles_for_each_processor(depth):
    """Programs claim those as they go. At a depth of one step, the loads are tiles ahead."""
    weight = random(30, 1024, depth) / 23
    x = random(9000, depth)
    ids = (torch.rand(9000, 30, device=GPU) * torch.arange(1, 31, device=GPU)).topk(4).indices
    groups = group(ids.int(), 30)
    found = through("_specialized_product_kernel", lambda: expert_linear(x, weight, groups))
    tile = tiles.expert_tile(16, 2, chip_of(GPU))
    assert_same_bits(found, expert_linear(x, weight, groups, tile=tile))


@pytest.mark.parametrize("kernel", ["_values_kernel", "_decode_kernel"])
@pytest.mark.parametrize("heads, length", [(16, 8800), (4, 2200), (128, 2200)])
@pytest.mark.parametrize("backend", [FA3])
def test_our_decodes_have_fa3s_bits(backend, heads, length, kernel):
    case = Case(backend, replace(MLA, heads=heads), length, torch.bfloat16, "cuda")
    if kernel == "_decode_kernel":
        case.backend.split_kv_blocks = 0
    positions = (0, 63, 64, 130, 200, 700, 2047, 2048, length - 1)
    steps = [[(0, position, position + 1), (1, 70, 71)] for position in positions]
    steps = [runs[:1] for runs in steps] + steps  # a lone token's blocks are copied earlier
    ours = [through(kernel, lambda runs=runs: case.attend(*runs)) for runs in steps]
    padded = [case.attend(*runs, graphed=True) for runs in steps]
    check_close(case, steps[-1], torch.bfloat16)
    case.backend.has_own_kernels = False
    for runs, *results in zip(steps, ours, padded, strict=True):
        for result in results:
            assert_same_bits(result, case.attend(*runs))


@pytest.mark.parametrize("heads", [4, 16, 32])
@pytest.mark.parametrize("backend", [FA3])
def test_decodes_that_share_a_prefix_have_their_lone_bits(backend, heads):
    case = Case(backend, replace(MLA, heads=heads), 8800, torch.bfloat16, "cuda", sequences=41)
    for row in range(41):
        case.share_prefix(row, 8300 if row % 5 else 100 * row)
    runs = [(row, 8799 - 17 * row, 8800 - 17 * row) for row in range(41)]
    alone = torch.cat([case.attend(run) for run in runs])
    for graphed in (False, True):
        assert_same_bits(case.attend(*runs, graphed=graphed), alone)
        assert case.plan.moved is not None
    check_close(case, runs, torch.bfloat16)


@pytest.mark.parametrize("heads, length", [(16, 8800), (4, 4400), (64, 2300), (128, 4400)])
@pytest.mark.parametrize("backend", [FA3])
def test_our_prefill_has_fa3s_bits(backend, heads, length):
    case = Case(backend, replace(MLA, heads=heads), length, torch.bfloat16, "cuda")
    case.backend.own_prefill_efficiency = 0
    steps = [
        [(0, 0, length)],
        [(0, 0, 17)],
        [(0, 2047, 2049 + 16), (1, 63, 130)],
        [(0, length - 1, length), (1, 5, 8), (1, length - 301, length), (0, 9, 10), (0, 70, 201)],
    ]
    ours = [through("_prefill_kernel", lambda runs=runs: case.attend(*runs)) for runs in steps]
    check_close(case, steps[-1], torch.bfloat16)
    case.backend.has_own_kernels = False
    for runs, result in zip(steps, ours, strict=True):
        assert_same_bits(result, case.attend(*runs))
    case.backend.segment = 1024  # the comparison can fail
    assert not same_bits(ours[0], case.attend(*steps[0]))


@pytest.mark.parametrize("backend", [FA3])
def test_a_spoiled_key_reaches_only_the_later_tokens_of_our_prefill(backend):
    case = Case(backend, MLA, 2300, torch.bfloat16, "cuda")
    clean = case.attend((0, 0, 2300))
    case.k[case.table[0, 2102]] = torch.nan
    spoiled = through("_prefill_kernel", lambda: case.attend((0, 0, 2300)))
    assert_same_bits(spoiled[:2102], clean[:2102])
    assert spoiled[2102:].isnan().all()
