"""MXFP4 weights, as gpt-oss publishes them.

The Triton kernel and its CPU mirror both take this record.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

RUN = 32  # weights that share a scale
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
GATE_SLOPE = 1.702  # gpt-oss's gate is x * sigmoid(GATE_SLOPE * x)


@dataclass(frozen=True)
class Mxfp4Weight:
    """A weight is a sign bit and a 3-bit index of `_MAGNITUDES`,
    times 2 ** (its run's scale - 127).
    """

    blocks: Tensor  # uint8 [..., rows, runs, RUN / 2]; the low half of a byte comes first
    scales: Tensor  # uint8 [..., rows, runs]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.scales.shape[:-1], self.scales.shape[-1] * RUN))

    def __getitem__(self, expert: int) -> "Mxfp4Weight":
        return Mxfp4Weight(self.blocks[expert], self.scales[expert])

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        values = torch.tensor(
            [*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=self.blocks.device
        )
        pairs = torch.cartesian_prod(values, values).flip(1)  # by byte
        factors = (self.scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)
        runs = torch.embedding(pairs, self.blocks.int()).flatten(-2)
        return runs.mul_(factors[..., None]).flatten(-2).to(dtype)
