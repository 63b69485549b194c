"""The built-in reward terms that need no training. Each maps N captions to N numbers."""

import numpy as np

from ..configs.schema import Count
from ..corpus.caption_batch import Captions
from ..corpus.store import Corpus
from ..corpus.vocabulary import END
from ..metrics.cider import SIGMA, CiderD

LONG_CAPTION_LENGTH = 32  # the mean token count above which CIDEr-D's length penalty widens in proportion
MAX_CIDER_COMPARISONS = 2**17  # pairs of a caption and a reference that are held in memory at once


def _score_cider(corpus: Corpus, images: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """The official length penalty would make nearly every score 0 on paragraphs, whose lengths differ by tens."""
    arrays = corpus.cider.arrays()
    offsets, lengths = arrays["image_offsets"], arrays["lengths"]
    scale = lengths[:: len(lengths) // 1024 + 1].mean() / LONG_CAPTION_LENGTH
    scorer = CiderD(arrays, SIGMA * scale) if scale > 1 else corpus.cider
    chunk_indices = np.cumsum(offsets[images + 1] - offsets[images]) // MAX_CIDER_COMPARISONS
    boundaries = np.flatnonzero(np.diff(chunk_indices)) + 1
    return np.concatenate(list(map(scorer.score, np.split(images, boundaries), np.split(tokens, boundaries))))


def compute_cider_reward(captions: Captions) -> np.ndarray:
    """CIDEr-D with the training split's frequencies. The end token counts, which penalizes incomplete phrases."""
    return _score_cider(captions.corpus, captions.images, captions.tokens)


def compute_distinct_reward(captions: Captions, neighbour_count: Count = 10) -> np.ndarray:
    """CIDEr-D against the image's own references, minus its mean against those of the nearest training images."""
    neighbours = captions.corpus.neighbours[captions.images, :neighbour_count]
    if not neighbours.size:  # a corpus of one training image
        return compute_cider_reward(captions)
    scores = _score_cider(captions.corpus, neighbours.ravel(), captions.tokens.repeat(neighbours.shape[1], 0))
    return compute_cider_reward(captions) - scores.reshape(neighbours.shape).mean(1)


def compute_coverage_reward(captions: Captions) -> np.ndarray:
    """The fraction of the references' tokens that occur in the caption. CIDEr-D alone shortens captions."""
    ids, inverse = np.unique(captions.images, return_inverse=True)
    image_indices, token_ids = captions.corpus.gather_reference_tokens(ids)
    image_indices, token_ids = image_indices[token_ids > END], token_ids[token_ids > END]
    reference_keys, caption_keys = (
        np.sort(image_indices << 32 | token_ids),
        np.sort(inverse[:, None] << 32 | captions.tokens),
    )
    match_counts = reference_keys.searchsorted(caption_keys, "right") - reference_keys.searchsorted(caption_keys)
    is_first_occurrence = np.diff(caption_keys, prepend=-1) > 0
    return (match_counts * is_first_occurrence).sum(1) / np.bincount(image_indices, minlength=len(ids)).clip(min=1)[
        inverse
    ]
