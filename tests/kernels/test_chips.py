"""Every kernel, in each configuration that published models reach,
compiled for each supported chip.
"""

import functools
import importlib
import itertools
import pkgutil

import numpy as np
import pytest
import torch

from deepseek_det.attention.triton_backend import TritonBackend
from deepseek_det.config.model_config import (
    GroupedAttentionConfig,
    LatentAttentionConfig,
)
from deepseek_det.layers.ops import pick_ops
from deepseek_det_kernels import hopper
from deepseek_det_kernels.attention import merge
from deepseek_det_kernels.attention.gather import gather_latents
from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.formats import (
    SWIGLU,
    Contexts,
    Cutoffs,
    DrawSettings,
    Filters,
    History,
    IndexOperands,
    Mixture,
    Operands,
    Penalties,
    Rotary,
    Routing,
    StepTokens,
)
from deepseek_det_kernels.gemm import tiles
from deepseek_det_kernels.launch import has_hopper_kernels, recorded
from deepseek_det_kernels.transfer import Uploader
from deepseek_det_kernels.weight_formats import Fp4Weight, Fp8Weight, Mxfp8Weight

from .compiling import FLOAT_ATOMIC, HOPPER, compile_launches, each_chip
from .test_attention import key_dim

OPS = pick_ops("cuda", deterministic=True)
META = torch.device("meta")
ROW_COUNTS = [2**power for power in range(14)]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def products(chip):
    def fp8(*shape, block_rows=128):
        scales = empty(*shape[:-2], shape[-2] // block_rows, shape[-1] // 128, dtype=torch.float32)
        return Fp8Weight(empty(*shape, dtype=torch.float8_e4m3fn), scales, block_rows)

    makers = (
        [empty, fp8, functools.partial(fp8, block_rows=16)] if chip.abilities.has_fp8 else [empty]
    )
    for rows, make in itertools.product(ROW_COUNTS, makers):
        for width in (128, 2048, 102400):
            OPS.linear(empty(rows, 2048), make(width, 2048))
        groups = OPS.group(empty(rows, 8, dtype=torch.int32), 66)
        OPS.expert_linear(empty(rows, 2048), make(66, 2816, 2048), groups, SWIGLU)
        OPS.linear(empty(rows, 2048), empty(102400, 2048), out_dtype=torch.float32)
    if chip.abilities.has_fp8:  # a lone token's narrow products, as on one rank of eight
        lone = OPS.group(empty(1, 9, dtype=torch.int32), 257)
        OPS.expert_linear(empty(1, 7168), fp8(257, 512, 7168), lone, SWIGLU)
        OPS.expert_linear(empty(9, 2048), fp8(257, 896, 2048), lone)
    fp4 = Fp4Weight(*(empty(66, 4096, 64, *run, dtype=torch.uint8) for run in ([16], [])))
    OPS.expert_linear(empty(1, 2048), fp4, OPS.group(empty(1, 6, dtype=torch.int32), 66))
    OPS.linear(empty(9, 2048, dtype=torch.float32), empty(512, 2048, dtype=torch.float32))


def attention(chip):
    mla = LatentAttentionConfig(
        heads=16,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        scale=0.1,
    )
    wide = LatentAttentionConfig(**vars(mla) | {"heads": 128})
    gqa = GroupedAttentionConfig(heads=32, kv_heads=8, head_dim=128, scale=0.1)
    spans = Spans(*np.array([[0, 1], [1, 99], [900, 0], [0, 1]]))
    for shape, dtype in (
        (mla, torch.bfloat16),
        (wide, torch.bfloat16),
        (gqa, torch.bfloat16),
        (mla, torch.float32),
    ):
        backend = TritonBackend(shape, empty(2, 2048, dtype=torch.int32), dtype, deterministic=True)
        q, q_rot = (
            empty(100, shape.heads, dim, dtype=dtype) for dim in (shape.output_dim, key_dim(shape))
        )
        v, k = (
            empty(999, shape.kv_heads, dim, dtype=dtype)
            for dim in (shape.output_dim, key_dim(shape))
        )
        operands = Operands(q, v, v, 0.1, q_rot, k) if shape.is_latent else Operands(q, k, v, 0.1)
        backend.plan(spans, Uploader(META)).attend(operands)
    backend = TritonBackend(
        mla, empty(2, 2048, dtype=torch.int32), torch.bfloat16, deterministic=False
    )
    q, k, v = (empty(100, 16, 128) for _ in range(3))
    backend.plan_expanded(spans, Uploader(META)).attend(
        Operands(q, k, v, 0.1, empty(100, 16, 64), empty(100, 1, 64))
    )
    if has_hopper_kernels(META):
        from deepseek_det_kernels.hopper.decode import decode
        from deepseek_det_kernels.hopper.prefill import prefill
        from deepseek_det_kernels.hopper.split_decode import split_decode

        latent = empty(999, 1, 512)
        operands = Operands(
            empty(1, 16, 512), latent, latent, 0.1, empty(1, 16, 64), empty(999, 1, 64)
        )
        lists = (empty(count, 4, dtype=torch.int32) for count in (16, 1))
        split_decode(operands, backend.table, *lists)
        copy = gather_latents(latent, operands.k_rot, backend.table, empty(9, 3, dtype=torch.int32))
        prefill(operands, copy, empty(4, 4, dtype=torch.int32), 1, operands.q)
        decode(operands, backend.table, empty(4, 4, dtype=torch.int32))
        keys, values = empty(16, 256, 512).split(128, 1)
        OPS.head_product(empty(1, 16, 128), keys)
        OPS.head_product(empty(1, 16, 512), values.mT)
        mxfp8 = (empty(*shape, dtype=torch.uint8) for shape in ((1792, 5120), (56, 160)))
        OPS.linear(empty(1, 5120), Mxfp8Weight(*mxfp8, block_rows=32))


def rows(chip):
    floats = empty(4, dtype=torch.float32)
    integers = empty(4, dtype=torch.int32)
    logits = empty(4, 102400, dtype=torch.float32)
    q = empty(4, 16, 512)
    lse = empty(16, 4, dtype=torch.float32)
    OPS.add_rms_norm(empty(4, 7168), empty(4, 7168), empty(7168), 1e-6)
    weights = empty(4, 9, dtype=torch.float32)
    mixture = Mixture(empty(36, 7168), weights, weights.int(), 256)
    OPS.add_rms_norm(mixture, empty(4, 7168), empty(7168), 1e-6)
    OPS.layer_norm(empty(4, 128), *empty(2, 128, dtype=torch.float32), 1e-6)
    heads = empty(4, 64, 64), empty(4, 64, 64), empty(4, 64, dtype=torch.float32)
    index = IndexOperands(*heads, empty(9, 1, 64), empty(9, 1, 64))
    slots = empty(4, 2048, dtype=torch.int32)
    OPS.choose_keys(index, slots, integers, integers, 4096, slots)
    OPS.round_index(index, integers)
    OPS.activate(empty(4, 4096))
    OPS.combine(mixture._replace(ids=None))
    OPS.combine(mixture, range(2, 4))
    OPS.route(
        empty(4, 256, dtype=torch.float32), floats, Routing(8, "sigmoid", 8, 4, 2, True, 2.5, 1)
    )
    OPS.normalizer(logits, floats)
    history = History(integers[None], integers, integers[None])
    OPS.enter_tokens(StepTokens(*[integers] * 4), history)
    OPS.penalize(logits, Penalties(*[integers] * 3, *[floats] * 3), history)
    hashes = OPS.hash_contexts(Contexts(integers.long(), integers, integers, integers), history)
    settings = DrawSettings(floats, integers, integers.long(), hashes, integers)
    OPS.draw(logits, settings, Cutoffs(floats, integers))
    OPS.redraw(logits, settings, Filters(integers, floats, floats), integers)
    rotary = Rotary(empty(9, 64, dtype=torch.float32), True)
    k = empty(4, 1, 64)
    v = empty(4, 1, 512)
    OPS.rope_and_cache(empty(4, 16, 64), k, v, rotary, integers, integers, k, v, empty(512), 1e-6)
    merge.merge_segments(merge.Partial(q, lse), merge.Partial(q, lse), integers, q)
    merge.repeat_queries(q, empty(4, 16, 64), integers)


@each_chip
@pytest.mark.parametrize("family", [products, attention, rows])
def test_kernels_fit_shared_memory_and_have_no_float_atomics(family, chip):
    with recorded(chip) as launches:
        family(chip)
    assert launches
    instructions = {"fp8": set(), "16 bits": set()}
    for kernel in compile_launches(launches, chip):
        assert kernel.metadata.shared <= chip.shared_memory, kernel.name
        assert not FLOAT_ATOMIC.search(kernel.asm["ptx"]), kernel.name
        used = {
            name for name in ("mma.sync", "wgmma.mma", "tcgen05.mma") if name in kernel.asm["ptx"]
        }
        instructions[
            "fp8" if ".e4m3." in kernel.asm["ptx"] or "f8f6f4" in kernel.asm["ptx"] else "16 bits"
        ] |= used
    # Only Hopper's two 16-bit instructions are known to round alike.
    assert len(instructions["fp8"]) <= 1
    assert len(instructions["16 bits"]) <= 1 or chip.is_hopper


def test_every_gluon_kernel_is_among_those_compiled_for_hopper():
    """Under another Triton they are left out in silence, so this skips, which CI does not allow."""
    with recorded(HOPPER) as launches:
        if not has_hopper_kernels(META):
            pytest.skip("the Gluon kernels need Triton 3.6")
        products(HOPPER)
        attention(HOPPER)
    modules = pkgutil.iter_modules(hopper.__path__, f"{hopper.__name__}.")
    names = {name for module in modules for name in vars(importlib.import_module(module.name))}
    defined = {name for name in names if name.startswith("_") and name.endswith("_kernel")}
    assert defined == {launch.kernel.__name__ for launch in launches if launch.kernel.is_gluon()}


@pytest.mark.parametrize("hidden, width", [(2048, 1408), (2048, 768), (5120, 1536), (1000, 192)])
def test_persistent_experts_fit_and_copy_their_rows_asynchronously(hidden, width):
    """The compiler gives that up without a word when it loses track of an alignment."""
    with recorded(HOPPER) as launches:
        groups = OPS.group(empty(4096, 8, dtype=torch.int32), 66)
        tile = tiles.expert_tile(4096, 2, HOPPER)
        OPS.expert_linear(empty(4096 * 8, width), empty(66, hidden, width), groups, tile=tile)
    *_, kernel = compile_launches(launches, HOPPER)
    assert (
        kernel.name == "_persistent_expert_kernel"
        and kernel.metadata.shared <= HOPPER.shared_memory
    )
    assert "cp.async.cg" in kernel.asm["ptx"]
