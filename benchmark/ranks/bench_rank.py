"""Runs rank 0 of a layout alone, counts its collectives, and estimates the whole model on H200s.

    python benchmark/ranks/bench_rank.py --model-path deepseek-ai/DeepSeek-V3 --tp 8 \\
        --json-model-override-args '{"num_hidden_layers": 2, "first_k_dense_replace": 0}'

V3.2 takes the same overrides. For V4-Flash, give {"num_hidden_layers": 2, "num_hash_layers": 0,
"compress_ratios": [4, 128], "num_nextn_predict_layers": 0}. For V4.1-Flash, take the folder that
v41_shape.py writes, with --layers 40 and {"engram_layer_ids": [], "engram_num_embeddings": []}.

It takes the server's flags. Only the config is read, and local copies stand in for the other ranks.
The layers that run are scaled up to the published number. On a GPU they are timed. On a CPU
their time is only bounded, by the weights that their products read and the operations that they do.
All attention groups seem to pick the same experts, so a small step reads fewer than it would.
"""

import argparse
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from stand_ins import counting_products, rank_0_of, route_evenly

from deepseek_det.config.files import model_folder
from deepseek_det.config.server_args import add_arguments, from_namespace
from deepseek_det.distributed.layout import Layout
from deepseek_det.engine import startup
from deepseek_det.models.families import read_config
from deepseek_det.models.model import Model
from deepseek_det.runner.model_runner import ModelRunner
from deepseek_det.scheduler.batch import ModelInputs
from deepseek_det.weights.loader import load_weights
from deepseek_det.weights.sources import Source
from deepseek_det.weights.table import WeightTable
from deepseek_det_kernels.attention.plan import Spans

# An H200's NVLink has 450 GB/s each way, and its memory 4.8 TB/s; these are what we assume of them.
# The first two fit a published 2 MiB all-gather on 8 H100s in 20 us (NVIDIA/Megatron-LM#5596).
LINK_BYTES_PER_SECOND = 350e9
COLLECTIVE_SECONDS = 15e-6
MEMORY_BYTES_PER_SECOND = 4e12
OPERATIONS_PER_SECOND = 1e15
HOPPER = 90
SMALL_TENSOR = 2**20  # elements
REPEATS = 10


class Workload(NamedTuple):
    name: str
    tokens: int  # of one attention group
    is_decode: bool  # and so in a CUDA graph


class Cost(NamedTuple):
    collectives: float
    received: float  # bytes that come to this rank
    seconds: float  # without the links

    @property
    def link_seconds(self) -> float:
        return self.collectives * COLLECTIVE_SECONDS + self.received / LINK_BYTES_PER_SECOND


def load_small_tensors(table: WeightTable, source: Source, progress: bool) -> None:
    """Fill only the norms, biases and tables of ids, which `counting_products` leaves in use."""
    pieces = [items[0].piece for items in table.placements.values()]
    names = [piece.name for piece in pieces if np.prod(piece.shape) < SMALL_TENSOR]
    load_weights(table, source, names, progress=False)


def load_rank(plan: startup.Plan, counts: Counter) -> Model:
    parallel = rank_0_of(Layout.of(plan.args), counts)
    if plan.device.type == "cuda":
        return startup.load_model(plan, parallel)
    as_on_hopper = plan._replace(hardware=replace(plan.hardware, capability=HOPPER))
    with mock.patch.object(startup, "load_weights", load_small_tensors):
        model = startup.load_model(as_on_hopper, parallel)
    return replace(model, ops=counting_products(model.ops, counts))


def gpu_seconds(run: Callable[[], object], in_a_graph: bool) -> float:
    if in_a_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3


def cost_of(run: Callable[[], object], counts: Counter, on_gpu: bool, in_a_graph: bool) -> Cost:
    counts.clear()
    run()
    found = counts.copy()
    least = max(
        found["read"] / MEMORY_BYTES_PER_SECOND, found["operations"] / OPERATIONS_PER_SECOND
    )
    seconds = gpu_seconds(run, in_a_graph) if on_gpu else least
    return Cost(found["collectives"], found["received"], seconds)


