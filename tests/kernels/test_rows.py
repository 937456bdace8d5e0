"""The kernels that work row by row: norms, the activation, RoPE and log-softmax."""

import pytest
import torch
import torch.nn.functional as F

from deepseek_det.config.rope import Rope
from deepseek_det.sampling.logprobs import logprobs_at

from ..helpers import assert_same_bits, relative_error
from .conftest import TOLERANCE


def normed(x, weight):
    return F.rms_norm(x.double(), weight.shape, weight.double(), 1e-5)


@pytest.mark.parametrize("width", [24, 7168])
def test_rms_norm_is_close_to_float64(ops, device, dtype, width):
    x, residual, weight = (
        torch.randn(shape, device=device).to(dtype) for shape in ((3, width), (3, width), width)
    )
    assert relative_error(ops.rms_norm(x, weight, 1e-5), normed(x, weight)) < TOLERANCE[dtype]
    fused, total = ops.add_rms_norm(x, residual, weight, 1e-5)
    assert_same_bits(total, x + residual)
    assert_same_bits(fused, ops.rms_norm(total, weight, 1e-5))


def test_rms_norm_has_the_same_bits_in_any_batch_and_at_any_alignment(ops, device, dtype):
    memory = torch.randn(300, 7171, device=device).to(dtype)
    weight = torch.randn(7168, device=device).to(dtype)
    whole = ops.rms_norm(memory[:, 1:-2].contiguous(), weight, 1e-6)
    for rows in (1, 17, 257):
        assert_same_bits(ops.rms_norm(memory[-rows:, 1:-2], weight, 1e-6), whole[-rows:])


def test_silu_mul_is_close_to_float64_with_the_same_bits_alone(ops, device, dtype):
    x = (4 * torch.randn(7, 2 * 1031, device=device)).to(dtype)
    gate, up = x.double().chunk(2, 1)
    assert relative_error(ops.activate(x), F.silu(gate) * up) < TOLERANCE[dtype]
    assert_same_bits(ops.activate(x[3:4]), ops.activate(x)[3:4])


def rotated(x, positions, frequencies, interleaved):
    angles = (
        positions.float()[:, None, None] * torch.tensor(frequencies, device=x.device)
    ).double()
    pairs = (
        x.double().unflatten(-1, (-1, 2)) if interleaved else x.double().unflatten(-1, (2, -1)).mT
    )
    turned = torch.view_as_real(
        torch.view_as_complex(pairs.contiguous()) * torch.polar(torch.ones_like(angles), angles)
    )
    return (turned if interleaved else turned.mT).flatten(-2)


@pytest.mark.parametrize("latent", [False, True])
def test_rope_and_the_cache_write_are_close_to_float64(ops, device, dtype, latent):
    rope = Rope(tuple((1e4 ** -torch.linspace(0, 1, 12)).tolist()), interleaved=latent)
    kv_heads, v_dim = (1, 48) if latent else (3, 24)
    q, k = (
        torch.randn(5, 18 + kv_heads, 32, device=device).to(dtype)[..., 8:].split([18, kv_heads], 1)
    )
    v = torch.randn(5, kv_heads, v_dim, device=device).to(dtype)
    norm = torch.randn(v_dim, device=device).to(dtype)
    positions, slots = torch.tensor(
        [[0, 1, 2049, 4999, 7], [8, 2, 5, 1, 3]], dtype=torch.int32, device=device
    )

    def run(rows):
        keys, values = (
            torch.zeros(9, kv_heads, dim, dtype=dtype, device=device) for dim in (24, v_dim)
        )
        out = ops.rope_and_cache(
            q[rows],
            k[rows],
            v[rows],
            rope.rotary(5000, device),
            positions[rows],
            slots[rows],
            keys,
            values,
            norm if latent else None,
            1e-5,
        )
        assert not keys[[0, 4, 6, 7]].any() and not values[[0, 4, 6, 7]].any()
        return out, keys[slots[rows]], values[slots[rows]]

    expected = (
        *(rotated(x, positions, rope.frequencies, latent) for x in (q, k)),
        normed(v, norm) if latent else v,
    )
    for found, alone, reference in zip(run(slice(5)), run(slice(3, 4)), expected, strict=True):
        assert relative_error(found, reference) < TOLERANCE[dtype]
        assert_same_bits(alone, found[3:4])

    v[3, 0, 5] = torch.inf
    _, keys, values = run(slice(5))
    assert values.isfinite().all()
    assert keys.isnan().flatten(1).any(1).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize("width", [3, 9001])
def test_logprobs_are_close_to_float64_with_the_same_bits_alone(ops, device, width):
    logits = 5 * torch.randn(6, width, device=device)
    logits[1, : width // 2] = -torch.inf
    scales = torch.tensor([1, 1, 0.5, 1 / 0.7, 30, 1], device=device)
    ids = torch.randint(width // 2, width, (6, 4), device=device)
    found = logprobs_at(ops, logits, scales, ids)
    assert (
        relative_error(found, (logits.double() * scales[:, None]).log_softmax(1).gather(1, ids))
        < 1e-6
    )
    assert_same_bits(logprobs_at(ops, logits[3:4], scales[3:4], ids[3:4]), found[3:4])
