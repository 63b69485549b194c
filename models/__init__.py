"""Generators, reward models and decoding."""