def measure(runner: ModelRunner, work: Workload, stop: int, counts: Counter) -> tuple[Cost, Cost]:
    """Return the cost of an average layer, and of the embedding and head together.

    The tokens are those before position `stop` of one sequence, which decodes therefore share.
    """
    model = runner.model
    parallel = model.parallel
    positions = np.arange(stop - work.tokens, stop)
    spans = Spans.single(start=positions[0], stop=stop, table_row=1)
    token_ids = (positions * 7919 + 1) % model.config.vocab_size
    batch = runner.prepare(
        ModelInputs(spans.each() if work.is_decode else spans, token_ids, positions + 1)
    )
    if parallel.dispatches:
        parallel.dispatcher.most_tokens = work.tokens
        parallel.dispatcher.is_graphed = work.is_decode
    embedding = model.decoder.embedding
    drawn = embedding.new_zeros(work.tokens if work.is_decode else 1, model.decoder.output_width)
    whole, embed, head = (
        np.array(cost_of(run, counts, model.device.type == "cuda", work.is_decode))
        for run in (
            lambda: runner.run_model(batch, None),
            lambda: parallel.sharing_tokens(work.tokens).gather_output(embedding[batch.tokens.ids]),
            lambda: model.logits(drawn),
        )
    )
    return Cost(*(whole - embed) / model.config.layers), Cost(*embed + head)


def sglang_layer(layout: Layout, tokens: int, row_bytes: int) -> Cost:
    """Calculate the traffic of SGLang's default collectives, for a layer with experts.

    Without DP attention they are two all-reduces. With it, they are an all-gather and a
    reduce-scatter among all ranks, after a reduce-scatter and an all-gather in a group of several.
    """
    members = layout.tp // layout.dp
    in_group = 2 * tokens * (members - 1) / members
    among_all = 2 * tokens * layout.dp * (layout.tp - 1) / layout.tp
    collectives = 4 if 1 < layout.dp < layout.tp else 2
    return Cost(collectives, (in_group + among_all) * row_bytes, 0.0)


def table_row(
    work: Workload, layer: Cost, ends: Cost, model: Model, layout: Layout, layers: int
) -> str:
    step = Cost(*np.array(layer) * layers + np.array(ends))
    theirs = sglang_layer(layout, work.tokens, model.config.hidden_size * model.dtype.itemsize)
    tokens = work.tokens * layout.dp
    cells = [
        f"{work.name} of {tokens:,}",
        f"{layer.collectives:.1f}",
        f"{layer.received * layout.tp / tokens / 1e3:.0f}",
        f"{theirs.received * layout.tp / tokens / 1e3:.0f}",
        f"{step.link_seconds * 1e3:.1f}",
        f"{(theirs.link_seconds * layers + ends.link_seconds) * 1e3:.1f}",
        f"{step.seconds * 1e3:.1f}",
        f"{tokens / (step.seconds + step.link_seconds):,.0f}",
    ]
    return f"| {' | '.join(cells)} |"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prefill", type=int, default=8192, help="tokens, of all groups together")
    parser.add_argument("--decodes", type=int, nargs="+", default=[1, 64], help="of each group")
    parser.add_argument("--context", type=int, default=1030, help="keys behind a decode")
    parser.add_argument("--layers", type=int, help="to estimate for; default: the config's")
    add_arguments(parser)
    options = parser.parse_args()
    flags = {"load_format": "dummy", "enable_deterministic_inference": True}
    args = from_namespace(options).replace(
        **flags, disable_cuda_graph=True, max_running_requests=1024
    )
    longest = max(options.prefill, options.context, *options.decodes)
    plan = startup.make_plan(args.replace(context_length=longest + 1))
    layout = Layout.of(plan.args)
    layers = options.layers or read_config(model_folder(args.model_path, plan.args.revision)).layers
    counts: Counter = Counter()
    model = load_rank(plan, counts)
    route_evenly(model)
    page = model.cache_specs()[0].page
    runner = ModelRunner(
        model, plan.args.replace(max_running_requests=1), -(-longest // page) * page
    )

    timing = "timed here" if plan.device.type == "cuda" else "at least"
    print(f"{layout}: an estimate for {layers} layers on H200s, from {model.config.layers}\n")
    print(
        "| Step | Collectives a layer | kB between all ranks, per token and layer | SGLang's "
        f"| Links, ms | SGLang's | Compute, ms, {timing} | Tokens a second |\n{'|---' * 8}|"
    )
    prefill = Workload("prefill", options.prefill // layout.dp, is_decode=False)
    decodes = [Workload("decode", tokens, is_decode=True) for tokens in options.decodes]
    for work in (prefill, *decodes):
        stop = max(work.tokens, min(options.context, prefill.tokens) * work.is_decode)
        layer, ends = measure(runner, work, stop, counts)
        print(table_row(work, layer, ends, model, layout, layers), flush=True)


if __name__ == "__main__":
    main()
