"""An index of the n-grams in reference captions. CIDEr-D and BLEU are both computed from its `Matches`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np

MAX_ORDER = 4
TOKEN_BITS = 32
TOKEN_MASK = (1 << TOKEN_BITS) - 1
UNKNOWN_NGRAM = -1


class Matches(NamedTuple):
    """One row for each distinct n-gram of each candidate."""

    vector_indices: np.ndarray  # candidate * MAX_ORDER + n - 1
    ngram_ids: np.ndarray  # the n-gram's position in the index's `keys`, or UNKNOWN_NGRAM
    counts: np.ndarray  # its number of occurrences in the candidate
    entry_starts: np.ndarray  # its first position in the index's `entries` for the candidate's image
    entry_counts: np.ndarray  # the number of that image's references that contain it


def expand_ranges(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (i, j) for every j in `range(starts[i], starts[i] + sizes[i])`, as two arrays."""
    rows = np.repeat(np.arange(len(sizes)), sizes)
    return rows, (starts + sizes - np.cumsum(sizes))[rows] + np.arange(len(rows))


def expand_offsets(offsets: np.ndarray) -> np.ndarray:
    """Return the row index of each element of a ragged array with row boundaries `offsets`."""
    return np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))


def _enumerate_ngrams(tokens: np.ndarray, offsets: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield for each order the sorted keys of its distinct n-grams, and each occurrence's n-gram id and caption.

    A key packs (1 + the id of the n-gram's prefix, its last token), so it fits 64 bits for any vocabulary size.
    Ids continue from one order to the next, which keeps the concatenated keys sorted.
    """
    captions, end_positions = expand_offsets(offsets), np.arange(len(tokens))
    ngram_ids, ngram_count = np.full(len(tokens), -1), 0
    for _ in range(MAX_ORDER):
        keys, ngram_ids = np.unique((ngram_ids + 1) << TOKEN_BITS | tokens[end_positions], return_inverse=True)
        ngram_ids += ngram_count
        ngram_count += len(keys)
        yield keys, ngram_ids, captions
        has_next = end_positions + 1 < offsets[1:][captions]
        end_positions, ngram_ids, captions = end_positions[has_next] + 1, ngram_ids[has_next], captions[has_next]


class NgramIndex:
    """`keys` is a trie of n-grams. `entries` is the sorted flat index of each (order, image, n-gram, reference)."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = {name: np.asarray(array).view() for name, array in arrays.items()}
        for array in self.arrays.values():
            array.flags.writeable = False  # like the memory maps, so that Numba compiles one signature
        self.shape = tuple(self.arrays["shape"].tolist())

    @classmethod
    def from_references(cls, tokens: np.ndarray, caption_offsets: np.ndarray, image_offsets: np.ndarray) -> Self:
        images = expand_offsets(image_offsets)
        ranks = np.arange(len(images)) - image_offsets[images]
        shape = (MAX_ORDER, len(image_offsets) - 1, MAX_ORDER * len(tokens) + 1, int(ranks.max(initial=0)) + 1)
        levels = []
        for order, (keys, ngram_ids, captions) in enumerate(_enumerate_ngrams(tokens, caption_offsets)):
            entries = np.ravel_multi_index((order, images[captions], ngram_ids, ranks[captions]), shape)
            entries, counts = np.unique(entries, return_counts=True)
            levels.append((keys, entries, counts.astype(np.min_scalar_type(counts.max(initial=0)))))
        keys, entries, counts = map(np.concatenate, zip(*levels))
        return cls(
            {
                "shape": np.array(shape),
                "keys": keys,
                "children": np.searchsorted(keys, np.arange(len(keys) + 2) << TOKEN_BITS),
                "entries": entries,
                "entry_offsets": np.searchsorted(entries, np.arange(MAX_ORDER * shape[1] + 1) * shape[2] * shape[3]),
                "counts": counts,
                "lengths": np.diff(caption_offsets),
                "image_offsets": image_offsets,
            }
        )

    def unpack_entries(self, order: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the image, n-gram id, reference caption and count of every entry of the zero-based `order`."""
        offsets = self.arrays["entry_offsets"][order * self.shape[1] :][: self.shape[1] + 1]
        span = slice(offsets[0], offsets[-1])
        images, entries = expand_offsets(offsets), self.arrays["entries"][span]
        captions = self.arrays["image_offsets"][images] + entries % self.shape[3]
        return images, entries // self.shape[3] % self.shape[2], captions, self.arrays["counts"][span]

    def match_by_sorting(self, tokens: np.ndarray, offsets: np.ndarray) -> Matches:
        """Match one ragged candidate per image. Unlike `ngram_kernels.match_batch`, this needs no compilation."""
        trie, entries = self.arrays["keys"], self.arrays["entries"]
        id_map = np.array([-1])  # the root, then this index's id for each of the candidates' own n-gram ids
        levels = []
        for order, (keys, local_ids, captions) in enumerate(_enumerate_ngrams(tokens, offsets)):
            prefixes = id_map[keys >> TOKEN_BITS]
            targets = (prefixes + 1) << TOKEN_BITS | keys & TOKEN_MASK
            bounds = np.searchsorted(trie, targets)
            is_known = (np.searchsorted(trie, targets, "right") > bounds) & ((prefixes != UNKNOWN_NGRAM) | (order == 0))
            id_map = np.concatenate([id_map, np.where(is_known, bounds, UNKNOWN_NGRAM)])
            pairs, counts = np.unique(captions.astype(np.int64) << TOKEN_BITS | local_ids, return_counts=True)
            images, ngram_ids = pairs >> TOKEN_BITS, id_map[1:][pairs & TOKEN_MASK]
            # UNKNOWN_NGRAM wraps around to an id that no n-gram has.
            first_entries = np.ravel_multi_index((order, images, ngram_ids, 0), self.shape, mode="wrap")
            entry_starts = np.searchsorted(entries, first_entries)
            entry_counts = np.searchsorted(entries, first_entries + self.shape[3]) - entry_starts
            levels.append((images * MAX_ORDER + order, ngram_ids, counts, entry_starts, entry_counts))
        return Matches(*map(np.concatenate, zip(*levels)))
