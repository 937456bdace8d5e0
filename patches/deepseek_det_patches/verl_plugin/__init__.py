"""Makes `deepseek_det` one of verl's rollout backends. verl imports this as a plug-in.

Every verl process does so, whatever its backend, so the classes are imported only when they are
used. `training` is the other half. A run chooses both with `+plugin=deepseek_det`.
"""

import logging

NAME = "deepseek_det"
KEYS = {
    "actor_rollout_ref": {
        "rollout": {"name": NAME},
        "actor": {"strategy": "fsdp2"},
        "model": {"external_lib": f"{__name__}.training"},
    }
}


def _replica_class() -> type:
    from .replica import EngineReplica

    return EngineReplica


def _register() -> None:
    from hydra.core.config_store import ConfigStore
    from verl.workers.rollout.base import _ROLLOUT_REGISTRY
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    _ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.rollout.EngineRollout"
    RolloutReplicaRegistry.register(NAME, _replica_class)
    ConfigStore.instance().store(NAME, KEYS, group="plugin", package="_global_")


try:
    _register()
except Exception:  # verl would drop it, with no more than a debug message
    logging.getLogger(__name__).exception("The verl plug-in did not load; it needs verl 0.9")
    raise
