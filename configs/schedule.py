"""What each update of a run trains on. All of it follows from the seed and the step, so resuming is exact."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .schema import Recipe

WARMUP_FRACTION = 0.1  # of pre-training, over which the learning rate rises
RL_WARMUP_STEPS = 20  # while Adam's moment estimates are noisy


@dataclass(frozen=True)
class Stage:
    name: str
    start: int
    end: int
    steps_per_epoch: int
    validation_interval: int  # updates
    image_count: int
    seed: int

    def get_epoch(self, step: int) -> int:
        return (step - self.start) // self.steps_per_epoch

    def get_batch(self, step: int) -> np.ndarray:
        """Return indices into the training split. Batches of an epoch differ in size by one at most."""
        order = _get_permutation(self.image_count, self.seed, self.start + self.get_epoch(step) * self.steps_per_epoch)
        index = (step - self.start) % self.steps_per_epoch
        return order[
            index * self.image_count // self.steps_per_epoch : (index + 1) * self.image_count // self.steps_per_epoch
        ]

    def derive_seed(self, step: int, *components: int) -> int:
        return int(
            np.random.SeedSequence([self.seed, step, len(components), *components]).generate_state(1, np.uint64)[0] >> 2
        )

    def compute_lr_multiplier(self, step: int) -> float:
        """Constant after RL's warm-up steps, so that a finished run can be extended."""
        completed, steps = step - self.start, self.end - self.start
        if self.name == "rl":
            return min(1, (completed + 1) / RL_WARMUP_STEPS)
        return min(
            (completed + 1) / math.ceil(WARMUP_FRACTION * steps),
            (steps - completed) / ((1 - WARMUP_FRACTION) * steps),
            1,
        )

    def should_validate(self, step: int) -> bool:
        """Whether the weights are validated after the update `step`."""
        return step + 1 == self.end or (step + 1 - self.start) % self.validation_interval == 0


@lru_cache(maxsize=4)
def _get_permutation(count: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def select_balanced_shard(costs: np.ndarray, rank: int, world_size: int) -> np.ndarray:
    """Return the indices for `rank`, assigning `costs` in descending, serpentine order."""
    rounds, positions = np.divmod(np.arange(len(costs)), world_size)
    return np.argsort(-costs, kind="stable")[np.where(rounds % 2, world_size - 1 - positions, positions) == rank]


def plan_stages(recipe: Recipe, image_count: int) -> list[Stage]:
    """Return the stages that have updates, for a training split of `image_count` images."""
    steps_per_epoch, stages, start = math.ceil(image_count / recipe.batch_size), [], 0
    for name in ("mle", "warmup", "rl") if recipe.reward_model_names else ("mle", "rl"):
        settings = getattr(recipe, name)
        if steps := math.ceil(settings.epochs * steps_per_epoch):
            interval = math.ceil(settings.validate_every * steps_per_epoch)
            stages.append(Stage(name, start, start + steps, steps_per_epoch, interval, image_count, recipe.seed))
            start += steps
    return stages
