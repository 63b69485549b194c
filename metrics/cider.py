"""CIDEr-D (Vedantam et al. 2015) on token ids, as pycocoevalcap computes it, with fixed document frequencies."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from .ngrams import MAX_ORDER, Matches, NgramIndex, expand_ranges

SIGMA = 6.0
SCALE = 10.0


def _compute_inverse_norms(vector_indices: np.ndarray, weights: np.ndarray, vector_count: int) -> np.ndarray:
    """Return the reciprocal of each sparse vector's L2 norm, or 0 for a zero vector."""
    norms = np.sqrt(np.bincount(vector_indices, weights * weights, vector_count))
    return np.divide(1.0, norms, out=np.zeros(vector_count), where=norms > 0)


class CiderD:
    """A caption's score depends on its image's references and the document frequencies, never on the batch."""

    def __init__(self, arrays: Mapping[str, np.ndarray], sigma: float = SIGMA) -> None:
        """`sigma` is the standard deviation of the length penalty, in tokens. The official score uses the default."""
        self.index = NgramIndex(arrays)
        self.sigma = sigma

    @classmethod
    def build(
        cls,
        tokens: np.ndarray,
        caption_offsets: np.ndarray,
        image_offsets: np.ndarray,
        frequency_images: np.ndarray | None = None,
    ) -> Self:
        """Index ragged references. Document frequencies are counted over `frequency_images` (default: all)."""
        index = NgramIndex.from_references(tokens, caption_offsets, image_offsets)
        is_counted = np.zeros(len(image_offsets) - 1, bool)
        is_counted[slice(None) if frequency_images is None else frequency_images] = True
        # The extra last element is the IDF of UNKNOWN_NGRAM (index -1).
        idf = np.full(len(index.arrays["keys"]) + 1, np.log(max(is_counted.sum(), 1)))
        inverse_norms = np.empty((len(caption_offsets) - 1, MAX_ORDER))
        for order in range(MAX_ORDER):
            images, ngram_ids, captions, counts = index.unpack_entries(order)
            is_first_in_image = (np.diff(ngram_ids, prepend=-1) != 0) | (np.diff(images, prepend=-1) != 0)
            frequencies = np.bincount(ngram_ids[is_first_in_image & is_counted[images]])
            idf[: len(frequencies)] -= np.log(np.maximum(frequencies, 1))
            inverse_norms[:, order] = _compute_inverse_norms(captions, counts * idf[ngram_ids], len(inverse_norms))
        return cls({**index.arrays, "idf": idf, "inverse_norms": inverse_norms.ravel()})

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays from which `CiderD(arrays)` restores this scorer. They may be memory-mapped read-only."""
        return dict(self.index.arrays)

    def score(self, images: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Score `candidates` [N, T], right-padded with 0, against the references of `images` [N]."""
        from .ngram_kernels import match_batch  # importing Numba takes longer than scoring a whole test set

        images = np.asarray(images)
        return self.score_matches(images, match_batch(self.index, images, candidates))

    def score_matches(self, images: np.ndarray, matches: Matches) -> np.ndarray:
        """Return the mean over orders and references of the clipped TF-IDF cosine times the length penalty."""
        arrays, batch_size, vectors = self.index.arrays, len(images), matches.vector_indices
        idf = arrays["idf"][matches.ngram_ids]
        inverse_norms = _compute_inverse_norms(vectors, matches.counts * idf, batch_size * MAX_ORDER)
        lengths = np.bincount(vectors, matches.counts, batch_size * MAX_ORDER)[::MAX_ORDER]

        # (candidate, reference) pairs are ordered by candidate, then by the reference's index within its image.
        reference_starts = arrays["image_offsets"][images]
        reference_counts = arrays["image_offsets"][images + 1] - reference_starts
        candidates, references = expand_ranges(reference_starts, reference_counts)
        bin_offsets = (np.cumsum(reference_counts) - reference_counts)[:, None] * MAX_ORDER + np.arange(MAX_ORDER)

        rows, entries = expand_ranges(matches.entry_starts, matches.entry_counts)
        counts = arrays["counts"][entries]
        terms = (idf * idf * inverse_norms[vectors])[rows] * np.minimum(matches.counts[rows], counts) * counts
        bins = bin_offsets.ravel()[vectors][rows] + arrays["entries"][entries] % self.index.shape[3] * MAX_ORDER
        products = np.bincount(bins, terms, len(references) * MAX_ORDER).reshape(-1, MAX_ORDER)
        cosines = np.einsum("co,co->c", products, arrays["inverse_norms"].reshape(-1, MAX_ORDER).take(references, 0))
        # pycocoevalcap measures length in bigrams. The difference is the same whenever the cosine is nonzero.
        penalties = np.exp(np.square(lengths[candidates] - arrays["lengths"][references]) * (-0.5 / self.sigma**2))
        sums = np.bincount(candidates, cosines * penalties, batch_size)
        return sums * (SCALE / MAX_ORDER) / np.maximum(reference_counts, 1)
