"""The stream of named tensors that verl carries from a patched trainer to the replicas.

Between cards, verl's checkpoint engines carry nothing else. So the trainer's numerics travel as a
tensor too.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..trainer.quantized.quantizer import Allocate
from ..trainer.updates import merged_weights
from . import NAME

NUMERICS = f"{NAME}.numerics"
PADDING = f"{NAME}.padding."  # followed by the name of the tensor before it
# verl packs tensors end to end, and then views each in place, which needs an aligned start.
ALIGNMENT = 8


@dataclass(frozen=True)
class WeightStream:
    """The numerics and then the weights, all contiguous and on `device`."""

    model: nn.Module
    fingerprint_parts: dict[str, Any]
    device: Any
    allocate: Allocate | None = None  # a rollout in the trainer's process gives its buckets'

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        text = json.dumps(self.fingerprint_parts).encode()
        numerics = NUMERICS, torch.tensor(list(text), dtype=torch.uint8)
        for name, tensor in chain([numerics], merged_weights(self.model, self.allocate)):
            yield name, tensor.detach().to(self.device).contiguous()
            if missing := -tensor.nbytes % ALIGNMENT:
                yield PADDING + name, torch.zeros(missing, dtype=torch.uint8, device=self.device)


def read_numerics(tensor: Tensor) -> dict[str, Any]:
    return json.loads(bytes(tensor.tolist()))
