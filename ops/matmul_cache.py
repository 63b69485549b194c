"""When actor and learner share a process, the learner's forward pass reuses the sampler's matrix products."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from .functional import hash_rows

Multiply = Callable[[Tensor], Tensor]
Interceptor = Callable[[Tensor, Tensor, Multiply], Tensor]

_interceptor: ContextVar[Interceptor] = ContextVar("interceptor", default=lambda _, x, multiply: multiply(x))


def apply_cached(weight: Tensor, x: Tensor, multiply: Multiply) -> Tensor:
    """Return `multiply(x)`, which must depend only on `weight` and on each row of `x` by itself."""
    return _interceptor.get()(weight, x, multiply)


@contextmanager
def _install_interceptor(interceptor: Interceptor) -> Iterator[None]:
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


class _CachedOutputs:
    """The outputs of one weight's matrix products, in call order."""

    def __init__(self) -> None:
        self.hashes: list[np.ndarray] = []
        self.outputs: list[Tensor] = []
        self.released_row_count = 0

    def append_output(self, hashes: np.ndarray, output: Tensor) -> None:
        self.hashes.append(hashes)
        self.outputs.append(output)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        return np.unique(np.concatenate(self.hashes), return_index=True)

    def find_rows(self, hashes: np.ndarray) -> np.ndarray:
        """Return the row of each of `hashes` in the retained outputs, or a negative value on a miss."""
        cached_hashes, rows = self._index
        indices = cached_hashes.searchsorted(hashes).clip(max=len(cached_hashes) - 1)
        return np.where(cached_hashes[indices] == hashes, rows[indices] - self.released_row_count, -1)

    def consume_rows(self, rows: np.ndarray) -> Tensor:
        """Return `rows`. The learner reads time steps in the sampler's order, so earlier outputs are released."""
        count = bisect_right(list(accumulate(map(len, self.outputs))), rows.max()) + 1
        table = torch.cat(self.outputs[:count]) if count > 1 else self.outputs[0]
        del self.outputs[:count]
        self.released_row_count += len(table)
        return table.index_select(0, torch.from_numpy(rows))


class MatmulCache:
    """Rows are keyed by a hash of their input, so the cache is transparent to generators. A miss is computed."""

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self.is_enabled = False
        self.version = -1
        self.entries: dict[int, _CachedOutputs] = defaultdict(_CachedOutputs)

    def enable_recording(self) -> None:
        """Called by a learner before any rollout, so that a resumed run rounds as an uninterrupted one does."""
        self.is_enabled = not self.weights.is_cuda  # on a GPU the lookup would synchronize with the host

    @contextmanager
    def record_outputs(self) -> Iterator[None]:
        """Record nothing unless a learner enabled the cache, so an actor in its own process has no overhead."""
        self.entries.clear()
        if self.is_enabled:
            self.version = self.weights._version
            with _install_interceptor(self._record_output):
                yield
        else:
            yield

    @contextmanager
    def reuse_outputs(self) -> Iterator[None]:
        """Consume the recorded outputs, unless the weights have changed since."""
        if self.version != self.weights._version:
            self.entries.clear()
        with _install_interceptor(self._reuse_output):
            yield
        self.entries.clear()

    def _record_output(self, weight: Tensor, x: Tensor, multiply: Multiply) -> Tensor:
        output = multiply(x)
        self.entries[weight.data_ptr()].append_output(hash_rows(x), output)
        return output

    def _reuse_output(self, weight: Tensor, x: Tensor, multiply: Multiply) -> Tensor:
        if not (entry := self.entries.get(weight.data_ptr())):
            return multiply(x)
        rows = entry.find_rows(hash_rows(x))
        missing = torch.from_numpy(np.flatnonzero(rows < 0))
        if len(missing) >= len(x) / 2:
            return multiply(x)
        output = entry.consume_rows(rows.clip(min=0))
        return output.index_copy_(0, missing, multiply(x[missing])) if len(missing) else output
