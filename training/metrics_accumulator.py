"""Accumulates the updates between two rows of the metrics log."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from ..replay.messages import Rollout


class MetricsAccumulator:
    def __init__(self) -> None:
        self.start_time = time.monotonic()
        self.update_count = self.image_count = 0
        self.wait_seconds = self.actor_busy_seconds = self.actor_idle_seconds = 0.0
        self.device_metrics: dict[str, list[Tensor]] = defaultdict(list)
        self.metrics: dict[str, list[float]] = defaultdict(list)
        self.actor_image_counts: Counter[str] = Counter()

    def add_update(self, image_count: int, metrics: Mapping[str, Tensor]) -> None:
        self.update_count += 1
        self.image_count += image_count
        for key, value in metrics.items():
            self.device_metrics[key].append(value)

    def add_rollout(self, rollout: Rollout, lag: int | None, world_size: int) -> None:
        """Only rank 0 logs, so its rollouts represent those of all `world_size` learners."""
        for key, value in (rollout.metrics | ({} if lag is None else {"lag": lag})).items():
            self.metrics[key].append(value)
        self.actor_image_counts[rollout.actor_name] += len(rollout.tokens) * world_size
        self.actor_busy_seconds += rollout.busy_seconds
        self.actor_idle_seconds += rollout.idle_seconds

    def build_row(self) -> dict[str, float]:
        metrics = self.metrics | {key: torch.stack(values).tolist() for key, values in self.device_metrics.items()}
        seconds = time.monotonic() - self.start_time  # after the line above, which synchronizes with the device
        row = {key: sum(values) / len(values) for key, values in metrics.items()}
        row |= {"skipped_updates": sum(metrics["skipped_updates"]), "seconds": seconds}
        row["images_per_second"] = self.image_count / seconds
        if "lag" in metrics:
            row["lag_max"] = max(metrics["lag"])
        if self.actor_image_counts:
            row |= {
                f"actor/{name}/images_per_second": count / seconds for name, count in self.actor_image_counts.items()
            }
            row["wait/learner"] = self.wait_seconds / seconds
            row["wait/actor"] = self.actor_idle_seconds / max(self.actor_idle_seconds + self.actor_busy_seconds, 1e-9)
        return row
