"""Generating rollouts: captions are sampled, scored by the environment and converted to advantages."""
