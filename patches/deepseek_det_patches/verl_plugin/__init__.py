"""Makes `deepseek_det` one of verl's rollout backends. verl imports this as a plug-in.

Every verl process does so, whatever its backend, so the classes are imported only when they are
used. `training` is the other half, which a run names as its `external_lib`.
"""

import logging

NAME = "deepseek_det"


def _replica_class() -> type:
    from .replica import EngineReplica

    return EngineReplica


def _register() -> None:
    from verl.workers.rollout.base import _ROLLOUT_REGISTRY
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    _ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.rollout.EngineRollout"
    RolloutReplicaRegistry.register(NAME, _replica_class)


try:
    _register()
except Exception:  # verl would drop it, with no more than a debug message
    logging.getLogger(__name__).exception("The verl plug-in did not load; it needs verl 0.9")
    raise
