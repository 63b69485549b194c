"""The arrays of a corpus version: tokens, CIDEr-D tables, feature statistics and neighbours."""

import sys
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
import torch

from ...configs.schema import STORED_NEIGHBOURS
from ...metrics.cider import CiderD
from ...metrics.ngrams import expand_ranges
from ..feature_store import FeatureStore, map_file
from ..neighbours import find_nearest_neighbours, normalize_vectors
from ..readers.records import ImageRecord
from ..store import pad_captions
from ..tokenizers import select_tokenizer
from ..vocabulary import END, Vocabulary
from .progress import track_progress

# Size limit of the evenly spaced sample of training images for the feature statistics.
MAX_STATISTICS_IMAGES = 8192
# Limit on an image's evenly spaced consensus candidates, which keeps the time linear in its caption count.
MAX_CONSENSUS_CANDIDATES = 64
# Candidate tokens times references in one call of the scorer, which bounds its memory.
CONSENSUS_CHUNK_COST = 2**18
Tables = dict[str, np.ndarray]


def build_text_tables(records: Sequence[ImageRecord], train_indices: np.ndarray) -> tuple[Vocabulary, Tables]:
    tokenizer = select_tokenizer(text for image in train_indices for text in records[image].texts)
    image_captions = [
        [list(map(sys.intern, tokenizer.tokenize(text))) for text in record.texts]
        for record in track_progress("Tokenizing", len(records), records)
    ]
    captions = list(chain.from_iterable(image_captions))
    word_counts = Counter(word for image in train_indices for caption in image_captions[image] for word in caption)
    vocabulary = Vocabulary.from_counts(word_counts, chain.from_iterable(captions), tokenizer)
    encoded_captions = ([*map(vocabulary.ids.__getitem__, caption), END] for caption in captions)
    tokens = np.fromiter(chain.from_iterable(encoded_captions), np.int32)
    caption_offsets = np.cumsum([0, *(len(caption) + 1 for caption in captions)])
    image_offsets = np.cumsum([0, *map(len, image_captions)])
    cider = CiderD.build(tokens, caption_offsets, image_offsets, train_indices)
    return vocabulary, {
        "tokens": tokens,
        "caption_offsets": caption_offsets,
        "image_offsets": image_offsets,
        "consensus": select_consensus_captions(cider, tokens, caption_offsets, image_offsets),
        **{f"cider.{name}": array for name, array in cider.arrays().items()},
    }


def select_consensus_captions(
    cider: CiderD, tokens: np.ndarray, caption_offsets: np.ndarray, image_offsets: np.ndarray
) -> np.ndarray:
    """Return the index of each image's candidate caption with the highest CIDEr-D against all of its captions."""
    caption_counts = np.diff(image_offsets)
    candidate_counts = caption_counts.clip(max=MAX_CONSENSUS_CANDIDATES)
    image_indices, ranks = expand_ranges(np.zeros_like(candidate_counts), candidate_counts)
    candidates = image_offsets[image_indices] + ranks * caption_counts[image_indices] // candidate_counts[image_indices]
    lengths = np.diff(caption_offsets)[candidates]
    order = lengths.argsort()[::-1]  # longest first, so that a chunk's first candidate bounds its padding
    scores, start = np.empty(len(candidates)), 0
    while start < len(order):
        length = lengths[order[start]]
        max_references = max(1, CONSENSUS_CHUNK_COST // length)
        chunk = order[start : start + max_references]
        chunk = chunk[: caption_counts[image_indices[chunk]].cumsum().searchsorted(max_references) + 1]
        chunk_tokens = pad_captions(tokens, caption_offsets, candidates[chunk], length)
        scores[chunk] = cider.score(image_indices[chunk], chunk_tokens)
        start += len(chunk)
    bounds = pairwise(np.cumsum([0, *candidate_counts]))
    return candidates[[first + scores[first:end].argmax() for first, end in bounds]]


def build_feature_tables(rows: np.ndarray, train_indices: np.ndarray, feature_store: FeatureStore) -> Tables:
    layout = feature_store.rows[rows[0]]
    pooled = map_file(feature_store.directory / "pooled.f16", np.float16, layout.feature_dim)
    sample_rows = np.sort(rows[train_indices[:: -(-len(train_indices) // MAX_STATISTICS_IMAGES)]])
    tables = {"rows": rows, "statistics.pooled": compute_statistics(pooled, sample_rows)}
    for view in layout.counts:
        starts, counts = np.array(feature_store.offsets[view][:-1]), np.diff(feature_store.offsets[view])
        _, region_indices = expand_ranges(starts[sample_rows], counts[sample_rows])
        regions = map_file(feature_store.directory / f"{view}.f16", np.float16, layout.feature_dim)
        tables[f"statistics.{view}"] = compute_statistics(regions, region_indices)
        tables |= {f"counts.{view}": counts[rows], f"starts.{view}": starts[rows]}

    keys = normalize_vectors(torch.from_numpy(pooled[rows]))
    self_indices = np.full(len(rows), -1)
    self_indices[train_indices] = np.arange(len(train_indices))
    neighbour_count = min(STORED_NEIGHBOURS, len(train_indices) - 1)
    neighbours = find_nearest_neighbours(keys, keys[train_indices], neighbour_count, self_indices)
    return tables | {"neighbours": train_indices[neighbours].astype(np.int32)}


def compute_statistics(vectors: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return fp32 [2, D]: the mean and standard deviation of `vectors[indices]`, the latter clamped above zero."""
    total, squared_total = torch.zeros(2, vectors.shape[1], dtype=torch.float64)
    for chunk in np.array_split(indices, len(indices) // 256 + 1):
        values = torch.from_numpy(vectors[chunk]).double()
        total += values.sum(0)
        squared_total += values.square_().sum(0)
    mean = total / len(indices)
    std = (squared_total / len(indices) - mean**2).clamp(min=0).sqrt()
    min_std = 0.05 * float(std.mean()) or 1.0
    return torch.stack([mean, std.clamp(min=min_std)]).float().numpy()
