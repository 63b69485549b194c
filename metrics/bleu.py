"""BLEU-1 to 4 (Papineni et al. 2002) with the closest reference length, as pycocoevalcap computes them."""

from functools import partial

import numpy as np

from .bootstrap import SufficientStatistics
from .ngrams import MAX_ORDER, Matches, NgramIndex, expand_offsets, expand_ranges

# pycocoevalcap's constants against division by zero. They determine the per-image scores of short captions.
NUMERATOR_EPSILON, DENOMINATOR_EPSILON = 1e-15, 1e-9


def _compute_bleu(order: int, sums: np.ndarray) -> np.ndarray:
    reference_length, total, clipped = sums[..., 0], sums[..., 1 : 1 + order], sums[..., 1 + order :]
    precision = ((clipped + NUMERATOR_EPSILON) / (total + DENOMINATOR_EPSILON)).prod(-1) ** (1 / order)
    length_ratio = (reference_length + DENOMINATOR_EPSILON) / (total[..., 0] + NUMERATOR_EPSILON)
    return precision * np.exp(np.minimum(0, 1 - length_ratio))


def compute_bleu_statistics(index: NgramIndex, matches: Matches) -> dict[str, SufficientStatistics]:
    """Return the statistics of each BLEU order. `matches` has one candidate for each image of `index`."""
    rows, entries = expand_ranges(matches.entry_starts, matches.entry_counts)
    max_counts = np.zeros_like(matches.counts)
    np.maximum.at(max_counts, rows, index.arrays["counts"][entries].astype(max_counts.dtype))
    total, clipped = (
        np.bincount(matches.vector_indices, counts, index.shape[1] * MAX_ORDER).reshape(-1, MAX_ORDER)
        for counts in (matches.counts, np.minimum(matches.counts, max_counts))
    )
    lengths, offsets = index.arrays["lengths"], index.arrays["image_offsets"]
    images = expand_offsets(offsets)
    closest_lengths = lengths[np.lexsort((lengths, abs(lengths - total[images, 0]), images))[offsets[:-1]]]
    return {
        f"Bleu_{order}": SufficientStatistics(
            np.column_stack([closest_lengths, total[:, :order], clipped[:, :order]]), partial(_compute_bleu, order)
        )
        for order in range(1, MAX_ORDER + 1)
    }
