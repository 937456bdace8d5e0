"""Drive a core step by step, as the front end would."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.engine import calls
from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Abort, Call
from deepseek_det.engine.startup import start_core
from deepseek_det.runner.model_runner import ModelRunner
from deepseek_det.runner.warmup import capture_graphs
from deepseek_det.tokenizer.tokenizer import Tokenizer

from ..models.driver import whole_pages


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    experts: list = field(default_factory=list)
    finish: str | None = None
    cached_tokens: int = field(default=0, compare=False)
    retractions: int = field(default=0, compare=False)
    proposed: int = field(default=0, compare=False)
    accepted: int = field(default=0, compare=False)
    error: str = ""


def call(call_id, name, arguments=None):
    """A call of the control with this route's name. A pause drains unless it has a mode."""
    if name == "pause_generation":
        return Call(call_id, calls.PauseGeneration.in_mode((arguments or {}).get("mode", "drain")))
    (record,) = [kind for kind in calls.AnyControl.__args__ if kind.name() == name]
    return Call(call_id, record(**arguments or {}))


class Bench:
    """One loaded model, from which cores with any settings are made at once."""

    def __init__(self, folder, device, deterministic=True, **flags):
        small = {"max_total_tokens": 64, "max_running_requests": 1, "chunked_prefill_size": 64}
        args = ServerArgs(
            str(folder),
            device=device,
            enable_deterministic_inference=deterministic,
            mem_fraction_static=1.0,
            log_level="warning",
            **small | flags,
        )
        core, self.ready = start_core(args)
        self.args = core.args
        self.vocabulary = None
        if (Path(folder) / "tokenizer.json").exists():
            self.vocabulary = Tokenizer(Path(folder)).describe([1], self.ready.vocab_size)
        self.model = core.pipeline.runner.model

    def core(self, pool=8192, **flags):
        args = self.args.replace(
            **{"max_running_requests": 16, "chunked_prefill_size": 2048} | flags
        )
        pool = whole_pages(self.model, pool)
        runner = ModelRunner(self.model, args, pool)
        capture_graphs(runner)
        layers = runner.pool.layers + (runner.draft.pool.layers if self.model.draft else [])
        for layer in layers:  # whatever reads a slot before it is written shows
            for buffer in layer.buffers.values():
                buffer[1:] = torch.nan if buffer.is_floating_point() else 0x7F
        core = Core(args, runner, pool)
        if self.vocabulary:
            core.pipeline.grammars.set_vocabulary(self.vocabulary)
        return core

    def alone(self, request):
        flags = {
            "disable_radix_cache": True,
            "disable_overlap_schedule": True,
            "disable_cuda_graph": True,
            "speculative_algorithm": None,
        }
        core = self.core(
            len(request.prompt) + request.params.max_new_tokens, chunked_prefill_size=-1, **flags
        )
        return run(core, [request])[request.id]


def run(core, requests, arrivals=None, aborts=None):
    """`arrivals` gives each request's step, and `aborts` maps a request's id to a step.

    Returns outcomes by id.
    """
    commands = defaultdict(list)
    outcomes = {request.id: Outcome() for request in requests}
    for request, step in zip(requests, arrivals or [0] * len(requests), strict=True):
        commands[step].append(request)
    for request_id, step in (aborts or {}).items():
        commands[step].append(Abort([request_id]))
    for step in range(100_000):
        if not commands and not core.busy:
            assert core.load(audit=True)["leaked_slots"] == 0
            return outcomes
        for delta in core.step(commands.pop(step, [])):
            outcome = outcomes[delta.id]
            assert outcome.finish is None
            outcome.tokens += delta.token_ids
            outcome.outputs += delta.output_logprobs
            outcome.inputs += delta.input_logprobs
            outcome.experts += delta.routed_experts
            outcome.finish = delta.finish
            outcome.error = delta.error
            outcome.cached_tokens = delta.cached_tokens
            outcome.retractions = delta.retractions
            outcome.proposed = delta.proposed_drafts
            outcome.accepted = delta.accepted_drafts
    raise AssertionError("the core makes no progress")
