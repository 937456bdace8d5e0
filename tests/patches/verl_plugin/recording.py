"""Records each token twice, in files in HOME: as it is drawn, and as the trainer scores it.

verl reports only a step's largest gap, and the range of weights that drew a trajectory.
"""

import json
import os
from pathlib import Path

import transfer_queue
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.workers.rollout.llm_server import LLMServerClient

Manager = AgentLoopManagerTQ  # naming it makes the trainer's process import this module
FIELDS = ["prompts", "responses", "response_mask", "rollout_log_probs", "old_log_probs"]

_generate = LLMServerClient.generate
_compute_old_log_prob = PPOTrainer._compute_old_log_prob


def record(kind, **values):
    with (Path.home() / f"{kind}-{os.getpid()}.jsonl").open("a") as file:
        print(json.dumps(values), file=file)


async def generate(self, request_id, *, prompt_ids, **options):
    output = await _generate(self, request_id, prompt_ids=prompt_ids, **options)
    tokens = list(prompt_ids)
    for token, logprob in zip(output.token_ids, output.log_probs or [], strict=False):
        tokens.append(token)
        record("drawn", tokens=tokens, sampled=logprob, weights=output.extra_fields["global_steps"])
    return output


def compute_old_log_prob(self, batch, metrics):
    batch = _compute_old_log_prob(self, batch, metrics)
    data = transfer_queue.kv_batch_get(batch.keys, batch.partition_id, FIELDS)
    columns = ([row.tolist() for row in data[name].unbind()] for name in FIELDS)
    for tokens, *response in zip(*columns, strict=True):
        for token, counts, sampled, trained in zip(*response, strict=True):
            tokens.append(token)
            if counts:
                weights = self.global_steps - 1
                record("scored", tokens=tokens, sampled=sampled, trained=trained, weights=weights)
    return batch


LLMServerClient.generate = generate
PPOTrainer._compute_old_log_prob = compute_old_log_prob
