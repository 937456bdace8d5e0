"""A reward that a random model can learn, and an agent that takes two turns."""

from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput

import tests.patches.verl_plugin.recording  # noqa: F401, which must be in the agents' process

TOOL_OUTPUT = [40, 41, 42]
FIRST_TURN_TOKENS = 3


def compute_score(solution_str, **others):
    return sum(map(str.isdigit, solution_str)) / max(len(solution_str), 1)


class TwoTurns(AgentLoopBase):
    async def run(self, sampling_params, **row):
        prompt = await self.ct_build_initial_tokens(list(row["raw_prompt"]))
        request_id = uuid4().hex
        first = await self.server_manager.generate(
            request_id,
            prompt_ids=prompt,
            sampling_params=sampling_params | {"max_tokens": FIRST_TURN_TOKENS},
        )
        so_far = first.token_ids + TOOL_OUTPUT
        second = await self.server_manager.generate(
            request_id,
            prompt_ids=prompt + so_far,
            sampling_params=sampling_params
            | {"max_tokens": self.rollout_config.response_length - len(so_far)},
        )
        unscored = [0] * len(TOOL_OUTPUT)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=so_far + second.token_ids,
            response_mask=[1] * len(first.token_ids) + unscored + [1] * len(second.token_ids),
            response_logprobs=first.log_probs + unscored + second.log_probs,
            num_turns=4,
            metrics={},
            extra_fields=second.extra_fields,
        )
