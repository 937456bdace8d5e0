"""Our mm and bmm beside cuBLAS and SGLang's batch-invariant Triton kernels,
at DeepSeek-V2-Lite's shapes in bfloat16.

    python benchmark/kernels/bench_products.py

Operands have the server's strides.
Calls run back to back in a CUDA graph, on weights that are not in L2.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial

import torch
from timing import cold_copies, microseconds, random
from torch import Tensor

from deepseek_det_kernels.gemm.matmul import matmul
from deepseek_det_kernels.launch import compiled_ahead

HIDDEN = 2048
PROJECTED = 3648
HEADS = 16
NOPE = 128
ROPE = 64
RANK = 512
ROWS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192)

Product = Callable[..., Tensor]  # (a, b, out=); it may return a new tensor instead of `out`
Case = tuple[Tensor, list[Tensor], Tensor]  # a, copies of b, out


def cublas(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    return torch.mm(a, b, out=out) if a.dim() == 2 else torch.bmm(a, b, out=out)


def sglang_product() -> Product | None:
    os.environ["SGLANG_BATCH_INVARIANT_OPS_ENABLE_MM_DEEPGEMM"] = "0"  # read on import
    try:
        from sglang.srt.batch_invariant_ops.batch_invariant_ops import (
            bmm_batch_invariant,
            matmul_persistent,
        )
    except Exception as error:  # a broken install raises all kinds
        print(f"SGLang is left out, because it cannot be imported: {error!r}")
        return None
    return lambda a, b, out: (
        matmul_persistent(a, b) if a.dim() == 2 else bmm_batch_invariant(a, b, out=out)
    )


def projection(rows: list[int]) -> Iterator[Case]:
    weights = [weight.T for weight in cold_copies(PROJECTED, HIDDEN)]
    for count in rows:
        yield random(count, HIDDEN), weights, random(count, PROJECTED)


def into_latent(rows: list[int]) -> Iterator[Case]:
    weights = [kv_up[:, :NOPE] for kv_up in cold_copies(HEADS, 2 * NOPE, RANK)]
    for count in rows:
        q_nope = random(count, PROJECTED)[:, : HEADS * (NOPE + ROPE)].unflatten(1, (HEADS, -1))[
            ..., :NOPE
        ]
        yield q_nope.transpose(0, 1), weights, random(count, HEADS, RANK).transpose(0, 1)


def out_of_latent(rows: list[int]) -> Iterator[Case]:
    weights = [kv_up[:, NOPE:].mT for kv_up in cold_copies(HEADS, 2 * NOPE, RANK)]
    for count in rows:
        yield (
            random(count, HEADS, RANK).transpose(0, 1),
            weights,
            random(count, HEADS, NOPE).transpose(0, 1),
        )


SHAPES = {
    f"mm, {HIDDEN} to {PROJECTED}": projection,
    f"bmm, {HEADS} heads, {NOPE} to {RANK}": into_latent,
    f"bmm, {HEADS} heads, {RANK} to {NOPE}": out_of_latent,
}


def measure(name: str, product: Product, case: Case) -> float:
    a, weights, out = case
    expected = a.float() @ weights[0].float()
    error = (product(a, weights[0], out=out.zero_()) - expected).norm() / expected.norm()
    if not error < 0.01:
        raise SystemExit(
            f"{name}: the product of {tuple(a.shape)} has a relative error of {error:.3g}"
        )
    return microseconds([partial(product, a, weight, out=out) for weight in weights])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rows", type=int, nargs="+", default=list(ROWS), help="the values of M")
    rows = parser.parse_args().rows
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    products: dict[str, Product] = {"ours": matmul, "cuBLAS": cublas}
    if sglang := sglang_product():
        products["SGLang"] = sglang
    tables = {title: list(make(rows)) for title, make in SHAPES.items()}
    every = [case for cases in tables.values() for case in cases]
    with compiled_ahead(every[0][0].device):
        for a, weights, out in every:
            matmul(a, weights[0], out=out)

    columns = ["product", "M", *products, *(f"ours / {name}" for name in list(products)[1:])]
    print(f"Microseconds on {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("|", " | ".join(columns), "|\n|---|" + "--:|" * (len(columns) - 1))
    for title, cases in tables.items():
        for count, case in zip(rows, cases, strict=True):
            ours, *others = (measure(name, product, case) for name, product in products.items())
            cells = [f"{time:.1f}" for time in (ours, *others)] + [
                f"{ours / time:.2f}" for time in others
            ]
            print(f"| {title} | {count} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
