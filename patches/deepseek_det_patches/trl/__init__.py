"""TRL's GRPO and RLOO, with rollouts from a deterministic engine and a gap of exactly 0."""

from .trainers import GRPOTrainer, RLOOTrainer

__all__ = ["GRPOTrainer", "RLOOTrainer"]
