"""Preparation and memory-mapped storage of captions and image features."""
