"""Random schedules of requests and controls, failing ones included, held to a plain model.

The model is a dict of which checkpoint each tensor should be from. It takes the commands one by
one, and knows nothing of steps, queues or buckets' bookkeeping.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from deepseek_det.engine.calls import HashWeights
from deepseek_det.engine.control import memory_saver, weight_updates
from deepseek_det.engine.messages import Call, Reply
from deepseek_det.weights.hashing import tensor_digests
from deepseek_det.weights.loader import is_loaded, load_weights
from deepseek_det.weights.tensor_source import TensorSource
from tests.engine.driver import Bench, call
from tests.helpers import make_request, random_prompt
from tests.tracing.sides import CoreSide

from .broadcaster import described
from .versions import other_checkpoint, tensors_of

NORM = "model.norm.weight"
POOL = 40  # too small for all the requests that run together
UNCOPYABLE = "uncopyable"
GROUP = "trainer"


class World:
    """Two checkpoints, and an engine that only ever answers one request from known weights."""

    def __init__(self, first, scratch):
        self.folders = [first, other_checkpoint(first, scratch / "second")]
        self.tensors = [tensors_of(folder) for folder in self.folders]
        self.names = sorted(self.tensors[0])
        self.truncated = other_checkpoint(first, scratch / "truncated")
        (self.truncated / "model.safetensors").write_bytes(b"")
        self.absurd = other_checkpoint(first, scratch / "absurd")
        config = self.absurd / "config.json"
        config.write_text(config.read_text().replace("10000", str(10**400)))
        self.uncopyable = other_checkpoint(first, scratch / UNCOPYABLE)
        marked = self.tensors[1] | {UNCOPYABLE: torch.ones(1)}
        save_file(marked, self.uncopyable / "model.safetensors")
        self.bench = Bench(first, "cpu")
        self.reference = Bench(first, "cpu")

    def source(self, held):
        return TensorSource({name: self.tensors[which][name] for name, which in held.items()})

    def answer(self, request, held):
        load_weights(self.reference.model.weights, self.source(held), progress=False)
        return self.reference.alone(request).outputs

    def trace(self, input_ids, held):
        load_weights(self.reference.model.weights, self.source(held), progress=False)
        return CoreSide(self.reference.core(POOL)).trace(input_ids).operations


@dataclass
class Plain:
    held: dict
    origin: tuple
    label: str = "default"
    unlabelled_updates: int = 0
    paused: bool = False
    released: set = field(default_factory=set)
    broken: bool = False
    waiting: list = field(default_factory=list)
    # By id: a request's weights and label, or None for an error; whether a call is refused.
    answers: dict = field(default_factory=dict)
    refused: dict = field(default_factory=dict)
    traced: dict = field(default_factory=dict)  # by id, the weights that a trace reads
    may_be_aborted: set = field(default_factory=set)
    broadcasts: list = field(default_factory=list)  # what the trainer's group will deliver

    def settle(self):
        if self.paused or (self.released and not self.broken):
            return
        for request in self.waiting:
            self.answers[request.id] = None if self.broken else (dict(self.held), self.label)
        self.waiting.clear()


class Script:
    """Each of `ACTIONS` adds commands, and tells the plain model what they should do."""

    def __init__(self, world, seed):
        self.world = world
        self.random = random.Random(seed)
        self.plain = Plain(dict.fromkeys(world.names, 0), (str(world.folders[0]), "auto"))
        self.commands = []

    def call(self, name, refused=False, **arguments):
        self.plain.refused[len(self.commands)] = refused
        self.commands.append(call(len(self.commands), name, arguments))

    def send(self, which, names, **arguments):
        pairs = [(name, self.world.tensors[which][name]) for name in names]
        self.call("update_weights_from_tensor", named_tensors=pairs, **arguments)

    def label(self):
        return self.random.choice([None, f"v{len(self.commands)}"])

    def loaded(self, which, names, label, load_format="tensor", path=None):
        plain = self.plain
        plain.held.update(dict.fromkeys(names, which))
        plain.unlabelled_updates += not label
        plain.label = label or f"{plain.label.partition('+')[0]}+{plain.unlabelled_updates}"
        plain.origin = (str(path or plain.origin[0]), load_format)
        plain.broken = False

    def request(self):
        prompt = random_prompt(12, self.random.randrange(2))
        request = make_request(len(self.commands), prompt, 3, temperature=1.0, return_logprob=True)
        self.commands.append(request)
        self.plain.waiting.append(request)

    def trace(self):
        """It needs neither the served pool nor an end to a pause."""
        if not self.plain.broken:
            self.plain.traced[len(self.commands)] = dict(self.plain.held)
        self.call("trace", self.plain.broken, input_ids=random_prompt(12, self.random.randrange(2)))

    def aborts(self):
        aborts = self.random.random() < 0.3
        if aborts:
            self.plain.may_be_aborted.update(range(len(self.commands)))
        return aborts

    def from_disk(self):
        which = self.random.randrange(2)
        label = self.label()
        aborts = self.aborts()
        path = self.world.folders[which]
        options = {"weight_version": label, "abort_all_requests": aborts}
        self.call("update_weights_from_disk", model_path=str(path), **options)
        self.loaded(which, self.world.names, label, "auto", path)

    def dummy(self):
        """The first checkpoint holds the dummy weights."""
        self.call("update_weights_from_disk", model_path="anything", load_format="dummy")
        self.loaded(0, self.world.names, None, "dummy", self.world.folders[0])

    def partial(self):
        if not self.plain.broken:
            which = self.random.randrange(2)
            names = self.random.sample(self.world.names, 5)
            label = self.label()
            self.send(which, names, weight_version=label, partial=True)
            self.loaded(which, names, label)

    def broadcast(self, tensors, refused=False, **arguments):
        self.plain.broadcasts.extend(tensors.values())
        fields = described(tensors) | {"group_name": GROUP} | arguments
        self.call("update_weights_from_distributed", refused, **fields)

    def distributed(self):
        """In two buckets, between which requests come. It may leave tensors out."""
        which = self.random.randrange(2)
        partial = not self.plain.broken and self.random.random() < 0.5
        names = self.random.sample(self.world.names, 5 if partial else len(self.world.names))
        first, rest = (
            {name: self.world.tensors[which][name] for name in bucket}
            for bucket in (names[:2], names[2:])
        )
        label = self.label()
        self.broadcast(first, weight_version=label, abort_all_requests=self.aborts())
        if not (self.plain.broken or self.plain.paused or self.plain.released):
            self.request()
        self.broadcast(rest, weight_version=label, partial=partial)
        self.loaded(which, names, label)

    def bad_distributed(self):
        self.broadcast(self.world.tensors[1] | {NORM: torch.ones(3)}, True, weight_version="bad")

    def relabel(self):
        label = f"v{len(self.commands)}"
        options = {"new_version": label, "abort_all_requests": self.aborts()}
        self.call("update_weight_version", self.plain.broken, **options)
        self.plain.label = self.plain.label if self.plain.broken else label

    def hold(self):
        """Running requests wait, and go on with the same weights."""
        if not (self.plain.paused or self.plain.broken):
            self.call("pause_generation", mode=self.random.choice(["retract", "in_place"]))
            if not self.plain.released and self.random.random() < 0.5:
                self.release()
                self.resume()
            self.call("continue_generation")

    def lend_weights(self):
        """No update gets in meanwhile, and a resume that fails leaves them lent."""
        self.call("release_memory_occupation", tags=["weights"])
        self.plain.released.add("weights")
        if self.random.random() < 0.5:
            self.resume(fails=True)
        self.broadcast(self.world.tensors[1], refused=True, weight_version="bad")
        self.call("trace", refused=True, input_ids=[2])
        self.call("resume_memory_occupation", tags=["weights"])
        self.plain.released.remove("weights")

    def discard_weights(self):
        """Requests wait while the memory is lent, and no update is whole without every tensor."""
        if self.plain.broken:
            return
        self.call("release_memory_occupation", tags=["kv_cache", "weights"], discard_weights=True)
        self.plain.released.add("kv_cache")
        self.request()
        self.call("resume_memory_occupation", tags=["weights"])
        self.broadcast({NORM: self.world.tensors[1][NORM]}, partial=True)
        self.call("update_weight_version", refused=True, new_version="bad")
        self.call("trace", refused=True, input_ids=[2])
        self.from_disk()

    def buckets(self):
        """Finished, or given up for the other checkpoint: whole, or in buckets again."""
        names = self.random.sample(self.world.names, len(self.world.names))
        cut = self.random.randrange(1, len(names))
        which = self.random.randrange(2)
        label = f"v{len(self.commands)}"
        self.pause()
        self.send(which, names[:cut], weight_version=label)
        self.call("continue_generation", refused=True)
        self.call("trace", refused=True, input_ids=[2])
        ending = self.random.choice([[names[cut:]], [names], [names[:cut], names[cut:]]])
        if ending != [names[cut:]]:
            which = 1 - which
            label = None
        for bucket in ending:
            self.send(which, bucket)
        self.loaded(which, names, label)

    def bad_update(self):
        options = {"refused": True, "weight_version": "bad", "abort_all_requests": True}
        if path := self.random.choice([self.world.truncated, self.world.absurd, None]):
            self.call("update_weights_from_disk", model_path=str(path), **options)
        else:
            pairs = list((self.world.tensors[1] | {NORM: torch.ones(3)}).items())
            self.call("update_weights_from_tensor", named_tensors=pairs, **options)

    def failed_copy(self):
        path = str(self.world.uncopyable)
        self.call("update_weights_from_disk", True, model_path=path, weight_version="bad")
        self.plain.broken = True

    def pause(self):
        self.call("pause_generation", mode="abort" if self.aborts() else "drain")
        self.plain.paused = True

    def go_on(self):
        self.call("continue_generation", refused=self.plain.broken)
        self.plain.paused = self.plain.paused and self.plain.broken

    def release(self):
        self.call("release_memory_occupation")
        self.plain.released.add("kv_cache")

    def resume(self, fails=False):
        self.call("resume_memory_occupation", refused=fails)
        if not fails:
            self.plain.released.clear()

    def failed_resume(self):
        if self.plain.released:
            self.resume(fails=True)

    ACTIONS = [
        *[request] * 8,
        *[from_disk, go_on, resume, bad_update, trace] * 2,
        *[dummy, partial, buckets, failed_copy, pause, release, failed_resume],
        *[distributed, bad_distributed, relabel, hold, hold, lend_weights, discard_weights],
    ]

    def write(self, length):
        for action in self.random.choices(self.ACTIONS, k=length):
            action(self)
            self.plain.settle()
        if self.plain.broken:
            self.from_disk()
        self.go_on()
        self.resume()
        self.plain.settle()


@pytest.fixture(scope="module")
def world(checkpoint, tmp_path_factory):
    return World(checkpoint("llama", num_hidden_layers=1), tmp_path_factory.mktemp("world"))


def inject_faults(monkeypatch, core, plain):
    runner = memory_saver.make_runner

    def load_or_fail(table, source, names, progress):
        fails = UNCOPYABLE in getattr(source, "files", ())
        load_weights(table, source, names[:5] if fails else names, progress)
        if fails:
            raise OSError("Input/output error")

    def allocate_or_fail(*arguments):
        if plain.refused[core._queue[0].call_id]:
            torch.empty(2**60, dtype=torch.uint8)
        return runner(*arguments)

    def deliver(tensors):
        for tensor in tensors:
            tensor.copy_(plain.broadcasts.pop(0))

    core._controls.groups._groups[GROUP] = SimpleNamespace(device="cpu", broadcast=deliver)
    monkeypatch.setattr(weight_updates, "load_weights", load_or_fail)
    monkeypatch.setattr(memory_saver, "make_runner", allocate_or_fail)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 25))]
)
def test_the_engine_serves_and_reports_what_the_plain_model_holds(world, seed, monkeypatch):
    script = Script(world, seed)
    plain = script.plain
    table = world.bench.model.weights
    load_weights(table, world.source(plain.held), progress=False)
    script.write(24)
    core = world.bench.core(POOL, disable_overlap_schedule=seed % 2 == 0)
    inject_faults(monkeypatch, core, plain)

    events = []
    for command in script.commands:
        events += core.step([command])
        if script.random.random() < 0.3:  # a digest that outlives its tensor shows at the end
            asked = Call(-1, HashWeights())
            events += [event for event in core.step([asked]) if event.id != asked.id]
        for _ in range(script.random.choice([0, 0, 1, 5])):
            events += core.step([])
    while core.busy:
        events += core.step([])

    replies = [event for event in events if isinstance(event, Reply)]
    assert {reply.id: reply.refusal is not None for reply in replies} == plain.refused
    for reply in replies:
        if held := plain.traced.get(reply.id):
            input_ids = script.commands[reply.id].asked.input_ids
            assert reply.trace.operations == world.trace(input_ids, held)
    deltas = defaultdict(list)
    for event in events:
        if not isinstance(event, Reply):
            deltas[event.id].append(event)
    assert deltas.keys() == plain.answers.keys()
    for number, parts in deltas.items():
        delta = parts[-1]
        if delta.finish == "abort":
            assert number in plain.may_be_aborted
        elif plain.answers[number] is None:
            assert delta.finish == "error"
        else:
            held, label = plain.answers[number]
            logprobs = [entry for part in parts for entry in part.output_logprobs]
            assert logprobs == world.answer(script.commands[number], held)
            assert {part.weight_version for part in parts} == {label}
    load = core.load(audit=True)
    assert (load["model_path"], load["load_format"]) == plain.origin
    assert (load["weight_version"], load["leaked_slots"]) == (plain.label, 0)
    digests = tensor_digests(table, core.parallel, world.names)
    assert CoreSide(core).ask(HashWeights()).digests == digests
    assert all(is_loaded(table, world.source(plain.held), name) for name in world.names)
