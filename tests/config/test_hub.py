"""Hub models, through the hub's own client and a cache that is made here, offline."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from deepseek_det.client.weights_digest import weights_digest
from deepseek_det.config.files import model_folder, resolve_revision
from deepseek_det.errors import StartupError
from tests.helpers import small_engine

OLD = "a" * 40
NEW = "b" * 40
REQUEST = {"prompt": "Hello", "sampling_params": {"temperature": 0, "max_new_tokens": 8}}


def served_digest(engine):
    return engine._run(engine._client.weights.digest())


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """publish(name, commit, folder) caches a commit of a repository, and points `main` at it."""
    cache = tmp_path / "hub"
    for name, value in (("HF_HUB_CACHE", str(cache)), ("HF_HUB_OFFLINE", True)):
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))

    def add(name, commit, folder):
        repository = cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit, dirs_exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return repository

    return add


@pytest.fixture
def spoil_main(publish, tmp_path, monkeypatch):
    """After the next look-up of a repository, its `main` moves to a commit that cannot load."""
    spoiled = tmp_path / "spoiled"
    spoiled.mkdir()
    download = huggingface_hub.snapshot_download

    def download_and_move(name, **options):
        found = download(name, **options)
        publish(name, NEW, spoiled)
        return found

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_and_move)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_everything_comes_from_one_commit_while_main_moves(checkpoint, publish, spoil_main, ranks):
    folder = checkpoint("llama")
    for name in ("org/served", "org/draft"):
        publish(name, OLD, folder)
    with small_engine(folder) as engine:
        expected = engine.generate(**REQUEST)["text"]
    drafting = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "org/draft"}
    with small_engine("org/served", tp_size=ranks, **drafting) as engine:
        assert engine.generate(**REQUEST)["text"] == expected
        info = engine.get_server_info()
        assert info["revision"] == info["speculative_draft_model_revision"] == OLD
        assert served_digest(engine) == weights_digest(folder)


def test_an_update_and_its_digest_come_from_one_commit(checkpoint, publish):
    folder = checkpoint("llama")
    publish("org/next", OLD, folder)
    with small_engine(folder, load_format="dummy") as engine:
        engine.update_weights_from_disk("org/next")
        publish("org/next", NEW, checkpoint("qwen2"))
        assert served_digest(engine) == weights_digest(folder)


def test_an_offline_cache_may_lack_files_that_are_not_read(checkpoint, publish):
    trees = pytest.importorskip("huggingface_hub._tree_cache", reason="the client keeps no listing")
    repository = publish("org/model", OLD, checkpoint("llama"))

    def list_files(*names):
        entries = {name: trees.TreeCacheEntry(size=1, blob_id=NEW) for name in names}
        trees.write_tree_cache(str(repository), OLD, entries)

    list_files("config.json", "inference/config.json", "trainer_state.json", "model.safetensors")
    assert resolve_revision("org/model") == OLD
    for revision in (None, OLD):
        assert model_folder("org/model", revision, weights=True).name == OLD

    list_files("config.json", "generation_config.json")
    for revision in (None, OLD):
        with pytest.raises(StartupError, match="the hub did not provide it"):
            model_folder("org/model", revision)
