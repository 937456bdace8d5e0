"""The stream of named tensors that verl carries from a patched trainer to the replicas.

Between cards, verl's checkpoint engines carry nothing else. So the trainer's numerics travel as a
tensor too.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from . import NAME

NUMERICS = f"{NAME}.numerics"
PADDING = f"{NAME}.padding."  # followed by the name of the tensor before it
# verl packs tensors end to end, and then views each in place, which needs an aligned start.
ALIGNMENT = 8


def weight_stream(
    weights: Iterable[tuple[str, Tensor]], fingerprint_parts: dict[str, Any], device: Any
) -> Iterator[tuple[str, Tensor]]:
    """Yield the numerics and then the weights, all contiguous and on `device`."""
    numerics = torch.tensor(list(json.dumps(fingerprint_parts).encode()), dtype=torch.uint8)
    for name, tensor in chain([(NUMERICS, numerics)], weights):
        yield name, tensor.detach().to(device).contiguous()
        if missing := -tensor.nbytes % ALIGNMENT:
            yield PADDING + name, torch.zeros(missing, dtype=torch.uint8, device=device)


def read_numerics(tensor: Tensor) -> dict[str, Any]:
    return json.loads(bytes(tensor.tolist()))
