"""Verifying an encoder against format-1 features, which have no recorded hash, by encoding stored images again."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from ...errors import UserError
from ..feature_store import FeatureStore, map_file
from ..features import Features
from .encoders import Encoder
from .image_io import hash_image, open_image

SAMPLE_COUNT = 2
# The stored features may come from other hardware, in bfloat16, whose relative error reaches 0.1 for ResNet-50.
MAX_RELATIVE_ERROR = 0.2
MAX_BOX_ERROR = 0.02


def verify_stored_features(encoder: Encoder, store: FeatureStore, paths: Iterable[Path], name: str) -> None:
    """Raise UserError unless `encoder` reproduces the features of the first images in `paths` that are stored."""
    corpus_directory = store.directory.parent
    if not (samples := list(islice(find_stored_images(store, paths), SAMPLE_COUNT))):
        raise UserError(
            f"{corpus_directory} records no hash of {name}, and none of its images is available to verify that the "
            "weights are unchanged. Include some of them in the input, or use another --out."
        )
    for path, row in samples:
        if not is_equal_to_row(encoder.encode_batch([encoder.resize_image(open_image(path))]), store, row):
            raise UserError(
                f"{name} does not reproduce the features that {corpus_directory} stores for {path.name}, so its files "
                "have changed. Restore the original files, or use another --out."
            )


def find_stored_images(store: FeatureStore, paths: Iterable[Path]) -> Iterator[tuple[Path, int]]:
    for path in paths:
        with suppress(OSError):
            if (row := store.row_by_key.get(hash_image(path))) is not None:
                yield path, row


def is_equal_to_row(views: dict[str, Features], store: FeatureStore, row: int) -> bool:
    """Return whether `views`, of one image, equal `row` of `store` up to rounding errors."""

    def read_slice(name: str, dtype: type, column_count: int, start: int, end: int) -> torch.Tensor:
        return torch.from_numpy(map_file(store.directory / name, dtype, column_count)[start:end].astype(np.float32))

    grid, feature_dim = views["grid"], store.rows[row].feature_dim
    stored_pooled = read_slice("pooled.f16", np.float16, feature_dim, row, row + 1)
    stored_grid = read_slice("grid.f16", np.float16, feature_dim, *store.offsets["grid"][row : row + 2])
    for actual, stored in ((grid.pooled, stored_pooled), (grid.regions[0], stored_grid)):
        if not (actual.shape == stored.shape and (actual - stored).norm() <= MAX_RELATIVE_ERROR * stored.norm()):
            return False
    if "regions" not in views:
        return True
    # Rounding errors reorder boxes of similar confidence, so each stored box is compared with the nearest new one.
    stored_boxes = read_slice("regions-boxes.f32", np.float32, 4, *store.offsets["regions"][row : row + 2])
    distances = torch.cdist(stored_boxes, views["regions"].boxes[0], p=torch.inf).amin(1)
    return bool(distances.median() <= MAX_BOX_ERROR)
