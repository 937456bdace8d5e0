import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from deepseek_det_kernels.emulation import special
from deepseek_det_kernels.launch import ceil_div

# Each function, its exact form, the inputs to try, and CUDA's bound in units of the last place.
FUNCTIONS = {
    "rcp": (special.rcp, torch.reciprocal, (-50, 50), 1),
    "rsqrt": (special.rsqrt, torch.rsqrt, (0, 50), 2),
    "exp2": (special.exp2, torch.exp2, (-120, 120), 2.5),
    "log2": (special.log2, torch.log2, (2, 1000), 2),
    "log": (special.log, torch.log, (0, 5), 1),
    "sqrt": (special.sqrt, torch.sqrt, (0, 50), 0.5),
    "exp": (special.exp, torch.exp, (-1, 1), 3),
    "accurate_exp": (special.accurate_exp, torch.exp, (-80, 80), 2.5),
    "divide": (lambda x: special.divide(3.0, x), lambda x: 3 / x, (-50, 50), 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_as_close_as_the_gpus_is(name):
    function, exact, (low, high), bound = FUNCTIONS[name]
    torch.manual_seed(0)
    x = torch.empty(200_000).uniform_(low, high)
    expected = exact(x.double())
    units = (expected.frexp().exponent.double() - 24).exp2()
    assert ((function(x) - expected) / units).abs().max() <= bound
    edges = torch.tensor([0.0, -0.0, 1.0, torch.inf, -torch.inf, torch.nan])
    torch.testing.assert_close(function(edges), exact(edges), equal_nan=True)


def test_only_the_instructions_flush_subnormals():
    assert special.exp2(torch.tensor([-126.5])) == 0
    assert special.rcp(torch.tensor([1e-40])) == torch.inf
    tiny = [special.exp(torch.tensor([-95.0])), special.divide(1e-40, torch.tensor([1e-41]))]
    assert torch.cat(tiny).tolist() == pytest.approx([5.521e-42, 10], rel=1e-3, abs=0)


@triton.jit
def _on_the_card(x_ptr, out_ptr, NAME: tl.constexpr):
    cells = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(x_ptr + cells)
    if NAME == "rcp":
        y = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    elif NAME == "log2":
        y = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    elif NAME == "rsqrt":
        y = tl.rsqrt(x)
    elif NAME == "exp2":
        y = tl.exp2(x)
    elif NAME == "log":
        y = tl.log(x)
    elif NAME == "sqrt":
        y = tl.sqrt_rn(x)
    elif NAME == "exp":
        y = tl.exp(x)
    elif NAME == "accurate_exp":
        y = libdevice.exp(x)
    else:
        y = 3.0 / x
    tl.store(out_ptr + cells, y)


def on_the_card(name, x):
    out = torch.empty_like(x)
    _on_the_card[(ceil_div(len(x), 1024),)](x, out, name, enable_fp_fusion=False)
    return out


def floats_from(start, count, device):
    return torch.arange(start, start + count, device=device).int().view(torch.float32)


def bits_of(values):
    return values.view(torch.int32).masked_fill(values.isnan(), -1)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_gpu_has_these_bits_for_every_input(name):
    """The card's results are hashed first, so it is free while the CPU computes for minutes."""
    slab = 2**18
    odd = torch.randint(2**62, (slab,), generator=torch.Generator().manual_seed(0)) * 2 + 1
    odd_on_card = odd.cuda()
    hashes = []
    for start in range(-(2**31), 2**31, 2**24):
        bits = bits_of(on_the_card(name, floats_from(start, 2**24, "cuda")))
        hashes += (bits.view(-1, slab) * odd_on_card).sum(1).tolist()
    for start, expected in zip(range(-(2**31), 2**31, slab), hashes, strict=True):
        x = floats_from(start, slab, "cpu")
        found = bits_of(FUNCTIONS[name][0](x))
        assert (found * odd).sum() == expected, x[
            found != bits_of(on_the_card(name, x.cuda())).cpu()
        ][:5].tolist()
