"""The interface of an objective, and the generator's two."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..configs.schema import Recipe
from ..models.batch import BatchLoader, ImageBatch
from ..models.model_set import ModelSet
from ..models.token_bridge import TokenBridge
from ..replay.buffer import ReplayBuffer
from ..replay.messages import Rollout
from . import losses


@dataclass
class TrainingBatch:
    """One learner's shard of one update."""

    images: np.ndarray
    rollout: Rollout | None
    seed: int  # equal for all learners


class Loss(NamedTuple):
    total: Tensor
    size: Tensor | int  # the number of terms that `total` sums
    metrics: Mapping[str, Tensor] = {}
    selected_captions: Tensor | None = None  # [B, K, T], which join the samples in the replay buffer


class Objective(ABC):
    """`load_inputs` gathers arrays on the host. `compute_loss` gets them as tensors on the model's device."""

    uses_replay = False  # whether it trains on the replay buffer instead of the latest rollout

    def __init__(self, name: str, recipe: Recipe, models: ModelSet, loader: BatchLoader, buffer: ReplayBuffer) -> None:
        self.name, self.recipe, self.models, self.loader, self.buffer = name, recipe, models, loader, buffer
        self.model: Any = models.modules[name]

    @abstractmethod
    def load_inputs(self, batch: TrainingBatch, rng: np.random.Generator) -> tuple[Any, ...]: ...

    @abstractmethod
    def compute_loss(self, *inputs: Any) -> Loss: ...

    def load_references(self, ids: np.ndarray, seed: int, tokenizer: Any) -> np.ndarray:
        """Return [B, recipe.references, T] ids of `tokenizer`. `seed` selects among an image's surplus captions."""
        bridge = TokenBridge(tokenizer, self.loader.corpus)
        return bridge.encode_references(ids, self.recipe.max_length, self.recipe.references, seed)


class LikelihoodObjective(Objective):
    def load_inputs(self, batch: TrainingBatch, rng: np.random.Generator) -> tuple[Any, ...]:
        return self.loader.load_images(batch.images), self.load_references(
            batch.images, batch.seed, self.model.tokenizer
        )

    def compute_loss(self, images: ImageBatch, references: Tensor) -> Loss:
        generator = self.model.train()
        log_probs, mask, mean_log_probs = generator.compute_log_probs(generator.encode_images(images), references)
        return Loss(losses.compute_likelihood_loss(log_probs, mean_log_probs, self.recipe.mle.smoothing), mask.sum())


class PolicyGradientObjective(Objective):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.models.matmul_cache.enable_recording()

    def load_inputs(self, batch: TrainingBatch, rng: np.random.Generator) -> tuple[Any, ...]:
        rollout = batch.rollout
        assert rollout
        return (
            self.loader.load_images(batch.images),
            rollout.tokens.astype(np.int64),
            rollout.log_probs,
            rollout.advantages,
        )

    def compute_loss(self, images: ImageBatch, tokens: Tensor, behaviour_log_probs: Tensor, advantages: Tensor) -> Loss:
        generator, settings = self.model.eval(), self.recipe.rl  # dropout would make it differ from the sampling policy
        with self.models.matmul_cache.reuse_outputs():
            log_probs, mask, _ = generator.compute_log_probs(
                generator.encode_images(images, settings.temperature), tokens
            )
        log_ratio = (log_probs - behaviour_log_probs) * mask
        with torch.no_grad():
            metrics = {
                "log_ratio": log_ratio.abs().sum() / mask.sum(),
                "clipped": ((log_ratio.exp() - 1).abs() > settings.clip).sum() / mask.sum(),
            }
        total = losses.compute_clipped_policy_loss(log_ratio, advantages * mask, settings.clip)
        return Loss(total, tokens[..., 0].numel(), metrics)
