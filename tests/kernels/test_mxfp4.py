"""gpt-oss's experts, with plain and with MXFP4 weights."""

import pytest
import torch

from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.formats import Activation
from deepseek_det_kernels.launch import recorded
from deepseek_det_kernels.weight_formats import Mxfp4Weight

from ..helpers import assert_same_bits, relative_error
from ..models.reference import dequantize_mxfp4
from .compiling import FLOAT_ATOMIC, compile_launches, each_chip
from .conftest import TOLERANCE

EXPERTS = 7
PICKS = 3
LIMIT = 7.0
GATE = Activation(LIMIT, slope=1.702, up_offset=1.0, interleaved=True)


def random_weight(rows, depth, device):
    blocks = torch.randint(256, (EXPERTS, rows, depth // 32, 16), dtype=torch.uint8, device=device)
    return Mxfp4Weight(
        blocks, torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8, device=device)
    )


def widened(weight, dtype):
    """In the layout of an unquantized checkpoint."""
    return dequantize_mxfp4(weight.values, weight.scales).to(dtype).mT.contiguous().mT


class Product:
    def __init__(self, tokens, width, depth, dtype, device):
        self.x = torch.randn(tokens, depth, device=device).to(dtype)
        self.weight = random_weight(width, depth, device)
        self.bias = torch.randn(EXPERTS, width, device=device).to(dtype)
        # One expert is idle.
        self.ids = torch.rand(tokens, EXPERTS - 1, device=device).argsort(1)[:, :PICKS].int()

    def run(self, ops, tokens, limit, weight=None, **options):
        groups = ops.group(self.ids[-tokens:].clone(), EXPERTS)
        weight = self.weight if weight is None else weight
        return ops.expert_linear(
            self.x[-tokens:].clone(), weight, groups, limit and GATE, self.bias, **options
        )

    def exact(self):
        products = (
            torch.einsum("td,ewd->tew", self.x.double(), widened(self.weight, torch.float64))
            + self.bias
        )
        return products.take_along_dim(self.ids.long()[..., None], 1).flatten(0, 1)


@pytest.mark.parametrize("tokens", [1, 45])
@pytest.mark.parametrize("packed", [True, False], ids=["mxfp4", "plain"])
def test_biased_experts_are_close_to_float64(ops, device, dtype, tokens, packed):
    case = Product(tokens, 176, 288, dtype, device)
    weight = case.weight if packed else widened(case.weight, dtype)
    exact = case.exact()
    assert relative_error(case.run(ops, tokens, None, weight), exact) < TOLERANCE[dtype]

    gate = exact[:, ::2]
    up = exact[:, 1::2]
    assert gate.max() > LIMIT and up.max() > LIMIT and up.min() < -LIMIT
    gate = gate.clamp(max=LIMIT)
    up = up.clamp(-LIMIT, LIMIT)
    activated = gate * (1.702 * gate).sigmoid() * (up + 1)
    assert relative_error(case.run(ops, tokens, LIMIT, weight), activated) < TOLERANCE[dtype]
    apart = ops.activate(case.run(ops, tokens, None, weight), GATE)
    assert_same_bits(apart, case.run(ops, tokens, LIMIT, weight))


def test_every_code_at_small_and_large_scales_is_close_enough_to_be_exact(ops, device):
    scales = torch.tensor([2, 40, 100, 126, 127, 128, 160, 252], dtype=torch.uint8, device=device)
    blocks = (
        torch.arange(256, dtype=torch.uint8, device=device)
        .view(16, 1, 16)
        .repeat(len(scales), 1, 1)
    )
    weight = Mxfp4Weight(blocks[None], scales.repeat_interleave(16).view(1, -1, 1))
    groups = ops.group(torch.zeros(32, 1, dtype=torch.int32, device=device), 1)
    found = ops.expert_linear(torch.eye(32, device=device), weight, groups)
    assert torch.equal(found.double(), widened(weight, torch.float64)[0].T)


def test_a_nan_is_not_clamped_to_a_close_number(ops, device):
    case = Product(45, 176, 288, torch.float32, device)
    case.x[-1, 5] = torch.nan
    spoiled = case.run(ops, 45, LIMIT).isnan()
    assert spoiled[-PICKS:].all() and not spoiled[:-PICKS].any()


@pytest.mark.parametrize("limit", [None, LIMIT])
def test_a_token_has_the_same_bits_in_any_batch_in_a_shard_and_with_widened_weights(
    ops, device, dtype, limit
):
    case = Product(400, 176, 736, dtype, device)
    whole = case.run(ops, 400, limit)
    plain = widened(case.weight, dtype)
    whole_plain = case.run(ops, 400, limit, plain)
    for tokens in (1, 2, 20, 21, 114, 115):  # both sides of the tile tables' edges
        assert_same_bits(case.run(ops, tokens, limit), whole[-tokens * PICKS :])
        assert_same_bits(case.run(ops, tokens, limit, plain), whole_plain[-tokens * PICKS :])
    if device == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        assert_same_bits(whole, whole_plain)
    case.weight = Mxfp4Weight(case.weight.values[:, 128:], case.weight.scales[:, 128:])
    case.bias = case.bias[:, 128:]
    assert_same_bits(case.run(ops, 400, limit), whole[:, 64 if limit else 128 :])


@pytest.mark.gpu
def test_every_tile_gives_the_same_bits_at_gpt_oss_depth():
    from deepseek_det_kernels.moe.mxfp4_product import TILES

    torch.manual_seed(0)
    ops = pick_ops("cuda", deterministic=True)
    case = Product(150, 2880, 2880, torch.bfloat16, "cuda")
    first, *others = (case.run(ops, 150, None, tile=tile) for _, tile in TILES)
    assert relative_error(first, case.exact()) < TOLERANCE[torch.bfloat16]
    for other in others:
        assert_same_bits(other, first)


def test_the_stock_product_does_differ_between_batches():
    torch.manual_seed(0)
    ops = pick_ops("cpu", deterministic=False)
    case = Product(400, 176, 736, torch.float32, "cpu")
    assert not torch.equal(case.run(ops, 1, None), case.run(ops, 400, None)[-PICKS:])


@each_chip
def test_each_tile_compiles_and_fits_every_chip(chip):
    ops = pick_ops("cuda", deterministic=True)
    packed = random_weight(5760, 2880, "meta")
    plain = torch.empty(EXPERTS, 2880, 5760, dtype=torch.bfloat16, device="meta").mT
    cases = [(tokens, packed, torch.bfloat16) for tokens in (1, 50, 400)]
    with recorded(chip) as launches:
        for tokens, weight, dtype in [
            *cases,
            (400, plain, torch.bfloat16),
            (1, packed, torch.float32),
        ]:
            x, bias = (
                torch.empty(shape, dtype=dtype, device="meta")
                for shape in ((tokens, 2880), (EXPERTS, 5760))
            )
            groups = ops.group(
                torch.empty(tokens, PICKS, dtype=torch.int32, device="meta"), EXPERTS
            )
            ops.expert_linear(x, weight, groups, GATE, bias)
    kernels = list(compile_launches(launches, chip))
    assert len(kernels) >= 5
    for kernel in kernels:
        assert kernel.metadata.shared <= chip.shared_memory and not FLOAT_ATOMIC.search(
            kernel.asm["ptx"]
        )
        # 0.5 starts as a denormal.
        assert "mul.ftz" not in kernel.asm["ptx"] and "mul.rn.ftz" not in kernel.asm["ptx"]
