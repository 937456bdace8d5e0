import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import running_server

from .calls import DETERMINISTIC, KEY, POISON, THINK_END, Api


@pytest.fixture(scope="package", autouse=True)
def offline():
    """A made-up model path must never send a server to the hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture(scope="package")
def model(checkpoint):
    """A small V3 with a `</think>` token, and with sampling defaults of its own."""
    folder = checkpoint("v3", num_hidden_layers=2)
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace(f"Ġw{THINK_END}", "</think>"))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.95}))
    return folder


@pytest.fixture(scope="package")
def server(model):
    flags = [
        "--enable-return-routed-experts",
        "--enable-metrics",
        "--reasoning-parser",
        "deepseek-r1",
        "--preferred-sampling-params",
        '{"sampling_seed": 42}',
    ]
    with running_server(model, DETERMINISTIC, "--served-model-name", "org/tiny", *flags) as server:
        yield server


@pytest.fixture
def api(server):
    api = Api(server)
    yield api
    api.wait_until_idle()
    assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def strict_server(model, tmp_path_factory):
    """It has a key, a small pool, a short queue and a template from a file,
    its streams are incremental, and one token's embedding is NaN.
    """
    folder = shutil.copytree(model, tmp_path_factory.mktemp("strict") / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].index_fill(
        0, torch.tensor(POISON), torch.nan
    )
    save_file(tensors, folder / "model.safetensors")
    (folder / "own.jinja").write_text(
        "{{ messages[0].content }}{{ '' if add_generation_prompt else '.' }}"
    )
    flags = ["--max-total-tokens", 4000, "--max-running-requests", 2, "--max-queued-requests", 1]
    flags += ["--incremental-streaming-output", "--enable-metrics"]
    with running_server(
        folder, DETERMINISTIC, "--api-key", KEY, "--chat-template", folder / "own.jinja", *flags
    ) as server:
        yield server


@pytest.fixture
def strict(strict_server):
    api = Api(strict_server, KEY)
    yield api
    api.wait_until_idle()
    assert "Traceback" not in strict_server.log
