"""Bits that change under one fingerprint fail here."""

import os
from dataclasses import replace

import pytest

from deepseek_det import StartupError
from deepseek_det.engine import startup
from deepseek_det.layers.ops import pick_ops
from deepseek_det.tools.digests.measure import MODELS, measure

from .digests import breaks_the_promise, device_of, file_name, folder_of, recorded

CASES = [
    pytest.param(backend, name, marks=[] if backend == "torch_native" else pytest.mark.gpu)
    for backend, names in MODELS.items()
    for name in names
]


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_the_answers_are_the_recorded_ones(backend, name):
    try:
        path = folder_of(backend) / file_name(backend)
        command = f"python -m tests.golden {backend}"
    except StartupError as error:
        pytest.skip(str(error))
    before = recorded(path).get(name)
    if before is None:
        give_up = pytest.fail if backend == os.environ.get("REQUIRE_GOLDEN") else pytest.skip
        give_up(f"{path.name} has no digest of {name}; `{command}` records it")
    found = measure(backend, name, device=device_of(backend))
    assert not breaks_the_promise(found, before), (
        f"the bits changed: raise NUMERICS_VERSION, then run `{command}`"
    )
    assert found == before, f"the fingerprint or the test's inputs changed: run `{command}`"


def test_a_change_that_is_the_same_in_every_batch_is_seen(monkeypatch):
    before = measure("torch_native", "v3-float32", device="cpu")
    ops = pick_ops("cpu", deterministic=True)
    reordered = replace(
        ops,
        rms_norm=lambda x, weight, eps: ops.rms_norm(x.roll(1, -1), weight.roll(1), eps).roll(
            -1, -1
        ),
    )
    monkeypatch.setattr(startup, "pick_ops", lambda *_: reordered)
    assert breaks_the_promise(measure("torch_native", "v3-float32", device="cpu"), before)
