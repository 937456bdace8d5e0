import numpy as np
import pytest
import torch

from deepseek_det_kernels.formats import SWIGLU
from deepseek_det_kernels.launch import recorded
from deepseek_det_kernels.packing import pack_words
from deepseek_det_kernels.training import (
    activation,
    latent_attention,
    listed_attention,
    mixing,
    norm,
    rounding,
)

from ..compiling import FLOAT_ATOMIC, compile_launches, each_chip
from ..test_chips import empty


def train():
    for block in (32, 128):
        masters = empty(4, 576, 7168)
        scales = empty(4, -(-576 // block), 7168 // block, dtype=torch.float32)
        values = torch.empty_like(masters, dtype=torch.float8_e4m3fn)
        rounding.round_to_fp8(masters, scales, block, (values, scales, masters))
    codes = empty(4, 576, 224, dtype=torch.uint8)
    rounding.round_to_mxfp4(masters, codes, (codes, codes, masters))
    pack_words(codes, empty(4, 256, dtype=torch.int32), codes)

    x = empty(300, 7168)
    norm.rms_norm_gradients(x, x, empty(7168), 1e-6)
    for kind in (SWIGLU, SWIGLU._replace(limit=7.0, interleaved=True)):
        activation.activation_gradient(empty(300, 3584), x, kind)
    for inputs, outputs in ((4, 4), (1, 4), (6, 1)):
        weights = empty(300, inputs, outputs, dtype=torch.float32)
        mixing.mixing_gradients(empty(300, outputs, 4096), weights, empty(300, inputs, 4096))

    q, q_rot, kv = (empty(300, 128, dim) for dim in (128, 64, 256))
    if latent_attention.suits_kernels(q, q_rot, q):
        operands = q, q_rot, kv, empty(300, 1, 64)
        latent_attention.expanded_gradients(q, q, operands, 0.1, np.array([0]), np.array([300]))

    for heads, dim, sinks in ((64, 512, empty(64, dtype=torch.float32)), (128, 576, None)):
        q = empty(300, heads, dim)
        if listed_attention.suits_kernels(q):
            listed = empty(300, 200, dtype=torch.int64), empty(300, 200, dtype=torch.bool)
            out = q, empty(400, dim, dtype=torch.float32)
            grad = empty(300, heads, 512)
            listed_attention.add_gradients(grad, q, empty(400, dim), listed, 0.1, sinks, out)


@pytest.mark.slow
@each_chip
def test_the_trainers_kernels_fit_shared_memory_and_have_no_float_atomics(chip):
    with recorded(chip) as launches:
        train()
    assert launches
    for kernel in compile_launches(launches, chip):
        assert kernel.metadata.shared <= chip.shared_memory, kernel.name
        assert not FLOAT_ATOMIC.search(kernel.asm["ptx"]), kernel.name
