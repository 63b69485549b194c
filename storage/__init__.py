"""Runs, checkpoints and models on disk."""
