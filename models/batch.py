"""A batch of images as models receive it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..configs.schema import Recipe
from ..corpus.features import Features
from ..corpus.store import Corpus
from ..ops.device import move_to_device, pad_regions


class ImageBatch(NamedTuple):
    pooled: Tensor  # [B, D]
    regions: Tensor  # [B, N, D]
    counts: Tensor  # [B] valid regions
    boxes: Tensor  # [B, N, 4]
    guidance: Tensor  # [B, K, T] captions of similar training images; K may be 0
    grid: Tensor | None = None  # [B, G, D], for a generator that reads the grid as well as other regions

    @staticmethod
    def from_views(
        views: Mapping[str, Features], view: str, guidance: np.ndarray, device: torch.device
    ) -> "ImageBatch":
        features = views[view]
        regions, boxes = (pad_regions(part, features.counts, device) for part in (features.regions, features.boxes))
        grid = [views["grid"].regions] if len(views) > 1 else []
        parts = features.pooled, regions, features.counts, boxes, torch.from_numpy(guidance), *grid
        return ImageBatch(*(move_to_device(part, device) for part in parts))


class BatchLoader:
    """Reads batches from a corpus, and caches the last: an actor and a learner in one process both load it."""

    def __init__(self, corpus: Corpus, recipe: Recipe, device: torch.device) -> None:
        self.corpus, self.recipe, self.device = corpus, recipe, device
        self._cached: tuple[np.ndarray, ImageBatch] | None = None

    def load_images(self, ids: np.ndarray) -> ImageBatch:
        if self._cached is None or not np.array_equal(ids, self._cached[0]):
            settings = self.recipe.generator
            views = {view: self.corpus.load_features(ids, view) for view in settings.select_views(self.corpus.views)}
            guidance = self.retrieve_captions(ids, settings.guidance)
            self._cached = ids, ImageBatch.from_views(views, settings.view, guidance, self.device)
        return self._cached[1]

    def retrieve_captions(self, ids: np.ndarray, count: int) -> np.ndarray:
        """Return [B, count, T]: one caption of each nearest training image, which is never the image itself."""
        return self.corpus.load_consensus_captions(self.corpus.neighbours[ids, :count], self.recipe.max_length)
