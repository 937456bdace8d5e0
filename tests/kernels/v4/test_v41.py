"""V4.1's kernels: its FP8 products, and its layers as a whole against the CPU's."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from deepseek_det.layers.ops import pick_ops
from deepseek_det.models.families import build_drafter, checkpoint_source
from deepseek_det.runner.model_runner import ModelRunner
from deepseek_det.scheduler.batch import ModelInputs
from deepseek_det.weights.loader import load_weights
from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.formats import SWIGLU
from deepseek_det_kernels.weight_formats import Mxfp8Weight, map_tensors

from ...helpers import assert_same_bits, random_prompt, relative_error, resolved_args
from ...models.driver import load
from ..conftest import ACCELERATED, INTERPRETED, TOLERANCE

accelerated = pytest.mark.parametrize("device", [ACCELERATED])


def random_weight(device, groups, width, depth, block_rows=32):
    """A weight with every code but NaN, and the same in float64."""
    torch.manual_seed(0)
    codes = torch.randint(256, (groups, width, depth), dtype=torch.uint8)
    codes[codes & 127 == 127] = 0
    scales = torch.randint(113, 119, (groups, width // block_rows, depth // 32), dtype=torch.uint8)
    factors = (scales.double() - 127).exp2().repeat_interleave(block_rows, 1)
    exact = codes.view(torch.float8_e4m3fn).double() * factors.repeat_interleave(32, 2)
    weight = Mxfp8Weight(Mxfp8Weight.laid_out(codes), scales, block_rows)
    return map_tensors(weight, lambda x: x.to(device)), exact.to(device)


def test_an_mxfp8_weight_dequantizes_exactly_to_bfloat16():
    weight, exact = random_weight("cpu", 2, 24, 256, block_rows=8)
    assert torch.equal(weight.dequantized(torch.bfloat16).double(), exact)


@accelerated
@pytest.mark.parametrize("tokens", [3, 400])
def test_mxfp8_products_are_close_to_float64(ops, device, tokens):
    dtype = torch.float32 if INTERPRETED else torch.bfloat16
    weight, exact = random_weight(device, 2, 72, 384, block_rows=8)
    x = torch.randn(tokens, 2, 384).to(device, dtype)
    expected = torch.einsum("tgd,gwd->tgw", x.double(), exact)
    assert relative_error(ops.group_linear(x, weight), expected) < TOLERANCE[dtype]
    ids = torch.tensor([[1, 0]] * 3, dtype=torch.int32, device=device)
    found = ops.expert_linear(x[:3].flip(1).flatten(0, 1), weight, ops.group(ids, 2))
    assert relative_error(found, expected[:3].flip(1).flatten(0, 1)) < TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1, 1792, 5120), (1, 36864, 1280), (8, 1024, 4096), (1, 320, 2304), (1, 288, 5120)]
)
def test_mxfp8_products_have_the_bits_of_the_dequantized_weight_at_any_size(shape):
    ops = pick_ops("cuda", deterministic=True)
    weight, exact = random_weight("cuda", *shape)
    x = torch.randn(1000, shape[0], shape[2]).to("cuda", torch.bfloat16)
    expected = ops.group_linear(x, exact.bfloat16())
    for tokens in (1, 6, 8, 9, 16, 17, 33, 64, 200, 1000):
        assert_same_bits(ops.group_linear(x[:tokens], weight), expected[:tokens])
    ids = torch.zeros(40, 1, dtype=torch.int32, device="cuda")
    groups = ops.group(ids, shape[0])
    inner = ops.expert_linear(x[:40, 0], weight, groups, SWIGLU)
    assert_same_bits(inner, ops.activate(expected[:40, 0].contiguous(), SWIGLU))


@torch.no_grad()
def outputs(model, folder, length):
    """The hidden states and taps of a prompt in two steps, and DSpark's block after it."""
    table = model.weights
    decoder, drafter = build_drafter(model.config, table, model.decoder)
    load_weights(table, checkpoint_source(folder, model.config), table.optional, progress=False)
    model = replace(model, decoder=decoder, draft=replace(model, decoder=drafter))
    args = resolved_args(device=model.device.type, disable_cuda_graph=True)
    runner = ModelRunner(model, args, 240)
    ids = np.array(random_prompt(length))
    rows = []
    for start, stop in ((0, length - 1), (length - 1, length)):
        own = ModelInputs(Spans.single(start, stop, 1), ids[start:stop], np.arange(start, stop) + 1)
        rows.append(runner.run(own))
    page = (length - 1) // runner.pool.page + 1
    pages = np.array([[page, page - 1]] * 5)
    block = ModelInputs(
        Spans.single(length, length + 5, 1), ids[:5], 0 * ids[:5], window_pages=pages
    )
    return torch.cat(rows).cpu(), runner.draft.run(block).cpu()


@accelerated
@pytest.mark.parametrize("name", ["v41", "v41-fp4"])
@pytest.mark.slow
def test_v41s_layers_and_dspark_are_close_to_the_cpus(checkpoint, ops, device, name):
    """Rounded keys at the edge of two codes may differ, so the median token is judged."""
    few = {"index_topk": 2, "candidate_topk_blocks": 2, "sliding_window": 5, "n_routed_experts": 3}
    folder = checkpoint(name, **few)
    length = 15 if INTERPRETED else 150
    expected = outputs(load(folder), folder, length)
    found = outputs(replace(load(folder, device), ops=ops), folder, length)
    for own, other in zip(found, expected, strict=True):
        errors = (own - other).norm(dim=1) / other.norm(dim=1)
        assert (errors.max() if name == "v41" else errors.median()) < 1e-4
