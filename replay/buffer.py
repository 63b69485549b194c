"""Recent generated captions, from which reward models train. The generator never replays them."""

import numpy as np


class ReplayBuffer:
    """The latest `capacity` images, each with `caption_count` captions in the scoring vocabulary."""

    def __init__(self, capacity: int, caption_count: int, max_length: int) -> None:
        self.capacity = capacity
        self.images = np.zeros(0, np.int64)
        self.tokens = np.zeros((0, caption_count, max_length), np.int32)

    def append(self, images: np.ndarray, tokens: np.ndarray) -> None:
        self.images = np.concatenate([self.images, images])[-self.capacity :]
        self.tokens = np.concatenate([self.tokens, tokens.astype(np.int32)])[-self.capacity :]

    def sample_batch(self, batch_size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        indices = rng.choice(len(self.images), batch_size, replace=batch_size > len(self.images))
        return self.images[indices], self.tokens[indices].astype(np.int64)
