"""Captioning as a Gymnasium environment, and the reward terms. Importing this package registers the environment."""

import gymnasium

gymnasium.register(
    "duelcap/Caption-v0",
    entry_point=f"{__name__}.single:CaptionEnv",
    vector_entry_point=f"{__name__}.vector:CaptionVectorEnv",
)
