"""The compiled n-gram matcher of the training reward. `NgramIndex.match_by_sorting` is its NumPy equivalent."""

import numba
import numpy as np

from .ngrams import MAX_ORDER, TOKEN_BITS, UNKNOWN_NGRAM, Matches, NgramIndex


def match_batch(index: NgramIndex, images: np.ndarray, candidates: np.ndarray) -> Matches:
    """Match `candidates` [N, T], right-padded with 0, against the references of `images` [N]."""
    if len(images) != len(candidates) or not ((images >= 0) & (images < index.shape[1])).all():
        raise IndexError(f"`images` must have one index in [0, {index.shape[1]}) for each candidate.")
    arrays = [index.arrays[name] for name in ("shape", "keys", "children", "entries", "entry_offsets")]
    arrays += [np.array(images, np.int64), np.array(candidates, np.int64, order="C")]
    return Matches(*_traverse_trie(*arrays))


@numba.njit(cache=True, nogil=True)
def _find_lower_bounds(values: np.ndarray, bounds: np.ndarray, sizes: np.ndarray, targets: np.ndarray) -> None:
    """Advance each of `bounds` to the first value in its range that is at least its target, or to the range's end.

    The binary searches are interleaved and branchless, so that their cache misses overlap.
    """
    active = np.flatnonzero(sizes[: len(bounds)]).astype(np.uint64)  # unsigned indices skip the wraparound check
    while len(active):
        active_count = np.uint64(0)
        for i in active:
            half = (sizes[i] + 1) >> 1
            bounds[i] += half * (values[np.uint64(bounds[i] + half - 1)] < targets[i])
            sizes[i] >>= 1
            active[active_count] = i
            active_count += np.uint64(sizes[i] > 0)
        active = active[:active_count]


@numba.njit(cache=True, nogil=True)
def _traverse_trie(
    shape: np.ndarray,
    keys: np.ndarray,
    children: np.ndarray,
    entries: np.ndarray,
    entry_offsets: np.ndarray,
    images: np.ndarray,
    candidates: np.ndarray,
) -> np.ndarray:
    """Return the fields of `Matches` as an array [5, rows]."""
    lengths = np.zeros(len(candidates), np.int64)
    for candidate, tokens in enumerate(candidates):
        while lengths[candidate] < len(tokens) and tokens[lengths[candidate]] != 0:
            lengths[candidate] += 1
    fields = np.zeros((5, lengths.sum() * MAX_ORDER), np.int64)
    vectors, ngram_ids, counts, entry_starts, entry_counts = fields[0], fields[1], fields[2], fields[3], fields[4]
    queries = np.empty((4, lengths.sum()), np.int64)
    query_rows, bounds, sizes, targets = queries[0], queries[1], queries[2], queries[3]
    # For the n-gram at each position: its output row, and the position of its first occurrence in the candidate.
    all_rows, all_first_positions = np.zeros_like(candidates), np.zeros_like(candidates)
    row_count = 0
    for order in range(MAX_ORDER):
        # Allocate a row for each distinct n-gram, and query the trie for it if the trie contains its prefix.
        query_count = 0
        for candidate in range(len(candidates)):
            tokens, rows = candidates[candidate, order:], all_rows[candidate]
            first_positions = all_first_positions[candidate]
            for position in range(lengths[candidate] - order - 1, -1, -1):
                first = prefix = first_positions[position]  # earlier positions still have the previous order's values
                while first_positions[first] != prefix or tokens[first] != tokens[position]:
                    first += 1
                first_positions[position] = first
            for position in range(lengths[candidate] - order):
                if first_positions[position] < position:
                    rows[position] = rows[first_positions[position]]
                    counts[rows[position]] += 1
                    continue
                node = ngram_ids[rows[position]] + 1 if order else 0
                if node or not order:
                    query_rows[query_count], targets[query_count] = row_count, node << TOKEN_BITS | tokens[position]
                    bounds[query_count], sizes[query_count] = children[node], children[node + 1] - children[node]
                    query_count += 1
                rows[position], vectors[row_count] = row_count, candidate * MAX_ORDER + order
                ngram_ids[row_count], counts[row_count] = UNKNOWN_NGRAM, 1
                row_count += 1
        _find_lower_bounds(keys, bounds[:query_count], sizes, targets)

        # Search the entries of the candidate's image for each n-gram that the trie contains.
        hit_count = 0
        for i in range(query_count):
            ngram_id, row = bounds[i], query_rows[i]
            if ngram_id < len(keys) and keys[ngram_id] == targets[i]:
                block = order * shape[1] + images[vectors[row] // MAX_ORDER]
                ngram_ids[row] = ngram_id
                query_rows[hit_count], targets[hit_count] = row, (block * shape[2] + ngram_id) * shape[3]
                bounds[hit_count] = entry_offsets[block]
                sizes[hit_count] = entry_offsets[block + 1] - entry_offsets[block]
                hit_count += 1
        _find_lower_bounds(entries, bounds[:hit_count], sizes, targets)
        for i in range(hit_count):
            end = bounds[i]
            while end < len(entries) and entries[end] < targets[i] + shape[3]:
                end += 1
            entry_starts[query_rows[i]], entry_counts[query_rows[i]] = bounds[i], end - bounds[i]
    return fields[:, :row_count]
