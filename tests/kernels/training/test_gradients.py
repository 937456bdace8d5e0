import numpy as np
import pytest
import torch

from deepseek_det_kernels.formats import SWIGLU, Activation
from deepseek_det_kernels.training import (
    activation,
    latent_attention,
    listed_attention,
    mixing,
    norm,
)
from tests.helpers import assert_same_bits, relative_error

from ..conftest import ACCELERATED, INTERPRETED

pytestmark = pytest.mark.parametrize("device", [ACCELERATED])
HALF = torch.float16 if INTERPRETED else torch.bfloat16


def expanded_attention(q, q_rot, kv, k_rot, scale, lengths):
    k, v = kv.split([q.shape[2], kv.shape[2] - q.shape[2]], 2)
    scores = torch.einsum("qhd,khd->hqk", q, k) + torch.einsum("qhd,kd->hqk", q_rot, k_rot[:, 0])
    sees = torch.block_diag(*(torch.ones(length, length).tril() for length in lengths))
    weights = (scores * scale).masked_fill(sees == 0, -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, v)


@pytest.mark.parametrize("dims", [(128, 64, 128), (32, 16, 64)])
def test_mla_gradients_are_close_to_float64_and_repeat(device, dims):
    torch.manual_seed(0)
    dim, rot, v_dim = dims
    lengths = np.array([1, 270, 128, 33])
    shapes = (2, dim), (2, rot), (2, dim + v_dim), (1, rot), (2, v_dim)
    *operands, grad = (torch.randn(lengths.sum(), *shape).to(HALF) for shape in shapes)
    wide = [x.double().requires_grad_() for x in operands]
    out = expanded_attention(*wide, 0.2, lengths)
    expected = torch.autograd.grad(out, wide, grad.double())

    grad, out, *operands = (x.detach().to(device, HALF) for x in (grad, out, *operands))
    inputs = grad, out, operands, 0.2, lengths.cumsum() - lengths, lengths
    found = latent_attention.expanded_gradients(*inputs)
    for own, other in zip(found, expected, strict=True):
        assert relative_error(own.cpu(), other) < 0.01
    for own, again in zip(found, latent_attention.expanded_gradients(*inputs), strict=True):
        assert_same_bits(again, own)


@pytest.mark.parametrize(
    ("heads", "dim", "v_dim", "has_sinks"),
    [
        pytest.param(64, 512, 512, True, marks=pytest.mark.slow),
        pytest.param(128, 576, 512, False, marks=pytest.mark.slow),
        (3, 40, 24, True),
    ],
)
def test_listed_keys_gradients_are_close_to_float64_and_repeat(
    device, heads, dim, v_dim, has_sinks
):
    """One token has a single key, and another has a whole tile of unused ones."""
    torch.manual_seed(0)
    tokens = 3 if INTERPRETED else 70
    rows = torch.rand(tokens, 140).argsort(1)[:, :131]
    is_unused = torch.rand(rows.shape) < 0.2
    is_unused[:, 0] = False
    is_unused[0, 1:] = True
    is_unused[1, 60:129] = True
    shapes = (tokens, heads, v_dim), (tokens, heads, dim), (140, dim)
    grad, q, k = (torch.randn(shape).to(HALF) for shape in shapes)
    sinks = torch.randn(heads) + 3 if has_sinks else torch.full((heads,), -torch.inf)
    wide = [x.double().requires_grad_() for x in (q, k)]
    keys = wide[1][rows]
    scores = (0.1 * wide[0] @ keys.mT).masked_fill(is_unused[:, None], -torch.inf)
    log_total = scores.logsumexp(2).logaddexp(sinks)
    out = (scores - log_total[..., None]).exp() @ keys[..., :v_dim]
    q_grad, k_grad = torch.autograd.grad(out, wide, grad.double())
    expected = q_grad, k_grad + 1, log_total, (out * grad).sum(2)

    def run():
        grads = torch.empty_like(q, device=device), torch.ones(k.shape, device=device)
        listed = rows.to(device), is_unused.to(device)
        operands = (x.to(device) for x in (grad, q, k))
        own_sinks = sinks.to(device) if has_sinks else None
        return *grads, *listed_attention.add_gradients(*operands, listed, 0.1, own_sinks, grads)

    found = run()
    for own, other, again in zip(found, expected, run(), strict=True):
        assert relative_error(own.cpu(), other.detach()) < 0.01
        assert_same_bits(again, own)


def check_gradients(kernel, formula, device, *inputs):
    """`kernel(grad, *inputs)` gives the gradients of `formula(*inputs)`, in any batch the same."""
    wide = [x.double().requires_grad_() for x in inputs]
    out = formula(*wide)
    grad = torch.randn(out.shape).to(HALF)
    found = kernel(*(x.to(device) for x in (grad, *inputs)))
    for own, other in zip(found, torch.autograd.grad(out, wide, grad.double()), strict=True):
        assert relative_error(own.cpu(), other) < 0.004
    last = (x[-1:] if x.dim() > 1 else x for x in (grad, *inputs))
    assert_same_bits(kernel(*(x.to(device) for x in last))[0], found[0][-1:])


@pytest.mark.parametrize("width", [24, 7168])
def test_rms_norm_gradients_are_close_to_float64(device, width):
    torch.manual_seed(0)
    check_gradients(
        lambda *tensors: norm.rms_norm_gradients(*tensors, 0.1),
        lambda x, weight: torch.rms_norm(x, [width], weight, 0.1),
        device,
        torch.randn(7, 3, width).to(HALF),
        torch.randn(width).to(HALF),
    )


@pytest.mark.parametrize(("inputs", "outputs"), [(4, 4), (1, 4), (6, 1)])
def test_mixing_gradients_are_close_to_float64(device, inputs, outputs):
    torch.manual_seed(0)
    operands = torch.randn(3, inputs, outputs), torch.randn(3, inputs, 1100).to(HALF)
    check_gradients(mixing.mixing_gradients, lambda weights, x: weights.mT @ x, device, *operands)


@pytest.mark.parametrize(
    "kind", [SWIGLU, SWIGLU._replace(limit=1.5), Activation(1.5, 1.702, 1.0, True)]
)
def test_activation_gradients_are_close_to_float64(device, kind):
    def formula(x):
        gate, up = (x[:, ::2], x[:, 1::2]) if kind.interleaved else x.chunk(2, 1)
        limit = kind.limit or torch.inf
        gate = gate.clamp(max=limit)
        return gate * (kind.slope * gate).sigmoid() * (up.clamp(-limit, limit) + kind.up_offset)

    torch.manual_seed(0)
    check_gradients(
        lambda *tensors: [activation.activation_gradient(*tensors, kind)],
        formula,
        device,
        torch.randn(3, 2200).to(HALF),
    )
