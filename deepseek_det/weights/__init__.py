"""Checkpoints: where each tensor goes, which shard a rank takes, and copying it there."""
