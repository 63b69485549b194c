"""Weight synchronization from the first learner to the actors. It carries only trainable parameters."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ..configs.schema import Recipe
from ..models.model_set import ModelSet
from .transport import Version, WeightStore

POLL_SECONDS = 0.005


class WeightSynchronizer:
    """A learner calls `publish_weights`, and an actor `wait_for_version`. The selector stays on the learners."""

    def __init__(self, store: WeightStore, models: ModelSet, recipe: Recipe) -> None:
        self.store, self.device = store, models.device
        self.tensors = {
            name: models.parameters[name].flat for name in ("generator", *recipe.reward) if name in models.modules
        }
        self.version: Version = (-1, -1)
        self._executor = ThreadPoolExecutor(1)
        self._publication: Future[None] | None = None

    def is_publishing(self) -> bool:
        """Raise the error of a failed publication, for which actors would otherwise wait indefinitely."""
        if self._publication and self._publication.done():
            self._publication.result()
        return self._publication is not None and not self._publication.done()

    def publish_weights(self, version: Version) -> None:
        """Publish from a thread, so that the next updates do not wait."""
        if self._publication:
            self._publication.result()
        copy_to_host = self.snapshot_weights()
        self._publication = self._executor.submit(lambda: self.store.publish_weights(version, copy_to_host()))

    def wait_for_version(self, min_version: Version, deadline: float) -> bool:
        """Load the newest weights. Return whether they reach `min_version` by the monotonic time `deadline`."""
        while True:
            if newest := self.store.fetch_weights(self.version):
                self.version = newest[0]
                self.load_arrays(newest[1])
            if self.version >= min_version or time.monotonic() > deadline:
                return self.version >= min_version
            time.sleep(POLL_SECONDS)  # another learner's request can arrive before the first learner's weights

    def snapshot_weights(self) -> Callable[[], dict[str, np.ndarray]]:
        """Clone the weights on their device. The returned function copies them to the host, from any thread."""
        clones = {name: tensor.clone() for name, tensor in self.tensors.items()}
        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream())

        def copy_to_host(tensor: Tensor) -> np.ndarray:
            if stream:
                with torch.cuda.stream(stream):
                    tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
            return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()  # NumPy has no bf16

        return lambda: {name: copy_to_host(tensor) for name, tensor in clones.items()}

    def load_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        actual, expected = ({name: len(part) for name, part in parts.items()} for parts in (arrays, self.tensors))
        if actual != expected:
            raise RuntimeError(f"The learner published parameter counts {actual}, and this actor has {expected}.")
        for name, tensor in self.tensors.items():
            source = torch.from_dlpack(arrays[name])  # unlike from_numpy, this accepts Ray's read-only arrays
            tensor.copy_(source.view(torch.bfloat16) if source.dtype == torch.int16 else source)
