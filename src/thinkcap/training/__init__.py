"""Rollouts under a budget, for reinforcement learning."""

from thinkcap.training.trl import rollout_func

__all__ = ["rollout_func"]
