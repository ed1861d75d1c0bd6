"""Rollouts of any looped model: the running mean, truncated gradients and recomputation."""
