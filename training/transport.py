"""The connection between actors and learners. One process and a cluster differ only in its parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..replay.queues import Queue

Version = tuple[int, int]  # the learners' attempt, and the step


class WeightStore(Protocol):
    def publish_weights(self, version: Version, arrays: dict[str, np.ndarray]) -> None:
        """Return once the arrays can be fetched."""

    def fetch_weights(self, newer_than: Version) -> tuple[Version, dict[str, np.ndarray]] | None: ...


@dataclass
class Transport:
    request_queue: Queue
    rollout_queues: Sequence[Queue]  # one for each learner
    weight_store: WeightStore | None  # None when the actor uses the learner's own modules
    count_message_losses: Callable[[], int]  # increases whenever messages may have been lost
