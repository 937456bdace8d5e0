"""`locate`, as Python programs call it."""

from collections.abc import Sequence
from typing import Any

from .comparison import DEFAULT_PROMPT, Comparison, compare
from .plot import as_svg
from .records import Side
from .report import report_lines


class Located(Comparison):
    """What `locate` found. It prints as the command's report."""

    def __str__(self) -> str:
        return "\n".join(report_lines(self))

    def plot(self, sides: Sequence[str] = ()) -> str:
        """Return an SVG of the error by layer. `sides` may name A and B."""
        return as_svg(self, sides)


def _side(given: Any) -> Side:
    if hasattr(given, "weight_digests"):
        return given
    if not hasattr(given, "modules"):
        raise TypeError(
            f"locate takes an Engine or a transformers model, not {type(given).__name__}"
        )
    for module in given.modules():  # DDP or PEFT may have wrapped it
        if patch := vars(module).get("_deepseek_det_patch"):
            return patch.side(given)
    from .transformers_side import TransformersSide  # imports torch

    return TransformersSide(given)


def locate(first: Any, second: Any, input_ids: Sequence[int] | None = None) -> Located:
    """Find the first token and operation in which two sides differ on one sequence.

    A side is an `Engine`, or a transformers model with or without `patch_model`.
    """
    ids = DEFAULT_PROMPT if input_ids is None else input_ids
    ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
    return Located(**vars(compare(_side(first), _side(second), ids)))
