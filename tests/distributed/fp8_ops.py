"""FP8 products on a CPU that quantize their inputs as a GPU's do, so that Gloo ranks send FP8."""

from collections import Counter
from dataclasses import replace

import torch

from deepseek_det.distributed import packing
from deepseek_det.engine import startup
from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels.weight_formats import FP8_BLOCK, FP8_MAX, Fp8Rows, Fp8Weight, as_tensor


def quantize_for(weight, x):
    if not isinstance(weight, Fp8Weight) or x.shape[-1] % FP8_BLOCK:
        return x
    runs = x.float().flatten(1).unflatten(1, (-1, FP8_BLOCK))
    scales = runs.abs().amax(2).clamp(min=1e-10) / FP8_MAX
    return Fp8Rows((runs / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales, x.dtype)


def mimic_fp8(monkeypatch):
    """Returns a count of the products whose input arrived quantized, by their kind."""
    arrived = Counter()
    plain = pick_ops("cpu", True)

    def rounded(x, weight, kind):
        if isinstance(x, Fp8Rows):
            arrived[kind] += 1
        else:
            x = quantize_for(weight, x)
        if not isinstance(x, Fp8Rows):
            return x
        return (x.joined().values.float() * x.scales.repeat_interleave(FP8_BLOCK, 1)).to(x.dtype)

    def linear(x, weight, *others, **options):
        x = rounded(x, weight, "dense")
        return plain.linear(x, as_tensor(weight, x.dtype), *others, **options)

    def expert_linear(x, weight, groups, activation=None, bias=None):
        x = rounded(x, weight, "gate_up" if activation else "down")
        return plain.expert_linear(x, weight, groups, activation, bias)

    def group_linear(x, weight):
        return plain.group_linear(x, as_tensor(weight, x.dtype))

    products = {"linear": linear, "expert_linear": expert_linear, "group_linear": group_linear}
    ops = replace(plain, quantize_for=quantize_for, **products)
    monkeypatch.setattr(startup, "pick_ops", lambda *_: ops)
    monkeypatch.setattr(startup, "keeps_fp8", lambda *_: True)
    monkeypatch.setattr(packing, "FEWEST_ENCODED", 4)  # so that small steps take both paths
    monkeypatch.setattr(packing, "FEWEST_APART", 2**11)
    return arrived
