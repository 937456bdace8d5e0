"""Weights that a trainer sent have a digest from memory, which its saved checkpoint matches."""

import httpx
import pytest

from deepseek_det.client.weights_digest import are_comparable
from tests.engine.updates.broadcaster import Broadcaster, beside, described
from tests.engine.updates.versions import other_checkpoint, tensors_of
from tests.helpers import running_server
from tests.tools.conftest import DETERMINISTIC, lines_of


def test_only_digests_of_one_kind_are_compared():
    assert are_comparable("sha256:1", "dummy") and are_comparable("memory-1", "memory-2")
    for other in ("memory-1", "unknown"):
        assert not are_comparable("sha256:1", other) and not are_comparable(other, "unknown")


@pytest.mark.slow
def test_a_recording_of_a_trainers_weights_names_them(checkpoint, command, tmp_path):
    old = checkpoint("v3")
    new = other_checkpoint(old, tmp_path / "new")
    folder = tmp_path / "recording"
    trainer = Broadcaster()
    with running_server(old, *DETERMINISTIC, "--transcript-dir", folder) as server:

        def post(route, body):
            return httpx.post(server.url + route, json=body, timeout=60).raise_for_status()

        beside(lambda: post("/init_weights_update_group", trainer.invitation), trainer.open)
        digests = []
        for source in (new, old, new):
            tensors = tensors_of(source)
            body = described(tensors) | {"group_name": trainer.name}
            beside(
                lambda body=body: post("/update_weights_from_distributed", body),
                lambda tensors=tensors: trainer.send(tensors),
            )
            post("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 3}})
            digests.append(httpx.get(f"{server.url}/model_info").json()["weights_digest"])
        post("/destroy_weights_update_group", {"group_name": trainer.name})
        trainer.close()
        *_, first, second, third = sorted(folder.glob("*.jsonl"))
        assert command("verify", first, "--url", server.url)[0] == 0

    assert digests[0].startswith("memory-sha256:") and digests[0] == digests[2] != digests[1]
    assert [lines_of(path)[0]["weights"] for path in (first, second, third)] == digests
    status, output = command("verify", first, "--model-path", new)
    assert status == 0 and "cannot be compared" not in output
    status, output = command("verify", first, "--model-path", old)
    assert status == 3 and "different weights: memory-" in output
    assert "different weights: memory-" in command("diff", first, second)[1]
