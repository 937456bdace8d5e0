"""The real verl, with Ray, trains with this package installed as a plug-in."""

import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path
from statistics import mean

import pytest
import torch

from deepseek_det_patches import dequantize_checkpoint, patch_model
from tests.helpers import ROOT, assert_same_bits, child_environment, python_with, small_engine

from ..trainers import load, rescored, sample, sampled

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

HERE = Path(__file__).parent
STEPS = 3
# The run has no network but its own loopback, and all of Ray's processes end with it.
ISOLATED = ["unshare", "-rnpf", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; exit', "sh"]
RECIPE = "+plugin=deepseek_det"
SMALL = f"""
    algorithm.adv_estimator=grpo
    data.train_batch_size=4 data.max_prompt_length=64 data.max_response_length=10
    data.dataloader_num_workers=0
    actor_rollout_ref.actor.optim.lr=1e-2
    actor_rollout_ref.actor.ppo_mini_batch_size=4
    actor_rollout_ref.actor.use_dynamic_bsz=True
    actor_rollout_ref.actor.entropy_coeff=0.01
    actor_rollout_ref.rollout.n=4
    actor_rollout_ref.rollout.temperature=0.7
    actor_rollout_ref.rollout.agent.num_workers=1
    +actor_rollout_ref.rollout.engine_kwargs.deepseek_det.max_total_tokens=8192
    reward.num_workers=1 reward.custom_reward_function.path={HERE / "task.py"}
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.logger=[file] trainer.val_before_train=False trainer.total_training_steps={STEPS}
    ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.address=local
    +ray_kwargs.ray_init.object_store_memory={2**28}
"""
APART = """
    trainer.v1.trainer_mode=separate_async
    trainer.v1.separate_async.parameter_sync_step=1 trainer.v1.separate_async.num_warmup_batches=0
    actor_rollout_ref.rollout.nnodes=1 actor_rollout_ref.rollout.n_gpus_per_node=2
    actor_rollout_ref.rollout.checkpoint_engine.backend=cpu_nccl
    actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=1
    actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=tests.patches.verl_plugin.cpu_nccl
"""
MODELS = {
    "v3": {"num_hidden_layers": 2},
    "v3-fp8": {
        "hidden_size": 256,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 2,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
    },
    "v4-fp4": {"max_position_embeddings": 1024},
}
GAP = "training/rollout_probs_diff_max"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """verl pins an older transformers, so it gets an environment of its own, or VERL_PYTHON's."""
    if "VERL_PYTHON" in os.environ:
        return os.environ["VERL_PYTHON"]
    installs = ["verl==0.9.1", "TransferQueue", "cachetools"], ["--no-deps", ROOT]
    return python_with(tmp_path_factory.mktemp("verl"), *installs, borrowing=True)


def environment(folder, device="cpu"):
    variables = child_environment() | {
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
        "VERL_LOGGING_LEVEL": "WARN",  # verl 0.9.1 fails in a log line if hybrid_engine is off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_worker_niceness": "0",  # or a busy machine starves the run
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HOME": str(folder),  # for what Ray and datasets keep
    }
    if device == "cpu":
        variables["VERL_PLATFORM"] = "cpu"
        variables["VERL_USE_EXTERNAL_MODULES"] = "tests.patches.verl_plugin.cpu_platform"
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables


def train(python, folder, model, ranks, *overrides, separate_cards=0, device="cpu"):
    """Return each step's metrics."""
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("network namespaces are not allowed here")
    rows = [
        {
            "prompt": [{"role": "user", "content": f"What is {number} + {3**number}?"}],
            "data_source": "sums",
            "reward_model": {"ground_truth": str(number + 3**number)},
        }
        for number in range(8)
    ]
    data = folder / "prompts.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    command = [python, "-m", "tests.patches.verl_plugin.run", RECIPE, *SMALL.split()]
    command += [f"data.train_files={data}", f"data.val_files={data}"]
    command += [f"actor_rollout_ref.model.path={model}", f"trainer.n_gpus_per_node={ranks}"]
    command += [f"+ray_kwargs.ray_init.num_gpus={ranks + separate_cards}", *overrides]
    log = folder / "log"
    variables = environment(folder, device)
    with log.open("w") as output:
        result = subprocess.run(
            [*ISOLATED, *command], cwd=folder, env=variables, stdout=output, stderr=output
        )
    assert result.returncode == 0, log.read_text()[-6000:]
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["data"] for line in lines]


def column(steps, name):
    return [step[name] for step in steps if name in step]


def two_turns(folder):
    agents = folder / "agents.yaml"
    agents.write_text("- {name: two_turns, _target_: tests.patches.verl_plugin.task.TwoTurns}")
    return [
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path={agents}",
        "actor_rollout_ref.rollout.agent.default_agent_loop=two_turns",
    ]


def records(folder, kind):
    lines = (line for file in folder.glob(f"{kind}-*") for line in file.read_text().splitlines())
    return list(map(json.loads, lines))


def trained_as_served(published, folder):
    """Return the trainer's checkpoint, and the keys that have it quantized like the served one."""
    if "quantization_config" not in json.loads((published / "config.json").read_text()):
        return published, []
    masters = dequantize_checkpoint(published, folder / "masters")
    return masters, [f"+actor_rollout_ref.model.override_config.quantize_like={published}"]


