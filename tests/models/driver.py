"""Load a checkpoint and run one sequence through it, without a scheduler."""

import itertools
from dataclasses import replace

import numpy as np
import torch

from deepseek_det.engine.model import Model
from deepseek_det.engine.runner import Runner
from deepseek_det.layers.ops import pick_ops
from deepseek_det.models.families import build_decoder, read_config
from deepseek_det.models.loader import check_weights, load_weights
from deepseek_det.models.sources import SafetensorsSource
from deepseek_det.models.weights import WeightTable
from deepseek_det.server_args import ServerArgs
from deepseek_det_kernels.attention_plan import Spans


def load(folder, device="cpu", dtype=torch.float32, source=None, keep_fp8=False, context=None, **options):
    config, source = read_config(folder), source or SafetensorsSource(folder)
    table = WeightTable(dtype, torch.device(device), **options)
    if keep_fp8:
        table.stays_fp8 = source.is_fp8
    decoder = build_decoder(config, table)
    check_weights(table, source)
    load_weights(table, source, progress=False)
    context = context or config.max_positions
    rotary = config.rope.for_context(context).rotary(context, table.device)
    return Model(config, table, decoder, pick_ops(device, deterministic=True), rotary)


@torch.no_grad()
def logits(model, token_ids, cuts=(), deterministic=True):
    """Every position's logits. A new step starts at each of `cuts`."""
    device = model.device.type
    if not deterministic:
        model = replace(model, ops=pick_ops(device, deterministic=False))
    backend = "triton" if device == "cuda" else "torch_native"
    args = ServerArgs("unused", device=device, attention_backend=backend, enable_deterministic_inference=deterministic)
    runner, rows = Runner(model, args, len(token_ids), sequences=1, graphs=False), []
    for start, stop in itertools.pairwise([0, *cuts, len(token_ids)]):
        spans = Spans(*np.array([[0], [stop - start], [start], [1]]))
        rows.append(runner.forward(spans, np.array(token_ids[start:stop]), np.arange(start, stop) + 1)[0].clone())
    return model.decoder.logits(model.ops, torch.cat(rows)).cpu()
