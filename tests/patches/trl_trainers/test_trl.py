"""TRL's trainers on an engine in this process, and on a server."""

import subprocess
import sys

import pytest
import torch

from deepseek_det.errors import RequestError, StartupError
from tests.helpers import ROOT, child_environment, running_server, same_bits
from tests.helpers import small_engine as start_engine

from ..test_scripts import run

trl = pytest.importorskip("trl")
peft = pytest.importorskip("peft")

from deepseek_det_patches.trl import samplers, trainers  # noqa: E402

from .trl_run import logged, make_trainer  # noqa: E402

DETERMINISTIC = "--enable-deterministic-inference"


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("v3", num_hidden_layers=2)


@pytest.fixture(scope="module")
def engine(folder):
    with start_engine(folder) as engine:
        yield engine


def trained(*arguments, **settings):
    trainer = make_trainer(*arguments, **settings)
    trainer.train()
    return trainer


def have_equal_weights(first, second):
    return all(map(same_bits, first.model.parameters(), second.model.parameters()))


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_the_gap_is_0_the_reference_is_patched_and_the_weights_move(folder, engine, tmp_path, kind):
    trainer = trained(folder, engine, tmp_path, kind, beta=0.1, repetition_penalty=1.2, top_k=50)
    assert logged(trainer, "sampling/gap") == [0, 0, 0]
    first_kl, *later = logged(trainer, "kl")
    assert first_kl == 0 and all(later)
    assert all(logged(trainer, "reward_std")) and all(logged(trainer, "grad_norm"))
    assert engine.get_server_info()["weight_version"] == "step-3"


@pytest.mark.slow
def test_a_seed_fixes_the_weights_in_process_and_by_url(folder, engine, tmp_path, monkeypatch):
    monkeypatch.setattr(samplers, "BUCKET_BYTES", 2**18)
    first = trained(folder, engine, tmp_path, max_steps=2)
    with running_server(folder, DETERMINISTIC, "--api-key", "key") as server:
        second = trained(folder, server.url, tmp_path, max_steps=2, options={"api_key": "key"})
    assert have_equal_weights(first, second)
    assert not have_equal_weights(first, trained(folder, engine, tmp_path, max_steps=2, seed=1))


@pytest.mark.slow
def test_lora_with_reused_rollouts_and_evaluation_has_no_gap(folder, engine, tmp_path):
    options = {
        "peft_config": peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    }
    settings = {"num_iterations": 2, "eval_strategy": "steps", "eval_steps": 1, "beta": 0.1}
    trainer = trained(folder, engine, tmp_path, options=options, learning_rate=0.01, **settings)
    assert logged(trainer, "sampling/gap") == [0, 0]  # the second step has no new rollouts
    assert logged(trainer, "eval_sampling/gap") == [0, 0, 0]
    assert [kl > 0 for kl in logged(trainer, "kl")] == [False, True, True]


def test_a_tied_model_and_a_balancing_loss_work(checkpoint, tmp_path):
    folder = checkpoint("qwen3-moe", num_hidden_layers=1, tie_word_embeddings=True)
    with start_engine(folder) as engine:
        trainer = trained(folder, engine, tmp_path, max_steps=2, router_aux_loss_coef=0.01)
    assert logged(trainer, "sampling/gap") == [0, 0] and all(logged(trainer, "aux_loss"))


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_stale_weights_stop_the_run(folder, engine, tmp_path, monkeypatch, kind):
    engine.update_weights_from_disk(folder)
    monkeypatch.setattr(samplers.LocalSampler, "update", lambda *arguments: None)
    trainer = make_trainer(folder, engine, tmp_path, kind)
    with pytest.raises(RuntimeError, match="(?s)log-probs differ.* The first is at.*engine as A"):
        trainer.train()
    assert trainer.state.global_step == 1


def test_a_loss_that_goes_round_the_patch_stops_the_run(folder, engine, tmp_path, monkeypatch):
    monkeypatch.delattr(trainers._EngineTrainer, "_get_per_token_logps_and_entropies")
    with pytest.raises(StartupError, match="did not compute lm_head"):
        trained(folder, engine, tmp_path)
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", lambda *arguments: torch.zeros(()))
    with pytest.raises(RuntimeError, match="went round the patch"):
        trained(folder, engine, tmp_path)


def test_what_would_leave_a_gap_is_refused(checkpoint, folder, engine, tmp_path):
    with pytest.raises(StartupError, match="use_vllm"):
        make_trainer(folder, engine, tmp_path, use_vllm=True)
    with pytest.raises(StartupError, match="the engine's model is"):
        make_trainer(checkpoint("llama"), engine, tmp_path)
    with pytest.raises(RequestError, match="unknown key 'num_beams'"):
        trained(folder, engine, tmp_path, generation_kwargs={"num_beams": 2})
    with (
        start_engine(folder, enable_deterministic_inference=False) as normal,
        pytest.raises(StartupError, match=DETERMINISTIC),
    ):
        make_trainer(folder, normal, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["v3", "v4", "v41"])
def test_a_resumed_run_ends_with_the_same_weights(checkpoint, tmp_path, name):
    folder = checkpoint(name)
    with start_engine(folder) as engine:
        whole = trained(folder, engine, tmp_path, save_strategy="steps", save_steps=2)
        resumed = make_trainer(folder, engine, tmp_path / "again")
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert have_equal_weights(whole, resumed)


@pytest.mark.slow
def test_the_benchmark_finds_no_gap(folder):
    flags = ["--device", "cpu", "--steps", "2", "--batch", "8", "--new-tokens", "4"]
    command = [sys.executable, ROOT / "benchmark/bench_trl.py", folder, *flags]
    output = subprocess.check_output(command, env=child_environment(), text=True)
    assert output.count("gap 0,") == 2 and "x TRL's own" in output


@pytest.mark.slow
def test_the_example_learns_with_no_gap(monkeypatch, capsys):
    run("examples/trl_grpo.py", monkeypatch, "--device", "cpu")
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if ", gap " in line]
    rewards = [float(line[3].rstrip(",")) for line in lines]
    assert {line[-1] for line in lines} == {"0"}
    assert torch.tensor(rewards[-3:]).mean() > torch.tensor(rewards[:3]).mean() + 0.2
