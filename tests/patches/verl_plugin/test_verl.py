"""The real verl, with Ray, trains on a CPU with this package installed as a plug-in."""

import json
import subprocess
from pathlib import Path

import pytest

from deepseek_det_patches import dequantize_checkpoint
from tests.helpers import ROOT, child_environment, python_with

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

HERE = Path(__file__).parent
STEPS = 3
# The run has no network but its own loopback, and all of Ray's processes end with it.
ISOLATED = ["unshare", "-rnpf", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-ec", 'ip link set lo up; "$@"', "sh"]
RECIPE = """
    actor_rollout_ref.rollout.name=deepseek_det
    actor_rollout_ref.model.external_lib=deepseek_det_patches.verl_plugin.training
    actor_rollout_ref.actor.strategy=fsdp2
"""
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


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """verl pins an older transformers, so it gets an environment of its own."""
    installs = ["verl==0.9.1", "TransferQueue", "cachetools"], ["--no-deps", ROOT]
    return python_with(tmp_path_factory.mktemp("verl"), *installs, borrowing=True)


def environment(folder):
    variables = child_environment() | {
        "VERL_PLATFORM": "cpu",
        "VERL_USE_EXTERNAL_MODULES": "tests.patches.verl_plugin.cpu_platform",
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "HOME": str(folder),  # for what Ray and datasets keep
    }
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables


def train(python, folder, model, ranks, *overrides):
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
    command = [python, "-m", "tests.patches.verl_plugin.run", *RECIPE.split(), *SMALL.split()]
    command += [f"data.train_files={data}", f"data.val_files={data}"]
    command += [f"actor_rollout_ref.model.path={model}", f"trainer.n_gpus_per_node={ranks}"]
    command += [f"+ray_kwargs.ray_init.num_gpus={ranks}", *overrides]
    log = folder / "log"
    with log.open("w") as output:
        result = subprocess.run(
            [*ISOLATED, *command], cwd=folder, env=environment(folder), stdout=output, stderr=output
        )
    assert result.returncode == 0, log.read_text()[-6000:]
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["data"] for line in lines]


def column(steps, name):
    return [step[name] for step in steps if name in step]


def test_grpo_on_two_ranks_with_fp8_rollouts_of_two_turns_has_no_gap(python, checkpoint, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 2}
    published = checkpoint("v3-fp8", kv_lora_rank=512, qk_rope_head_dim=64, **sizes)
    for file in published.glob("tokenizer*.json"):  # verl looks for DeepSeek's own last token
        file.write_text(file.read_text().replace("<eos>", "<｜end▁of▁sentence｜>"))
    agents = tmp_path / "agents.yaml"
    agents.write_text("- {name: two_turns, _target_: tests.patches.verl_plugin.task.TwoTurns}")
    steps = train(
        python,
        tmp_path,
        dequantize_checkpoint(published, tmp_path / "masters"),
        2,
        f"+actor_rollout_ref.model.override_config.quantize_like={published}",
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path={agents}",
        "actor_rollout_ref.rollout.agent.default_agent_loop=two_turns",
    )
    assert column(steps, "training/rollout_probs_diff_max") == [0] * STEPS
    assert all(column(steps, "actor/grad_norm"))


def test_the_asynchronous_trainer_runs_two_replicas_and_a_reference(python, checkpoint, tmp_path):
    """Later steps may train on rollouts of older weights, so only the first must have no gap."""
    steps = train(
        python,
        tmp_path,
        checkpoint("llama"),
        2,
        "trainer.v1.trainer_mode=colocate_async",
        "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
        "actor_rollout_ref.actor.use_kl_loss=True",
        "trainer.save_freq=3",
        "trainer.test_freq=3",
    )
    assert column(steps, "training/rollout_probs_diff_max")[0] == 0
    assert [loss > 0 for loss in column(steps, "actor/kl_loss")] == [False, True, True]


def test_the_plugins_classes_abort_sleep_and_update_with_lora(python, checkpoint, tmp_path):
    command = [python, "-m", "tests.patches.verl_plugin.parts", checkpoint("llama")]
    result = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_plugin_that_does_not_load_says_so(python):
    code = "import sys; sys.modules['verl.workers.rollout.replica'] = None; import verl"
    result = subprocess.run([python, "-c", code], env=child_environment(), capture_output=True)
    assert b"The verl plug-in did not load" in result.stderr
