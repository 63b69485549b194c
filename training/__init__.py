"""The training loop and its set-up, without Ray."""
