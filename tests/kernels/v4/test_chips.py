"""The kernels of a step of DeepSeek-V4, at its published sizes, compiled for each chip."""

import numpy as np
import pytest
import torch

from deepseek_det.distributed.parallel import Parallel
from deepseek_det.layers.ops import pick_ops
from deepseek_det.models.families import build_decoder, parse_config, random_source
from deepseek_det.models.model import Model
from deepseek_det.runner.model_runner import ModelRunner
from deepseek_det.scheduler.batch import ModelInputs
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.attention.plan import Spans
from deepseek_det_kernels.launch import recorded

from ...helpers import resolved_args
from ...models.v4_shapes import FLASH, PRO, V41_FLASH
from ..compiling import FLOAT_ATOMIC, compile_launches, each_chip

META = torch.device("meta")
OWN = (
    "compressed",
    "hyper_connections",
    "activation",
    "moe.experts",
    "mxfp8",
    "fp4_product",
    "router",
)
FEW_LAYERS = {
    "deepseek_v4": {"num_hidden_layers": 4},
    "deepseek_v41": {
        "num_hidden_layers": 4,
        "compress_ratios": [0, 2, 1, 1],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2, 3],
        "candidate_source_layer_id": 2,
    },
}


def launches_of(values, chip, sizes, dtype=torch.bfloat16):
    config = parse_config({**values, **FEW_LAYERS[values["model_type"]]})
    table = WeightTable(dtype, META)
    if chip.abilities.has_fp8 and dtype.itemsize == 2:
        table.stays_fp8 = random_source(META, config).is_fp8
    model = Model(
        config=config,
        weights=table,
        decoder=build_decoder(config, table),
        ops=pick_ops("cuda", deterministic=True),
        parallel=Parallel(),
        rotary=config.rope.rotary(4096, META),
        token_classes=torch.empty(config.vocab_size, dtype=torch.int32, device=META),
    )
    with recorded(chip) as launches:
        runner = ModelRunner(model, resolved_args(device="cuda"), 4096)
        for size in sizes:
            slots = np.arange(size)
            runner.run(ModelInputs(Spans.single(0, size, 1), slots, slots))
    return launches


@pytest.mark.slow
@each_chip
@pytest.mark.parametrize("values", [FLASH, PRO, V41_FLASH], ids=["flash", "pro", "v41"])
def test_v4s_kernels_fit_shared_memory_and_have_no_float_atomics(values, chip):
    launches = launches_of(values, chip, (1, 64, 4096))
    own = [item for item in launches if any(name in item.kernel.fn.__module__ for name in OWN)]
    assert len({item.kernel for item in own}) >= 11
    for kernel in compile_launches(own, chip):
        assert kernel.metadata.shared <= chip.shared_memory, kernel.name
        assert not FLOAT_ATOMIC.search(kernel.asm["ptx"]), kernel.name
