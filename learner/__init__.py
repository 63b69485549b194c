"""Losses, objectives and the update step."""
