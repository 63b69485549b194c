"""Bootstrap resampling of scores that are a function of summed per-image statistics."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np

RESAMPLE_COUNT = 1000
_BLOCK_ELEMENT_COUNT = 1 << 17  # a block of resampling weights of this size fits the CPU cache


class SufficientStatistics(NamedTuple):
    per_image: np.ndarray  # [images, K]
    compute_score: Callable[[np.ndarray], np.ndarray]  # [..., K] sums over any set of images -> [...]

    @classmethod
    def from_image_scores(cls, scores: np.ndarray) -> Self:
        """Return the statistics of the mean of `scores` [images]."""
        return cls(np.stack([scores, np.ones(len(scores))], 1), lambda sums: sums[..., 0] / sums[..., 1])

    def compute_corpus_score(self) -> float:
        return float(self.compute_score(self.per_image.sum(0)))


def resample_scores(statistics: Mapping[str, SufficientStatistics]) -> dict[str, np.ndarray]:
    """Return each score on RESAMPLE_COUNT resamples of the images, with replacement.

    The resamples depend only on the image count, so two systems scored on the same images are paired.
    """
    table = np.concatenate([value.per_image for value in statistics.values()], 1, dtype=float)
    image_count, rng = len(table), np.random.default_rng(0)
    block_size = max(1, _BLOCK_ELEMENT_COUNT // image_count)
    sums = np.empty((RESAMPLE_COUNT, table.shape[1]))
    for block in np.split(sums, range(block_size, RESAMPLE_COUNT, block_size)):
        resamples = rng.integers(image_count, size=(len(block), image_count))
        np.matmul(np.array([np.bincount(row, minlength=image_count) for row in resamples], float), table, out=block)
    columns = np.split(sums, np.cumsum([value.per_image.shape[1] for value in statistics.values()]), 1)
    return {name: value.compute_score(column) for (name, value), column in zip(statistics.items(), columns)}


def compute_interval(resampled: np.ndarray) -> tuple[float, float]:
    """Return the bounds of the central 95% of `resampled`."""
    sorted_values, tail_count = np.sort(resampled), len(resampled) // 40
    return float(sorted_values[tail_count]), float(sorted_values[-1 - tail_count])
