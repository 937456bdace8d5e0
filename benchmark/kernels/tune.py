"""Time candidate tiles and key segments on this GPU, for the committed tables.

    python benchmark/kernels/tune.py [dense experts fp8 attention fa3] [--json all-times.json]

Prints, for each case, the committed choice and the quickest candidates, in microseconds.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import cold_copies, microseconds, random
from triton.runtime.errors import OutOfResources

from deepseek_det.attention.backend import Backend
from deepseek_det.attention.registry import backend_class
from deepseek_det.attention.triton_backend import TritonBackend
from deepseek_det.config.model_config import (
    AttentionConfig,
    GroupedAttentionConfig,
    LatentAttentionConfig,
)
from deepseek_det_kernels.attention.plan import Spans, offsets
from deepseek_det_kernels.attention.tiles import AttentionTile
from deepseek_det_kernels.formats import Operands
from deepseek_det_kernels.gemm.fp8 import fp8_linear
from deepseek_det_kernels.gemm.matmul import matmul
from deepseek_det_kernels.gemm.tiles import Tile
from deepseek_det_kernels.launch import compiled_ahead
from deepseek_det_kernels.moe import grouping
from deepseek_det_kernels.moe.experts import expert_linear
from deepseek_det_kernels.transfer import Uploader
from deepseek_det_kernels.weight_formats import Fp8Weight, Weight

Calls = list[Callable[[], object]]
Cases = Iterator[tuple[str, dict[str, Calls]]]  # (case, {candidate: calls})

GPU = torch.device("cuda", 0)
PLAIN = [
    (16, 32, 256, 4, 5),
    (16, 32, 256, 4, 8),
    (16, 32, 128, 4, 4),
    (16, 64, 128, 4, 4),
    (16, 128, 128, 4, 3),
    (32, 32, 256, 4, 5),
    (64, 16, 128, 4, 8),
    (64, 32, 128, 4, 8),
    (64, 64, 128, 4, 6),
    (64, 128, 64, 4, 4),
    (64, 256, 64, 8, 5),
    (128, 256, 64, 8, 4),
]
SWAPPED = [
    (16, 64, 128, 4, 3),
    (16, 64, 128, 4, 5),
    (16, 64, 256, 4, 5),
    (16, 128, 128, 4, 3),
    (32, 64, 128, 4, 4),
    (32, 64, 256, 4, 4),
    (32, 128, 128, 8, 5),
]
TMA = [
    (16, 64, 128, 4, 4, 0),
    (16, 64, 256, 4, 3, 0),
    (32, 64, 128, 4, 4, 0),
    (64, 32, 128, 4, 8, 0),
    (64, 32, 256, 4, 4, 0),
    (64, 64, 128, 4, 6, 0),
    (64, 128, 64, 4, 3, 0),
    (64, 128, 64, 4, 4, 0),
    (64, 128, 128, 4, 4, 0),
    (128, 128, 64, 4, 3, 0),
    (128, 128, 64, 4, 6, 0),
    (128, 128, 64, 4, 5, 1),
    (128, 256, 64, 8, 4, 0),
    (128, 256, 64, 8, 3, 1),
    (128, 256, 64, 8, 4, 1),
]
TILES = [Tile(*tile) for tile in PLAIN] + [Tile(*tile, True) for tile in SWAPPED]
TILES += [Tile(*tile[:5], False, True, tile[5]) for tile in TMA]
FP8_TILES = [
    Tile(rows, columns, 128, warps, stages, swapped=rows < 64)
    for rows, columns, warps, stages in (
        (16, 64, 4, 6),
        (16, 64, 4, 10),
        (16, 128, 4, 4),
        (32, 64, 4, 6),
        (64, 32, 4, 8),
        (64, 64, 4, 6),
        (64, 128, 4, 3),
        (64, 128, 4, 4),
        (128, 128, 8, 4),
    )
]
MLA = LatentAttentionConfig(
    heads=16,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    scale=0.11,
)
GQA = GroupedAttentionConfig(heads=32, kv_heads=8, head_dim=128, scale=0.09)
# (sequences, cached tokens, new tokens)
STEPS = [
    (1, 250, 1),
    (1, 4000, 1),
    (1, 16500, 1),
    (64, 840, 1),
    (256, 384, 1),
    (32, 16500, 1),
    (1, 0, 8192),
    (1, 8192, 4096),
    (32, 0, 256),
]


def _suited(tiles: list[Tile], rows: int) -> dict[str, Tile | None]:
    fitting = [tile for tile in tiles if min(rows // 64, 64) <= tile.rows <= max(4 * rows, 32)]
    return {"committed": None} | {str(tuple(tile)): tile for tile in fitting}


def dense() -> Cases:
    shapes = [
        (3648, 2048),
        (2048, 2048),
        (64, 2048),
        (102400, 2048),
        (6144, 4096),
        (24576, 4096),
        (4096, 12288),
    ]
    for shape in (*shapes, (16, 512, 128), (16, 128, 512)):
        weights = [weight.mT for weight in cold_copies(*shape)]
        for rows in (1, 16, 32, 64, 128, 256, 512, 1024, 8192)[: 6 if shape[0] > 20000 else None]:
            x = random(*shape[:-2], rows, shape[-1])
            some = weights[: 3 if rows > 1024 else None]
            candidates: dict[str, Calls] = {
                "cuBLAS": [partial(torch.matmul, x, weight) for weight in some]
            }
            for name, tile in _suited(TILES, rows).items():
                candidates[name] = [partial(matmul, x, weight, tile=tile) for weight in some]
            yield f"dense {shape} x {rows}", candidates


def _expert_cases(
    label: str, up: Weight, down: Weight, top_k: int, shared: int, tiles: list[Tile]
) -> Cases:
    experts, hidden, width = down.shape
    for tokens in (1, 8, 64, 128, 256, 512, 1024, 2048, 4096, 8192):
        scores = torch.rand(8 if tokens <= 8 else 2, tokens, experts, device=GPU)
        scores[..., :shared] = 2
        groups = [grouping.group(ids.int(), experts) for ids in scores.topk(top_k + shared).indices]
        picks = tokens * (top_k + shared)
        for weight, x, gate in (
            (up, random(tokens, hidden), True),
            (down, random(picks, width), False),
        ):
            yield (
                f"{label} {'up' if gate else 'down'} x {tokens}",
                {
                    name: [
                        partial(expert_linear, x, weight, each, gate, tile=tile) for each in groups
                    ]
                    for name, tile in _suited(tiles, picks // experts).items()
                },
            )


def experts() -> Cases:
    tiles = [tile for tile in TILES if tile.columns >= 32]
    yield from _expert_cases("experts", random(66, 2816, 2048), random(66, 2048, 1408), 6, 2, tiles)


def _random_fp8(*shape: int) -> Fp8Weight:
    values = torch.randint(0, 120, shape, dtype=torch.uint8, device=GPU).view(torch.float8_e4m3fn)
    return Fp8Weight(
        values, torch.rand(*shape[:-2], -(-shape[-2] // 128), shape[-1] // 128, device=GPU)
    )


def fp8() -> Cases:
    for shape, rows in itertools.product(
        [(2112, 7168), (24576, 1536), (7168, 16384)], (1, 64, 256, 4096)
    ):
        x = random(rows, shape[1])
        weights = [_random_fp8(*shape) for _ in range(6)]
        yield (
            f"fp8 {shape} x {rows}",
            {
                name: [partial(fp8_linear, x, weight, tile=tile) for weight in weights]
                for name, tile in _suited(FP8_TILES, rows).items()
            },
        )
    yield from _expert_cases(
        "fp8 experts", _random_fp8(257, 4096, 7168), _random_fp8(257, 7168, 2048), 8, 1, FP8_TILES
    )


def _attention_cases(
    label: str, shape: AttentionConfig, make: Callable[..., dict[str, Backend]]
) -> Cases:
    for count, cached, new in STEPS:
        width = -(-(cached + new) // 4096) * 4096
        table = torch.arange(count * width, dtype=torch.int32, device=GPU).view(count, width)
        counts = np.full(count, new)
        spans = Spans(offsets(counts)[:-1], counts, np.full(count, cached), np.arange(count))
        key_dim = shape.qk_rope_head_dim if shape.is_latent else shape.head_dim
        q, q_rot = (random(count * new, shape.heads, dim) for dim in (shape.output_dim, key_dim))
        operands = []
        for _ in range(8 if count * new == 1 else 2):
            v, k = random(
                count * width, shape.kv_heads, q.shape[2] + q_rot.shape[2]
            ).split_with_sizes([q.shape[2], q_rot.shape[2]], 2)
            operands.append(
                Operands(q, v, v, shape.scale, q_rot, k)
                if shape.is_latent
                else Operands(q, k, v, shape.scale)
            )
        plans = {
            name: backend.plan(
                spans, Uploader(GPU), backend.graph_shape(spans) if new == 1 else None
            )
            for name, backend in make(shape, table, new).items()
        }
        yield (
            f"{label} {count} x ({cached} + {new})",
            {
                name: [partial(plan.attend, each) for each in operands]
                for name, plan in plans.items()
            },
        )


def _triton_candidates(shape: AttentionConfig, table: torch.Tensor, new: int) -> dict[str, Backend]:
    decode = [(16, 32, 4, 3)]
    prefill = [(64, 32, 8, 5, 1)]
    if not shape.is_latent:
        decode = [(16, 64, 4, stages) for stages in (2, 3, 5)]
        prefill = [(128, 64, 8, 3, 1), (128, 64, 8, 5, 1), (64, 64, 4, 3, 3)]
    backends: dict[str, Backend] = {"committed": TritonBackend(shape, table, torch.bfloat16, True)}
    for tile in decode if new == 1 else prefill:
        backend = backends[str(tile)] = TritonBackend(shape, table, torch.bfloat16, True)
        backend.decode_tile = backend.prefill_tile = AttentionTile(*tile)
    for length in (256, 512, 1024):
        variant = type("Variant", (TritonBackend,), {"schedule": ((0, length),)})
        backends[f"segments of {length}"] = variant(shape, table, torch.bfloat16, True)
    return backends


def _fa3_candidates(shape: AttentionConfig, table: torch.Tensor, new: int) -> dict[str, Backend]:
    fa3 = backend_class("fa3")
    backends: dict[str, Backend] = {
        "committed": fa3(shape, table, torch.bfloat16, True),
        "free": fa3(shape, table, torch.bfloat16, False),
    }
    backends["free"].has_own_kernels = False
    for length in (512, 1024, 2048, 4096):
        backend = backends[f"FA3 alone, {length}"] = fa3(shape, table, torch.bfloat16, True)
        backend.segment = length
        backend.has_own_kernels = False
    if shape.is_latent and new == 1:
        backends["decode"] = fa3(shape, table, torch.bfloat16, True)
        backends["decode"].split_kv_blocks = 0
    if shape.is_latent and new == 1 and table.numel() <= 2**17:
        backends["split-KV"] = fa3(shape, table, torch.bfloat16, True)
        backends["split-KV"].split_kv_blocks = backends["split-KV"].split_kv_tiles = 2**20
    return backends


def attention() -> Cases:
    yield from _attention_cases("triton mla", MLA, _triton_candidates)
    yield from _attention_cases("triton gqa", GQA, _triton_candidates)


def fa3() -> Cases:
    yield from _attention_cases("fa3 mla", MLA, _fa3_candidates)
    yield from _attention_cases("fa3 gqa", GQA, _fa3_candidates)


def main() -> None:
    families = {family.__name__: family for family in (dense, experts, fp8, attention, fa3)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("families", nargs="+", choices=families)
    parser.add_argument(
        "--compile-only", action="store_true", help="fill Triton's cache on all cores, and stop"
    )
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    results = {}
    cases = itertools.chain.from_iterable(families[name]() for name in args.families)
    if args.compile_only:
        with compiled_ahead(GPU):
            for _, candidates in cases:
                for calls in candidates.values():
                    calls[0]()
        return
    for case, candidates in cases:
        times = results[case] = {}
        for name, calls in candidates.items():
            with suppress(OutOfResources):
                times[name] = round(microseconds(calls), 1)
        shown = dict.fromkeys(["committed", *sorted(times, key=times.__getitem__)[:3]])
        print(f"{case}:", "; ".join(f"{name} {times[name]}" for name in shown), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
