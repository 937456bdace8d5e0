"""Load a checkpoint and run one sequence through it, without a scheduler."""

import itertools
from dataclasses import replace

import numpy as np
import torch

from deepseek_det.distributed.parallel import Parallel
from deepseek_det.layers.ops import pick_ops
from deepseek_det.models.engram import token_classes
from deepseek_det.models.families import build_decoder, checkpoint_source, read_config
from deepseek_det.models.model import Model
from deepseek_det.runner.model_runner import ModelRunner
from deepseek_det.scheduler.batch import ModelInputs
from deepseek_det.weights.loader import check_weights, load_weights
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.attention.plan import Spans

from ..helpers import resolved_args


def load(
    folder, device="cpu", dtype=torch.float32, source=None, keep_fp8=False, context=None, **options
):
    config = read_config(folder)
    source = source or checkpoint_source(folder, config)
    table = WeightTable(dtype, torch.device(device), **options)
    if keep_fp8:
        table.stays_fp8 = source.is_fp8
    decoder = build_decoder(config, table)
    check_weights(table, source)
    load_weights(table, source, progress=False)
    context = context or config.max_positions
    rotary = config.rope.for_context(context).rotary(context, table.device)
    ops = pick_ops(device, deterministic=True)
    return Model(
        config=config,
        weights=table,
        decoder=decoder,
        ops=ops,
        parallel=Parallel(),
        rotary=rotary,
        token_classes=token_classes(config, folder, table.device),
    )


def whole_pages(model, slots):
    page = model.cache_specs()[0].page
    return -(-slots // page) * page


@torch.no_grad()
def logits(model, token_ids, cuts=(), deterministic=True):
    """Every position's logits. A new step starts at each of `cuts`."""
    device = model.device.type
    if not deterministic:
        model = replace(model, ops=pick_ops(device, deterministic=False))
    args = resolved_args(device=device, enable_deterministic_inference=deterministic)
    runner = ModelRunner(model, args, whole_pages(model, len(token_ids)))
    rows = []
    for start, stop in itertools.pairwise([0, *cuts, len(token_ids)]):
        slots = np.arange(start, stop) + 1
        inputs = ModelInputs(Spans.single(start, stop, 1), np.array(token_ids[start:stop]), slots)
        rows.append(runner.run(inputs).clone())
    return model.logits(torch.cat(rows)).cpu()
