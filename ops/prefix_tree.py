"""Teacher forcing on distinct prefixes: captions of one image that begin alike share those steps."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .linear import count_padding_rows
from .ragged import RaggedIndex


@dataclass
class PrefixTree:
    """The distinct prefixes (nodes) of N sequences, shortest first.

    On a GPU every position is its own node, so that shapes are static and a CUDA graph can replay the work.
    """

    token_ids: Tensor  # [P] the last token of each node
    image_indices: Tensor  # [P]
    positions: Tensor  # [P] a flat position in [N, T] at which the node occurs
    node_indices: Tensor  # [N, T] the node at each position; 0 at padding
    levels: list[RaggedIndex]  # the nodes of each length
    parents: list[Tensor | None]  # for each length, an index into the nodes that are one token shorter

    @classmethod
    def from_tokens(cls, tokens: Tensor, mask: Tensor) -> Self:
        """`tokens` and `mask` are [B, S, T]. Padding comes last in each sequence."""
        return cls.build_unshared(tokens) if tokens.is_cuda else cls.build_shared(tokens, mask)

    @classmethod
    def build_unshared(cls, tokens: Tensor) -> Self:
        image_count, rows_per_image, length = tokens.shape
        rows = RaggedIndex.create_uniform(image_count, rows_per_image, tokens.device)
        counter = torch.arange(tokens.numel(), device=tokens.device)
        positions, node_indices = counter.view(-1, length).t().flatten(), counter.view(length, -1).t().contiguous()
        image_indices = rows.image_indices.repeat(length)
        return cls(
            tokens.flatten()[positions], image_indices, positions, node_indices, [rows] * length, [None] * length
        )

    @classmethod
    def build_shared(cls, tokens: Tensor, mask: Tensor) -> Self:
        image_count, rows_per_image, length = tokens.shape
        table = np.where(mask.numpy(), tokens.numpy(), -1).reshape(-1, length)
        table[0, 0] = max(table[0, 0], 0)  # node 0 exists even when every sequence is empty
        keys = np.column_stack([np.arange(len(table)) // rows_per_image, table])
        order = np.lexsort(keys.T[::-1])
        keys = keys[order]
        # In sorted order, a prefix is new where it differs from the previous row.
        is_new = np.ones(keys.shape, bool)
        is_new[1:] = np.logical_or.accumulate(keys[1:] != keys[:-1], axis=1)
        is_token = keys[:, 1:] >= 0
        is_new = is_new[:, 1:] & is_token
        sorted_nodes = np.cumsum(is_new.T).reshape(length, -1).T - 1
        depth, row = np.nonzero(is_new.T)
        sizes = np.bincount(depth)
        offsets = np.cumsum(sizes) - sizes
        node_indices = np.empty_like(table)
        node_indices[order] = np.where(is_token, sorted_nodes, 0)
        image_indices = torch.from_numpy(keys[row, 0])
        parents = torch.from_numpy(sorted_nodes[row, depth - 1] - offsets[depth - 1]).split(sizes.tolist())
        return cls(
            torch.from_numpy(keys[row, depth + 1]),
            image_indices,
            torch.from_numpy(order[row] * length + depth),
            torch.from_numpy(node_indices),
            [RaggedIndex(level, image_count) for level in image_indices.split(sizes.tolist())],
            [None, *parents[1:]],
        )

    def split_levels(self, x: Tensor) -> tuple[Tensor, ...]:
        """[P, ...] -> one tensor for each prefix length."""
        return x.split(list(map(len, self.levels)))

    @cached_property
    def image_order(self) -> tuple[Tensor, Tensor, RaggedIndex]:
        """The permutation that groups nodes by image, its inverse, and the index of the permuted nodes."""
        order, first = self.positions.argsort(), self.levels[0]
        rows_per_image = first.rows_per_image and first.rows_per_image * len(self.levels)
        return order, order.argsort(), RaggedIndex(self.image_indices[order], first.image_count, rows_per_image)

    @property
    def padded_image_order(self) -> tuple[Tensor, Tensor, RaggedIndex]:
        """`image_order`, padded once to a row count at which no linear layer has to pad its input."""
        order, inverse, rows = self.image_order
        if rows.rows_per_image is None:
            order = torch.cat([order, order[-1:].expand(count_padding_rows(len(order)))])
            rows = RaggedIndex(self.image_indices[order], rows.image_count)
        return order, inverse, rows
