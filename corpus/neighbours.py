"""Exact nearest-neighbour search over pooled image vectors, which selects IDGAN's guidance captions."""

import numpy as np
import torch
from torch import Tensor

# Images above this cosine similarity are treated as duplicates, whose captions would leak the query's references.
NEAR_DUPLICATE_SIMILARITY = 0.995
# Maximum element count of one similarity matrix (256 MB).
CHUNK_SIZE = 2**26


def normalize_vectors(vectors: Tensor) -> np.ndarray:
    keys = vectors.to(torch.float32, copy=True)
    return keys.div_(keys.norm(dim=-1, keepdim=True).clamp(min=1e-12)).numpy()


def find_nearest_neighbours(
    queries: np.ndarray, keys: np.ndarray, neighbour_count: int, self_indices: np.ndarray | None = None
) -> np.ndarray:
    """Return int64 [Q, neighbour_count] indices into `keys`, by descending similarity but with near-duplicates last.

    `self_indices[q]` is the index of query q in `keys`, which is excluded, or -1.
    """
    device = "cuda" if torch.cuda.is_available() and len(queries) * len(keys) > CHUNK_SIZE else "cpu"
    key_matrix = torch.as_tensor(keys, dtype=torch.float32, device=device)
    indices = np.empty((len(queries), neighbour_count), np.int64)
    step = max(1, CHUNK_SIZE // len(keys))
    for start in range(0, len(queries), step):
        chunk = slice(start, start + step)
        similarity = torch.tensor(queries[chunk], dtype=torch.float32, device=device) @ key_matrix.T
        if self_indices is not None:
            indexed_queries = np.flatnonzero(self_indices[chunk] >= 0)
            similarity[indexed_queries, self_indices[chunk][indexed_queries]] = -torch.inf
        has_duplicate = similarity.amax(1) > NEAR_DUPLICATE_SIMILARITY
        rows = similarity[has_duplicate]
        similarity[has_duplicate] = rows.where(rows <= NEAR_DUPLICATE_SIMILARITY, -1 - rows)
        indices[chunk] = similarity.topk(neighbour_count).indices.cpu().numpy()
    return indices