@pytest.mark.parametrize("name", MODELS)
def test_grpo_with_rollouts_of_two_turns_has_no_gap(python, checkpoint, tmp_path, name, device):
    """A CPU has two ranks, and a GPU one, since NCCL refuses two on a card."""
    published = checkpoint(name, **MODELS[name])
    for file in published.glob("tokenizer*.json"):  # verl looks for DeepSeek's own last token
        file.write_text(file.read_text().replace("<eos>", "<｜end▁of▁sentence｜>"))
    model, quantized = trained_as_served(published, tmp_path)
    ranks = 2 if device == "cpu" else 1
    steps = train(
        python,
        tmp_path,
        model,
        ranks,
        *quantized,
        f"actor_rollout_ref.rollout.tensor_model_parallel_size={ranks}",
        "actor_rollout_ref.rollout.max_num_seqs=16",
        "actor_rollout_ref.rollout.max_num_batched_tokens=256",
        "actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=1",
        "data.max_prompt_length=128",  # V4's special tokens are spelt out in bytes here
        *two_turns(tmp_path),
        device=device,
    )
    assert column(steps, GAP) == [0] * STEPS
    assert all(column(steps, "actor/grad_norm"))


def test_the_asynchronous_trainer_has_a_gap_only_where_older_weights_drew(
    python, checkpoint, tmp_path
):
    """It has two replicas and a reference. Long answers make steps end in the middle of some."""
    steps = train(
        python,
        tmp_path,
        checkpoint("llama"),
        2,
        "trainer.v1.trainer_mode=colocate_async",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
        "actor_rollout_ref.rollout.max_num_seqs=3",
        "actor_rollout_ref.actor.optim.lr=1e-3",
        "actor_rollout_ref.actor.use_kl_loss=True",
        "data.max_response_length=150",
        "trainer.save_freq=3",
        "trainer.test_freq=3",
        "+actor_rollout_ref.rollout.agent.agent_loop_manager_class="
        "tests.patches.verl_plugin.recording.Manager",
        *two_turns(tmp_path),
    )
    assert [loss > 0 for loss in column(steps, "actor/kl_loss")] == [False, True, True]
    drawers = defaultdict(set)
    for token in records(tmp_path, "drawn"):
        drawers[*token["tokens"], token["sampled"]].add(token["weights"])
    current = []
    stale = []
    for token in records(tmp_path, "scored"):
        weights = drawers[*token["tokens"], token["sampled"]]
        assert weights
        (current if token["weights"] in weights else stale).append(token)
    assert all(token["trained"] == token["sampled"] for token in current)
    assert max(token["weights"] for token in current) > 0
    assert any(token["trained"] != token["sampled"] for token in stale)
    has_stale = [step in {token["weights"] for token in stale} for step in range(STEPS)]
    assert [gap > 0 for gap in column(steps, GAP)] == has_stale


@pytest.mark.parametrize(
    ("name", "ranks", "tp_size", "is_hybrid"), [("v41-fp4", 2, 2, False), ("llama", 1, 1, True)]
)
def test_rollouts_on_separate_cards_have_no_gap(
    python, checkpoint, tmp_path, name, ranks, tp_size, is_hybrid
):
    """Without a batch of prompts ahead, the current weights draw every token."""
    model, quantized = trained_as_served(checkpoint(name), tmp_path)
    steps = train(
        python,
        tmp_path,
        model,
        ranks,
        *APART.split(),
        *quantized,
        f"actor_rollout_ref.rollout.tensor_model_parallel_size={tp_size}",
        f"actor_rollout_ref.hybrid_engine={is_hybrid}",
        f"trainer.save_freq={STEPS}",
        "actor_rollout_ref.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]",
        separate_cards=2,
    )
    assert column(steps, GAP) == [0] * STEPS
    assert all(column(steps, "actor/grad_norm"))
    (saved,) = tmp_path.glob("checkpoints/**/huggingface")
    with small_engine(saved) as engine:
        rollouts = sample(engine)
    trained = load(saved, torch.bfloat16)
    patch_model(trained)
    assert_same_bits(rescored(trained, rollouts), sampled(rollouts))


def test_smollm2_learns_to_answer_in_digits(python, smollm, tmp_path):
    steps = train(
        python,
        tmp_path,
        smollm,
        1,
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
        "actor_rollout_ref.rollout.temperature=1",
        "actor_rollout_ref.rollout.n=8",
        "actor_rollout_ref.actor.optim.lr=2e-5",
        "actor_rollout_ref.actor.entropy_coeff=0",
        "trainer.total_training_steps=8",
    )
    rewards = column(steps, "critic/score/mean")
    assert column(steps, GAP) == [0] * 8
    assert mean(rewards[-2:]) > mean(rewards[:2]) + 0.1


def test_the_plugins_classes_abort_sleep_and_update_with_lora(python, checkpoint, tmp_path):
    command = [python, "-m", "tests.patches.verl_plugin.parts", checkpoint("llama")]
    result = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_plugin_that_does_not_load_says_so(python):
    code = "import sys; sys.modules['verl.workers.rollout.replica'] = None; import verl"
    result = subprocess.run([python, "-c", code], env=child_environment(), capture_output=True)
    assert b"The verl plug-in did not load" in result.stderr
