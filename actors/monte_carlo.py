"""SC-GAN's Monte Carlo search (Eq. 12): N continuations of every prefix of every sampled caption."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.protocols import CaptionPolicy
from ..ops.device import move_to_device
from ..ops.ragged import RaggedIndex

MAX_CHUNK_ROWS = 8192  # bounds memory, because each decoder row holds a probability for every token


def sample_continuations(
    generator: CaptionPolicy, context: Any, captions: Tensor, count: int, rng: np.random.Generator, device: torch.device
) -> Tensor:
    """`captions` [B, S, T] -> [B, S, K, count, T]: complete captions that begin with the first 1, 2, ... K tokens.

    K is the longest caption's length minus one. A prefix that is a complete caption is returned unchanged.
    """
    (image_count, _, max_length), pad_id = captions.shape, generator.tokenizer.pad_id
    lengths = (captions != pad_id).sum(2)
    prefix_lengths = torch.arange(1, max(int(lengths.max()), 2))
    prefixes = captions[:, :, None].masked_fill(torch.arange(max_length) >= prefix_lengths[:, None], pad_id)
    completed = prefixes[:, :, :, None].repeat(1, 1, 1, count, 1)
    flat = completed.view(-1, max_length)
    unfinished = (prefix_lengths < lengths[..., None])[..., None].expand(completed.shape[:4]).flatten().nonzero()[:, 0]
    for start in range(0, len(unfinished), MAX_CHUNK_ROWS):
        chunk = unfinished[start : start + MAX_CHUNK_ROWS]
        arrays = chunk // (len(flat) // image_count), rng.random((len(chunk), max_length), np.float32), flat[chunk]
        image_indices, uniforms, chunk_prefixes = (move_to_device(array, device) for array in arrays)
        flat[chunk] = generator.sample(context, RaggedIndex(image_indices, image_count), uniforms, chunk_prefixes)[
            0
        ].cpu()
    return completed
