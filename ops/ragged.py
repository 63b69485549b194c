"""Batches in which each image has its own number of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from .functional import select_rows

State = tuple[Tensor, ...]


def gather_state(state: State, index: Tensor | None) -> State:
    """Reorder a decoder's state, for beam search, branching and dropping finished rows."""
    return state if index is None else tuple(select_rows(part, index) for part in state)


@dataclass
class RaggedIndex:
    """The image of each row, in ascending order, so that per-image tensors are never repeated."""

    image_indices: Tensor
    image_count: int
    rows_per_image: int | None = None  # set when it is constant, so that grouping is a view

    @classmethod
    def create_uniform(cls, image_count: int, rows_per_image: int, device: torch.device) -> Self:
        image_indices = torch.arange(image_count * rows_per_image, device=device) // rows_per_image
        return cls(image_indices, image_count, rows_per_image)

    def __len__(self) -> int:
        return len(self.image_indices)

    @property
    def is_static(self) -> bool:
        """Whether rows must keep their shape and avoid host synchronization, as a CUDA graph requires."""
        return self.image_indices.is_cuda and self.rows_per_image is not None

    @cached_property
    def offsets(self) -> Tensor:
        return torch.searchsorted(
            self.image_indices, torch.arange(self.image_count + 1, device=self.image_indices.device)
        )

    @cached_property
    def _group_size(self) -> int:
        return -(-int(self.offsets.diff().max()) // 4) * 4

    def group_rows(self, x: Tensor) -> Tensor:
        """[R, ...] -> [B, S, ...]. Slots past an image's last row hold padding, which `ungroup_rows` discards."""
        if self.rows_per_image is not None:
            return x.unflatten(0, (self.image_count, self.rows_per_image))
        slots = torch.arange(self._group_size, device=x.device)
        return select_rows(x, (self.offsets[:-1, None] + slots).clamp_(max=len(x) - 1))

    def ungroup_rows(self, x: Tensor) -> Tensor:
        """[B, S, ...] -> [R, ...]."""
        if self.rows_per_image is not None:
            return x.flatten(0, 1)
        slots = torch.arange(len(self), device=x.device) - self.offsets[self.image_indices]
        return select_rows(x.flatten(0, 1), self.image_indices * self._group_size + slots)


def select_active_rows(is_active: Tensor) -> tuple[Tensor, RaggedIndex]:
    """Return the flat indices into `is_active` [B, S] that are still computed (all, on a GPU), and their index."""
    image_count, group_size = is_active.shape
    if is_active.is_cuda:
        indices = torch.arange(is_active.numel(), device=is_active.device)
        return indices, RaggedIndex.create_uniform(image_count, group_size, is_active.device)
    indices = is_active.flatten().nonzero()[:, 0]
    return indices, RaggedIndex(indices // group_size, image_count)
