"""Validation of the arguments of the environments' constructors, `reset` and `step`."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import UserError


class InvalidArgumentError(UserError, ValueError):
    """An invalid argument. It is also a `ValueError`, which is what Gymnasium's own environments raise."""


def check_option_names(options: Mapping[str, Any], valid_names: Collection[str]) -> None:
    for name in options:
        if name not in valid_names:
            raise InvalidArgumentError(f"reset has no option {name!r}. The options are: {', '.join(valid_names)}.")


def parse_count(name: str, value: Any) -> int:
    count = _convert_to_array(name, value)
    if count.ndim or count.dtype.kind not in "iu" or count < 1:
        raise InvalidArgumentError(f"{name} must be a positive integer, not {value!r}.")
    return int(count)


def parse_images(value: Any, image_count: int) -> np.ndarray:
    images = np.atleast_1d(_parse_indices("images", value, image_count))
    if images.ndim != 1 or not images.size:
        raise InvalidArgumentError(f"images must be a non-empty list of corpus indices, but has shape {images.shape}.")
    return images


def parse_words(name: str, value: Any, row_count: int, vocabulary_size: int) -> np.ndarray:
    """Return word ids as int64 [row_count, K]. The rows of `value` may span several leading axes."""
    words = _parse_indices(name, value, vocabulary_size)
    if np.prod(words.shape[:-1]) == row_count and words.ndim:
        return words.reshape(row_count, words.shape[-1])
    if words.size != row_count or words.ndim > 1:
        raise InvalidArgumentError(f"{name} must have shape ({row_count},) or ({row_count}, K), not {words.shape}.")
    return words.reshape(row_count, 1)


def check_prefixes(prefixes: np.ndarray, pad_id: int, start_id: int, max_length: int) -> None:
    is_padding = prefixes == pad_id
    if ((prefixes == start_id) & ~is_padding).any() or (is_padding[:, :-1] & ~is_padding[:, 1:]).any():
        raise InvalidArgumentError(f"prefixes must hold words followed by padding ({pad_id}), and no start token.")
    if not is_padding[:, max_length:].all():
        raise InvalidArgumentError(
            f"prefixes has a row of {(~is_padding).sum(1).max()} words, but max_length={max_length}."
        )


def parse_reset_mask(value: Any, row_count: int) -> np.ndarray:
    mask = _convert_to_array("reset_mask", value)
    if mask.dtype != bool or mask.shape != (row_count,) or not mask.any():
        raise InvalidArgumentError(
            f"reset_mask must be a boolean array of shape ({row_count},) with at least one True, not {mask!r}."
        )
    return mask


def _parse_indices(name: str, value: Any, limit: int) -> np.ndarray:
    indices = _convert_to_array(name, value)
    if indices.size and indices.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{name} must hold integers, not {indices.dtype}.")
    if indices.size and not 0 <= indices.min() <= indices.max() < limit:
        invalid_index = indices.min() if indices.min() < 0 else indices.max()
        raise InvalidArgumentError(f"{name} must hold ids from 0 to {limit - 1}, not {invalid_index}.")
    return indices.astype(np.int64, copy=False)


def _convert_to_array(name: str, value: Any) -> np.ndarray:
    try:
        return value.numpy(force=True) if isinstance(value, Tensor) else np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(f"{name} must be a rectangular array ({error}).") from error
