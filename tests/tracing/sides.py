"""A core as a side of `locate`, and ways to plant a fault in one."""

import contextlib
from dataclasses import replace

import torch

from deepseek_det.engine import calls
from deepseek_det.engine.messages import Call, Reply, decode, encode
from deepseek_det.errors import RequestError
from deepseek_det_kernels.weight_formats import tensors_of


class CoreSide:
    """It asks a core, or a cluster's leader. `during` is entered for each call."""

    def __init__(self, core, during=contextlib.nullcontext):
        self.core = core
        self.during = during

    def ask(self, asked):
        with self.during():
            events = self.core.step([Call(1, asked)])
        (reply,) = [event for event in decode(encode(events)) if isinstance(event, Reply)]
        if reply.refusal:
            raise RequestError(reply.refusal)
        return reply

    def trace(self, input_ids, positions=(), operation=None):
        trace = self.ask(calls.TracePrompt(list(input_ids), list(positions), operation)).trace
        trace.fingerprint = "one"
        return trace

    def weight_digests(self, names):
        return self.ask(calls.HashWeights(list(names))).digests


@contextlib.contextmanager
def changed_weight(model, name):
    """Reverse the values of one of the checkpoint's tensors."""
    targets = [tensors_of(item.target)[0] for item in model.weights.placements[name]]
    saved = [target.clone() for target in targets]
    for target, values in zip(targets, saved, strict=True):
        as_bytes = values.view(torch.uint8) if values.itemsize == 1 else values
        target.copy_(as_bytes.flatten().flip(0).view(values.shape).view(values.dtype))
    try:
        yield
    finally:
        for target, values in zip(targets, saved, strict=True):
            target.copy_(values)


@contextlib.contextmanager
def changed_operation(model, name, wrap):
    """Give the model `wrap(operation)` in the place of one of its `Ops`."""
    ops = model.ops
    vars(model)["ops"] = replace(ops, **{name: wrap(getattr(ops, name))})
    try:
        yield
    finally:
        vars(model)["ops"] = ops
