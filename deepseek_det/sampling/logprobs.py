"""The one log-prob formula, for decoding, scoring and training."""

from torch import Tensor

from ..layers.ops import Ops


def logprobs_at(ops: Ops, logits: Tensor, scales: Tensor, token_ids: Tensor) -> Tensor:
    """log_softmax(logits * scales) at int64 token_ids [rows, any].

    `scales` [rows] is 1 / temperature in float32.
    """
    peak, log_total = ops.normalizer(logits, scales)
    return (
        logits.gather(1, token_ids).float() * scales[:, None] - peak[:, None] - log_total[:, None]
    )
