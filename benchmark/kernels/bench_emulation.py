"""Time the emulation's products, in multiply-adds a second, on one core and on all."""

import argparse
import time

import torch

from deepseek_det.tools.arguments import positive
from deepseek_det_kernels.emulation.products import linear
from deepseek_det_kernels.weight_formats import FP8_BLOCK, Fp8Weight, Weight


def rate(x: torch.Tensor, weight: Weight) -> float:
    seconds = []
    for _ in range(4):  # the first compiles
        started = time.perf_counter()
        linear(x, weight)
        seconds.append(time.perf_counter() - started)
    return len(x) * weight.shape.numel() / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=positive, default=256, help="default: %(default)s")
    parser.add_argument("--width", type=positive, default=4096, help="default: %(default)s")
    options = parser.parse_args()
    x = torch.randn(options.tokens, options.width).bfloat16()
    values = torch.randn(options.width, options.width)
    blocks = -(-options.width // FP8_BLOCK)
    weights = {
        "bfloat16": values.bfloat16(),
        "FP8": Fp8Weight(values.to(torch.float8_e4m3fn), torch.ones(blocks, blocks)),
    }
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        for name, weight in weights.items():
            print(f"{name:9}{threads:3} threads {rate(x, weight) / 1e9:6.2f} G multiply-adds/s")


if __name__ == "__main__":
    main()
