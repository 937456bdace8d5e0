"""Reads the served model without changing it: traces of a prompt, and digests of its weights."""

import math
from contextlib import nullcontext

from ...config.server_args import ResolvedArgs
from ...models.model import Model
from ...runner.trace_pass import TracePass
from ...tracing.records import Trace
from ...tracing.tracer import Tracer
from ...weights.hashing import tensor_digests
from .. import calls
from .weight_updates import WeightUpdater

# A rank hashes about this many values between two steps.
VALUES_AT_A_TIME = {"cuda": 2**30, "cpu": 2**25}


def trace(model: Model, args: ResolvedArgs, asked: calls.TracePrompt) -> Trace:
    parallel = model.parallel
    tracer = Tracer(asked.positions, asked.operation, parallel)
    with parallel.unanimous():
        trace_pass = TracePass(model, args, tracer, len(asked.input_ids))
    # Among several ranks a failure is fatal, as in any step: the others wait in a gather.
    with parallel.unanimous() if parallel.world.size == 1 else nullcontext():
        return trace_pass.run(asked.input_ids)


def named_digests(model: Model, names: list[str]) -> dict[str, str]:
    """Hash the tensors afresh. A name that the model lacks is left out."""
    known = [name for name in dict.fromkeys(names) if name in model.weights.placements]
    return tensor_digests(model.weights, model.parallel, known)


def all_digests(weights: WeightUpdater) -> dict[str, str] | None:
    """Hash some more of the tensors that answers depend on. Return None until all are done."""
    model = weights.model
    table = model.weights
    names = [name for name in table.placements if name not in table.optional]
    room = VALUES_AT_A_TIME[model.device.type] * model.parallel.world.size
    portion = []
    for name in sorted(set(names) - weights.digests.keys()):
        if room <= 0:
            break
        portion.append(name)
        room -= math.prod(table.placements[name][0].piece.shape)
    weights.digests |= tensor_digests(table, model.parallel, portion)
    if any(name not in weights.digests for name in names):
        return None
    return {name: weights.digests[name] for name in names}
