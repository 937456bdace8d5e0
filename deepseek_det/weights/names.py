"""The names under which transformers keeps tensors that are published under others."""

import re
from typing import NamedTuple

SCALES = "_scale_inv"  # the suffix of an FP8 matrix's scales
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
# transformers 5 stacks a layer's experts:
# each is [experts, rows, columns], with the rows of these in turn.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

_EXPERT = re.compile(rf"(.+\.experts)\.(\d+)\.(\w+)\.weight((?:{SCALES})?)")


class StackedPlace(NamedTuple):
    stack: str
    expert: int
    part: int
    parts: int


def stacked_place(name: str) -> StackedPlace | None:
    """Where an expert's matrix, or its scales, would lie in a stack."""
    if found := _EXPERT.fullmatch(name):
        prefix, expert, matrix, suffix = found.groups()
        for stack, parts in STACKS.items():
            if matrix in parts:
                return StackedPlace(
                    f"{prefix}.{stack}{suffix}", int(expert), parts.index(matrix), len(parts)
                )
    return None
