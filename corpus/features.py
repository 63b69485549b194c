"""Batches of image features, and the pooling of a feature map into regions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


@dataclass
class Features:
    """B images with up to N regions each, on the CPU. An image's valid regions come first."""

    pooled: Tensor  # [B, D] fp16
    regions: Tensor  # [B, N, D] fp16, zero-padded
    counts: Tensor  # [B] int64, at least 1
    boxes: Tensor  # [B, N, 4] fp32: x0, y0, x1, y1 in 0..1

    @classmethod
    def concatenate(cls, batches: Sequence["Features"]) -> "Features":
        return cls(
            torch.cat([batch.pooled for batch in batches]),
            pad_sequence([image for batch in batches for image in batch.regions], batch_first=True),
            torch.cat([batch.counts for batch in batches]),
            pad_sequence([image for batch in batches for image in batch.boxes], batch_first=True),
        )


def resolve_view(view: str, stored_views: Sequence[str]) -> str:
    """Return the stored view for `view`. If there is only one, both "grid" and "regions" resolve to it."""
    if view not in ("grid", "regions"):
        raise ValueError(f"view must be 'grid' or 'regions', not {view!r}")
    return view if view in stored_views else stored_views[0]


def compute_grid_boxes(grid_size: int) -> Tensor:
    """Return the boxes [grid_size**2, 4] of the cells of a square grid, in row-major order."""
    rows, columns = torch.cartesian_prod(torch.arange(grid_size), torch.arange(grid_size)).view(-1, 2).T
    return torch.stack([columns, rows, columns + 1, rows + 1], dim=1) / grid_size


def pool_boxes(maps: Tensor, boxes: Tensor) -> Tensor:
    """Return the area-weighted mean of `maps` [B, H, W, D] in `boxes` [B, N, 4]. An empty (padding) box gives zeros."""

    def compute_overlap(low: Tensor, high: Tensor, cell_count: int) -> Tensor:
        edges = torch.linspace(0, 1, cell_count + 1, device=boxes.device)
        return (high[..., None].minimum(edges[1:]) - low[..., None].maximum(edges[:-1])).clamp(min=0)

    row_overlap = compute_overlap(boxes[..., 1], boxes[..., 3], maps.shape[1])
    column_overlap = compute_overlap(boxes[..., 0], boxes[..., 2], maps.shape[2])
    weights = (row_overlap[..., :, None] * column_overlap[..., None, :]).flatten(2)
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-12) @ maps.flatten(1, 2).float()
