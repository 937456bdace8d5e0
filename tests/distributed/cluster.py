"""Gloo ranks as threads of the test's process, so that a layout starts at once.

Each passes for a machine of its own, and so none starts a process.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch

from deepseek_det.config.server_args import ServerArgs
from deepseek_det.distributed.connections.rendezvous import Rendezvous
from deepseek_det.distributed.group import Group
from deepseek_det.engine.calls import GetLoad
from deepseek_det.engine.core import Core
from deepseek_det.engine.messages import Call, Shutdown, decode, encode
from deepseek_det.engine.startup import load_model, make_plan
from deepseek_det.runner.lockstep import make_runner
from deepseek_det.runner.warmup import capture_graphs
from tests.helpers import free_port
from tests.models.driver import whole_pages

CPU = torch.device("cpu")


class Ranks:
    def __init__(self, layout, model_path="unused", **flags):
        self.args = ServerArgs(
            str(model_path),
            device="cpu",
            tp_size=layout.tp,
            dp_size=layout.dp,
            enable_dp_attention=True,
            ep_size=layout.ep,
            nnodes=layout.tp,
            dist_init_addr=f"127.0.0.1:{free_port()}",
            **{"enable_deterministic_inference": True} | flags,
        )
        self.threads = ThreadPoolExecutor(layout.tp)
        self.meetings = [Rendezvous.host(self.args)]
        for rank in range(1, layout.tp):
            self.meetings.append(Rendezvous.visit(self.args.replace(node_rank=rank), rank))
        self.groups = self.each(lambda rank: Group(self.meetings[rank], CPU))

    def start(self, work, rank):
        """A rank that fails ends the run, or the others would wait for it."""

        def guarded():
            try:
                with torch.no_grad():
                    return work(rank)
            except BaseException as error:
                self.meetings[rank].end(f"rank {rank}: {error!r}")
                raise

        return self.threads.submit(guarded)

    def each(self, work):
        futures = [self.start(work, rank) for rank in range(self.args.tp_size)]
        return [future.result() for future in futures]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for meeting in self.meetings:
            meeting.leave()
        self.groups[0].close()
        self.threads.shutdown()


class Leader:
    """Rank 0's core, as `driver.run` uses one."""

    def __init__(self, cores):
        self.cores = cores
        self.step = cores[0].step

    @property
    def busy(self):
        return self.cores[0].busy

    def load(self, audit=False):
        return self.step([Call(0, GetLoad(audit))])[0].load


class Cluster(Ranks):
    """One loaded model, from which cores with any settings are made at once."""

    def __init__(self, layout, folder, vocabulary=None, **flags):
        super().__init__(layout, folder, **flags)
        self.vocabulary = vocabulary
        self.plan = make_plan(self.args)
        self.models = self.each(lambda rank: load_model(self.plan, self.groups[rank]))

    @contextlib.contextmanager
    def serving(self, pool=1024, prepare=lambda core: None, **flags):
        """The sizes are each attention group's."""
        args = self.plan.args.replace(**flags)

        def build(rank):
            slots = whole_pages(self.models[rank], pool)
            runner = make_runner(self.models[rank], args, slots)
            capture_graphs(runner)
            core = Core(args, runner, slots)
            if self.vocabulary:
                core.pipeline.grammars.set_vocabulary(self.vocabulary)
            prepare(core)
            return core

        def follow(rank):
            cores[rank].run(lambda wait: decode(self.groups[rank].broadcast_bytes()), print)

        cores = self.each(build)
        followers = [self.start(follow, rank) for rank in range(1, len(cores))]
        yield Leader(cores)
        self.groups[0].broadcast_bytes(encode([Shutdown()]))
        for follower in followers:
            follower.result()
