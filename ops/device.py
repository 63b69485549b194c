"""Host-to-device copies, and shape policy: dynamic shapes on the CPU, static ones for CUDA graphs."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

REGION_BUCKET_SIZE = 32


def move_to_device(array: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy to a GPU through pinned memory, so that the host does not wait for queued work."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def pad_regions(regions: Tensor, counts: Tensor, device: torch.device) -> Tensor:
    """Round N of `regions` [B, N, D] up for a GPU when `counts` vary, because each shape is its own CUDA graph."""
    if device.type == "cuda" and counts.min() < counts.max():
        return functional.pad(regions, (0, 0, 0, -regions.shape[1] % REGION_BUCKET_SIZE))
    return regions


def trim_padding(x: Tensor, mask: Tensor, multiple: int = 1) -> Tensor:
    """On the CPU, truncate `x` [..., T] to the largest count of true values in a row of `mask` [..., T]."""
    return x if x.is_cuda else x[..., : -(-max(int(mask.sum(-1).max()), 1) // multiple) * multiple]
