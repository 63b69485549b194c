"""Tensors and spaces that let Gymnasium's NumPy-only wrappers work on an environment that returns torch tensors."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import Tensor


def _convert_tensor(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


class NumpyCompatibleTensor(Tensor):
    """A tensor that NumPy's ufuncs treat as an array, and that allows `1 - terminated` as a boolean array does."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_convert_tensor, kwargs["out"]))
        return getattr(ufunc, method)(*map(_convert_tensor, inputs), **kwargs)

    def __rsub__(self, other: Any) -> Tensor:
        return Tensor.__rsub__(self.long() if self.dtype == torch.bool else self, other)


class TensorBox(spaces.Box):
    def contains(self, x: Any) -> bool:
        return super().contains(_convert_tensor(x))


class TensorMultiDiscrete(spaces.MultiDiscrete):
    def contains(self, x: Any) -> bool:
        return super().contains(_convert_tensor(x))


def batch_tensor_space(space: spaces.Space, row_count: int) -> spaces.Space:
    """Return Gymnasium's `batch_space(space, row_count)` as an equal space that also contains tensors."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: batch_tensor_space(subspace, row_count) for key, subspace in space.items()})
    batched: Any = batch_space(space, row_count)
    if isinstance(batched, spaces.Box):
        return TensorBox(batched.low, batched.high, dtype=batched.dtype.type, seed=batched.np_random)
    return TensorMultiDiscrete(batched.nvec, seed=batched.np_random)
