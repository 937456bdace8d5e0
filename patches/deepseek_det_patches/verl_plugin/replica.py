"""Starts an engine on the cards that verl gives a replica."""

import asyncio
import logging
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutReplica

from .server import EngineServer, server_name
from .settings import check_rollout, engine_flags, refuse

logger = logging.getLogger(__name__)

# Ray queues the calls beyond this limit, and a control must never queue behind paused requests.
MOST_CALLS = 10**6


def _place(worker: Any) -> tuple[str, list[str]]:
    """Return a worker's machine and its cards. This runs in the worker."""
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()[get_platform().ray_resource_name()]


class EngineReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        check_rollout(self.config)
        refuse(
            {
                "a reward or teacher model needs another backend": (
                    self.is_reward_model or self.is_teacher_model
                ),
                "a replica must fit one machine; lower tensor_model_parallel_size": self.nnodes > 1,
            }
        )
        places = await asyncio.gather(
            *(worker.__ray_call__.remote(_place) for worker in self.workers)
        )
        platform = get_platform()
        # The workers hold the cards in Ray's accounts, so the server is given them by name.
        variables = dict.fromkeys(platform.ray_noset_envvars(), "1") | platform.rollout_env_vars()
        cards = [card for _, own in places for card in own]
        variables[platform.visible_devices_envvar()] = ",".join(cards)
        model = omega_conf_to_dataclass(self.model_config)
        flags = engine_flags(self.config, model, self.replica_rank)
        name = server_name(self.replica_rank)
        actor = ray.remote(EngineServer).options(
            name=name,
            scheduling_strategy=NodeAffinitySchedulingStrategy(places[0][0], soft=False),
            runtime_env={"env_vars": variables},
            max_concurrency=MOST_CALLS,
        )
        server = actor.remote(self.config, flags)
        await server.server_info.remote()  # which raises if the engine did not start
        self.servers = [server]
        self._server_handle = server
        self._server_address = name  # verl's router needs a name, and there is no HTTP server

    async def start_profile(self, **options: Any) -> None:
        logger.warning("verl's profiler does not reach into the engine; only the trainer is traced")

    async def stop_profile(self) -> None:
        """Do nothing, as `start_profile` started nothing."""
