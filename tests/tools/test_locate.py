import shutil

import httpx
import pytest
from safetensors.torch import save_file

from tests.engine.updates.versions import tensors_of
from tests.helpers import running_server

from .conftest import DETERMINISTIC, stub_server, write_rows

CHANGED = "model.layers.1.self_attn.o_proj.weight"
KEYS = ("--api-key", "user", "--admin-api-key", "admin")


@pytest.fixture(scope="module")
def other(checkpoint, tmp_path_factory):
    """A server with keys, and one value of one tensor changed."""
    folder = shutil.copytree(checkpoint("v3"), tmp_path_factory.mktemp("other") / "model")
    tensors = tensors_of(folder)
    tensors[CHANGED][3, 5] += 0.5
    save_file(tensors, folder / "model.safetensors")
    with running_server(folder, *DETERMINISTIC, *KEYS) as server:
        yield server


def test_equal_servers_exit_with_0(command, server, tmp_path):
    plot = tmp_path / "errors.svg"
    status, output = command("locate", server.url, server.url, "--prompt", "Hello", "--plot", plot)
    assert status == 0 and "Nothing differs in 64 operations" in output
    assert plot.read_text().startswith("<svg")


@pytest.mark.slow
def test_a_changed_value_exits_with_1_and_is_named(command, server, other):
    status, output = command("locate", server.url, other.url, *KEYS)
    assert status == 1 and "token 0 (id 1), layer 1, model.layers.1.self_attn.o_proj\n" in output
    assert "1 of its 96 values" in output and f"Its weights differ: {CHANGED}." in output


@pytest.mark.slow
def test_both_routes_need_the_admins_key(command, server, other):
    status, output = command("locate", server.url, other.url, *KEYS[:2], "--max-tokens", 2)
    assert status == 2 and "401: send the admin API key" in output
    headers = {"Authorization": "Bearer user"}
    reply = httpx.post(f"{other.url}/hash_weights", json={"names": [CHANGED]}, headers=headers)
    assert reply.status_code == 401


def test_it_traces_the_prompt_and_the_answer_of_a_transcripts_line(command, server, tmp_path):
    settings = {"max_new_tokens": 3, "ignore_eos": True, "n": 2}
    rows = [{"input_ids": [5] * length, "sampling_params": settings} for length in (2, 6)]
    path = tmp_path / "answers.jsonl"
    command("run", write_rows(tmp_path / "rows.jsonl", rows), "-o", path, "--url", server.url)
    locate = ("locate", server.url, server.url, "--transcript", path)
    for options, status, message in [
        ((), 0, "on 5 tokens"),
        (("--line", 3, "--sample", 1), 0, "on 9 tokens"),
        (("--line", 3, "--max-tokens", 4), 0, "on 4 tokens"),
        (("--line", 1), 2, "no request on line 1"),
        (("--sample", 2), 2, "no sample 2"),
        (("--plot", path), 2, "must end in .svg"),
    ]:
        found, output = command(*locate, *options)
        assert found == status and message in output


def test_what_cannot_be_traced_is_refused(command, server):
    for options, message in [
        (("--prompt", "a" * 9000), "may have 8192 tokens"),
        (("--prompt", "a" * 6000), "1 to 5120 tokens"),
        (("--line", 2), "need --transcript"),
    ]:
        status, output = command("locate", server.url, server.url, *options)
        assert status == 2 and message in output
    short = {"name": "x", "layer": None, "width": 0, "weights": [], "hashes": "AA=="}
    for reply in ((404, {}), (200, {"operations": 3}), (200, {"operations": [short]})):
        with stub_server(lambda *_, reply=reply: reply) as url:
            status, output = command("locate", url, server.url)
        assert status == 2 and "cannot be traced" in output
    for body in ({}, {"input_ids": [True]}, {"input_ids": [2] * 8193}, {"input_ids": [2], "x": 1}):
        assert httpx.post(f"{server.url}/trace", json=body).status_code == 400


@pytest.mark.slow
def test_it_shows_the_error_by_layer_against_transformers(command, server, checkpoint, tmp_path):
    status, output = command("locate", server.url, f"transformers:{checkpoint('v3')}")
    assert status == 1 and "none in B" in output and "\nlayer 2 " in output
    # V4.1 would not do here, since importing the trainer patch teaches it to transformers.
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of"}')
    status, output = command("locate", server.url, f"transformers:{tmp_path}")
    assert status == 2 and "transformers cannot load" in output
