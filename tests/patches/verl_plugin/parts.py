"""Checks of the plug-in's classes on verl's own, without Ray: python -m ...parts MODEL"""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from verl.trainer.config import CheckpointConfig
from verl.utils.tensordict_utils import get_tensordict
from verl.workers.config import (
    CheckpointEngineConfig,
    FSDPEngineConfig,
    FSDPOptimizerConfig,
    HFModelConfig,
    RolloutConfig,
)
from verl.workers.engine import EngineRegistry

from deepseek_det.errors import RequestError, StartupError
from deepseek_det_patches.verl_plugin import rollout as rollouts
from deepseek_det_patches.verl_plugin.server import EngineServer
from deepseek_det_patches.verl_plugin.settings import check_rollout, engine_flags
from tests.helpers import assert_same_bits, same_bits

PROMPTS = [5, 6, 7], [8, 9, 10, 11, 12]
TEMPERATURE = 0.7


def training_engine(model, strategy="fsdp2"):
    engine = EngineRegistry.new(
        "language_model",
        strategy,
        model_config=model,
        engine_config=FSDPEngineConfig(strategy=strategy),
        optimizer_config=FSDPOptimizerConfig(lr=0.01, total_training_steps=1),
        checkpoint_config=CheckpointConfig(),
    )
    engine.initialize()
    return engine


def jagged(rows):
    return torch.nested.as_nested_tensor([*map(torch.tensor, rows)], layout=torch.jagged)


def rescore(trainer, answers, loss_function=None):
    rows = [prompt + answer.token_ids for prompt, answer in zip(PROMPTS, answers, strict=True)]
    tensors = {
        "input_ids": jagged(rows),
        "position_ids": jagged([list(range(len(row))) for row in rows]),
    }
    batch = get_tensordict(tensors, {"temperature": TEMPERATURE})
    with torch.set_grad_enabled(loss_function is not None):
        loss, output = trainer.forward_step(batch, loss_function, loss_function is None)
    found = zip(output["model_output"]["log_probs"].unbind(), PROMPTS, strict=True)
    return loss, torch.cat([row[len(prompt) - 1 : -1] for row, prompt in found])


def ask(server, prompt, tokens=4):
    params = {"temperature": TEMPERATURE, "logprobs": True, "max_tokens": tokens}
    return server.generate("id", prompt, params, image_data=None)


async def sample(server):
    answers = await asyncio.gather(*(ask(server, prompt) for prompt in PROMPTS))
    return answers, torch.tensor([value for answer in answers for value in answer.log_probs])


class Handle:
    """Calls the server as Ray's handle would."""

    def __init__(self, server):
        self.server = server
        self.load_bucket = SimpleNamespace(remote=self._load_bucket)
        self._thread = ThreadPoolExecutor(1)

    def _load_bucket(self, *arguments):
        future = self._thread.submit(asyncio.run, self.server.load_bucket(*arguments))
        return SimpleNamespace(future=lambda: future)

    def __getattr__(self, name):
        return SimpleNamespace(remote=getattr(self.server, name))


def sum_loss(model_output, **others):
    return model_output["log_probs"].values().sum(), {}


async def check(folder):
    model = HFModelConfig(
        path=folder, external_lib="deepseek_det_patches.verl_plugin.training", lora_rank=4
    )
    rollout = RolloutConfig(
        name="deepseek_det",
        tensor_model_parallel_size=1,
        ignore_eos=True,
        checkpoint_engine=CheckpointEngineConfig(update_weights_bucket_megabytes=0),  # one tensor
    )
    with pytest.raises(StartupError, match="strategy=fsdp2"):
        training_engine(model, "fsdp")
    with pytest.raises(StartupError, match="quantize_like"):
        check_rollout(RolloutConfig(name="deepseek_det", quantization="fp8"))
    trainer = training_engine(model)
    server = EngineServer(rollout, engine_flags(rollout, model, 0) | {"max_total_tokens": 4096})
    sender = rollouts.EngineRollout(rollout, model, None)
    sender._server = Handle(server)
    answers, sampled = await sample(server)
    loss, trained = rescore(trainer, answers, sum_loss)
    assert_same_bits(trained, sampled)
    loss.backward()
    trainer.optimizer_step()
    assert not same_bits(rescore(trainer, answers)[1], sampled)

    # The calls of verl's asynchronous trainer, between two steps.
    long = asyncio.create_task(ask(server, PROMPTS[0], 4000))
    await asyncio.sleep(0.5)
    await server.abort_all_requests(reject_request=True)
    cut = await long
    assert cut.stop_reason == "aborted" and len(cut.token_ids) == len(cut.log_probs) < 4000
    turned_away = await ask(server, PROMPTS[0])
    assert turned_away.stop_reason == "aborted" and not turned_away.token_ids
    await server.abort_all_requests()
    await server.sleep()
    waiting = asyncio.create_task(sample(server))
    await server.wake_up(["weights"])
    weights, _ = trainer.get_per_tensor_param()
    await sender.update_weights(weights, 1)
    await server.wake_up(["kv_cache"])
    assert not waiting.done()
    await server.resume_generation()
    answers, sampled = await waiting
    assert [answer.extra_fields["global_steps"] for answer in answers] == [1, 1]
    assert_same_bits(rescore(trainer, answers)[1], sampled)

    weights, _ = trainer.get_per_tensor_param()
    with pytest.raises(RequestError, match="the weight update lacks"):
        await sender.update_weights(list(weights)[:5], 2)
    other = trainer._patch.fingerprint_parts | {"dtype": "float16"}
    with pytest.raises(StartupError, match="the engine's dtype is"):
        await sender.update_weights(replace(weights, fingerprint_parts=other), 3)


if __name__ == "__main__":
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    asyncio.run(check(sys.argv[1]))
    torch.distributed.destroy_process_group()
