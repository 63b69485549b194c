"""Which training states count as healthy. Only those are checkpointed, validated or reported as finished."""

import shlex
from collections import deque
from collections.abc import Mapping

import torch

from ..configs.schema import Recipe
from ..errors import UserError
from ..models.model_set import ModelSet
from ..storage.run import Run

MAX_WEIGHT_RMS = 10.0  # weights are initialised with a standard deviation of at most 1
SKIP_WINDOW = 20  # updates, of which at most half may be skipped
BASELINE_IMAGES, WINDOW_IMAGES = 32, 128  # rollouts averaged at the start of RL, and most recently
COLLAPSE_FRACTION = 0.1  # of CIDEr-D at the start of RL
ZERO_REWARD_UPDATES = 50


class DivergenceError(UserError):
    def __init__(self, run: Run, stage: str, step: int, cause: str, model: str = "generator") -> None:
        group = run.recipe.get_rate_group(stage, model)
        rate = getattr(run.recipe, group).rate
        lower_rate = min(rate / 10, Recipe.model_fields[group].default.rate)
        super().__init__(
            f"Training diverged by step {step:,} ({stage}) with {group}.rate={rate:g}: {cause}. The diverged state "
            f"was not stored. To resume from the last healthy checkpoint, add to the same command: "
            f"--run {shlex.quote(str(run.path))} --set {group}.rate={lower_rate:.3g}"
        )

    def __reduce__(self) -> tuple[type[UserError], tuple[str]]:
        """Ray sends a worker's exception to the supervisor, which needs only the message."""
        return UserError, (str(self),)


class HealthMonitor:
    """Watches one stage. `baseline` is stored in checkpoints, so that resuming does not reset it."""

    def __init__(self, run: Run, models: ModelSet, stage: str, baseline: list[list[float]]) -> None:
        self.run, self.models, self.stage = run, models, stage
        self.baseline = baseline  # [CIDEr-D, total reward] of the stage's first updates
        self.baseline_size = -(-BASELINE_IMAGES // run.recipe.batch_size)
        self.rewards: deque[list[float]] = deque(maxlen=max(3, WINDOW_IMAGES // run.recipe.batch_size))
        self.skips: deque[torch.Tensor] = deque(maxlen=SKIP_WINDOW)
        self.zero_reward_count = self.update_count = 0

    def record_update(self, skipped_count: torch.Tensor, rollout_metrics: Mapping[str, float]) -> None:
        self.skips.append(skipped_count)
        self.update_count += 1
        self.zero_reward_count += rollout_metrics.get("reward/sampled") == rollout_metrics.get("reward/greedy", 1) == 0
        if "reward/cider" in rollout_metrics:
            samples = self.baseline if len(self.baseline) < self.baseline_size else self.rewards
            samples.append([rollout_metrics["reward/cider"], rollout_metrics["reward/sampled"]])

    def check_state(self, step: int, is_stage_end: bool = False) -> None:
        """Raise UserError unless the state after `step` updates is healthy. This waits for the device."""
        for name, weights in self.models.parameters.items():
            rms = float(torch.linalg.vector_norm(weights.flat)) / len(weights.flat) ** 0.5
            if not rms <= MAX_WEIGHT_RMS:
                cause = f"the root mean square of the {name}'s weights is {rms:.3g}"
                raise DivergenceError(self.run, self.stage, step, cause, name)
        skipped_count = int(torch.stack([*self.skips]).count_nonzero()) if self.skips else 0
        if 2 * skipped_count > (len(self.skips) if is_stage_end else SKIP_WINDOW):
            cause = f"the loss or gradient was not finite in {skipped_count} of the last {len(self.skips)} updates"
            raise DivergenceError(self.run, self.stage, step, cause)
        if len(self.rewards) == self.rewards.maxlen:
            (first_cider, first_reward), (cider, reward) = (
                torch.tensor([*samples]).mean(0).tolist() for samples in (self.baseline, self.rewards)
            )
            # A reward that trades CIDEr-D for another term still rises.
            if cider < COLLAPSE_FRACTION * first_cider and reward < first_reward:
                cause = f"the samples' CIDEr-D fell from {first_cider:.3g} to {cider:.3g}, and their reward with it"
                raise DivergenceError(self.run, self.stage, step, cause)
        if self.zero_reward_count == self.update_count >= ZERO_REWARD_UPDATES:
            raise UserError(
                f"Every reward was 0 in the {self.update_count} updates up to step {step:,}, so RL cannot learn. "
                f"Check the terms {', '.join(self.run.recipe.reward)}, or pre-train for longer."
            )
