"""Drive a core step by step, as the front end would."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch

from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Abort
from deepseek_det.engine.runner import Runner
from deepseek_det.engine.startup import start_core
from deepseek_det.server_args import ServerArgs


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    experts: list = field(default_factory=list)
    finish: str | None = None
    cached_tokens: int = field(default=0, compare=False)
    retractions: int = field(default=0, compare=False)
    error: str = ""


class Bench:
    """One loaded model, from which cores with any settings are made at once."""

    def __init__(self, folder, device, deterministic=True, **flags):
        small = {"max_total_tokens": 64, "max_running_requests": 1, "chunked_prefill_size": 64}
        args = ServerArgs(
            str(folder), device=device, enable_deterministic_inference=deterministic, mem_fraction_static=1.0,
            log_level="warning", **small | flags,
        )  # fmt: skip
        core, self.ready = start_core(args)
        self.args, self.model = core.args, core.runner.model

    def core(self, pool=8192, **flags):
        args = replace(self.args, **{"max_running_requests": 16, "chunked_prefill_size": 2048} | flags)
        runner = Runner(self.model, args, pool, args.max_running_requests, graphs=not args.disable_cuda_graph)
        for layer in (*runner.pool.keys, *runner.pool.values):
            layer[1:] = torch.nan  # whatever reads a slot before it is written shows
        return Core(args, runner, pool)

    def alone(self, job):
        flags = {"disable_radix_cache": True, "disable_overlap_schedule": True, "disable_cuda_graph": True}
        core = self.core(len(job.prompt) + job.max_new_tokens, chunked_prefill_size=-1, **flags)
        return run(core, [job])[job.id]


def run(core, jobs, arrivals=None, aborts=None):
    """`arrivals` gives each job's step, and `aborts` maps a job's id to a step. Returns outcomes by id."""
    commands, outcomes = defaultdict(list), {job.id: Outcome() for job in jobs}
    for job, step in zip(jobs, arrivals or [0] * len(jobs), strict=True):
        commands[step].append(job)
    for job_id, step in (aborts or {}).items():
        commands[step].append(Abort([job_id]))
    for step in range(100_000):
        if not commands and not core.busy:
            assert core.load(audit=True)["leaked_slots"] == 0
            return outcomes
        for update in core.step(commands.pop(step, [])):
            outcome = outcomes[update.id]
            assert outcome.finish is None
            outcome.tokens += update.token_ids
            outcome.outputs += update.output_scores
            outcome.inputs += update.input_scores
            outcome.experts += update.routed_experts
            outcome.finish, outcome.error = update.finish, update.error
            outcome.cached_tokens, outcome.retractions = update.cached_tokens, update.retractions
    raise AssertionError("the core makes no progress")
