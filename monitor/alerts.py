"""Warnings about training failures, detected from means over many updates. Each is issued once."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from statistics import fmean

WINDOW_UPDATE_COUNT = 50  # the minimum number of updates that are averaged before a threshold is checked
MONITORED_PREFIXES = ("reward/sampled", "length", "entropy", "advantage/zero_share", "accuracy/")
SKIP_MESSAGE = "An update was skipped: a loss or gradient was not finite. If it recurs, lower the learning rate."


class AlertMonitor:
    def __init__(self) -> None:
        self.alerts: dict[str, str] = {}
        self._violation_counts: Counter[str] = Counter()  # consecutive windows beyond each key's threshold
        self._window: dict[str, list[float]] = defaultdict(list)
        self._update_count = 0
        self._first_means: dict[str, float] = {}  # over the first window of the RL stage
        self._latest_means: dict[str, float] = {}
        self._validations: deque[tuple[int, float]] = deque(maxlen=40)  # (step, CIDEr) since the start of RL
        self._peak: tuple[float, float | None] = (0.0, None)  # the maximum smoothed CIDEr, and the reward at its step

    def record_training(self, stage: str, step: int, update_count: int, values: Mapping[str, float]) -> None:
        if values.get("skipped_updates"):
            self._add_alert("skipped", step, SKIP_MESSAGE)
        if stage != "rl":
            return  # during warm-up against a frozen generator, a discriminator accuracy of 1 is normal
        for key, value in values.items():
            if key.startswith(MONITORED_PREFIXES):
                self._window[key].append(value)
        self._update_count += update_count
        if self._update_count >= WINDOW_UPDATE_COUNT:
            self._latest_means = {key: fmean(window) for key, window in self._window.items()}
            self._first_means = self._latest_means | self._first_means
            self._window.clear()
            self._update_count = 0
            for key, mean in self._latest_means.items():
                if message := self._check_threshold(key, mean):
                    self._add_alert(key, step, message)

    def _check_threshold(self, key: str, mean: float) -> str | None:
        """Return a warning if the window `mean` of `key` has violated its threshold for enough consecutive windows."""
        # Normal self-critical training shortens captions by about a quarter and removes most of the entropy.
        if key == "length" and self._count_violations(key, mean < self._first_means[key] / 2) >= 2:
            return (
                f"Captions have collapsed from {self._first_means[key]:.1f} to {mean:.1f} words. "
                "Check for a reward term that favours short captions, or lower the learning rate."
            )
        if key == "entropy" and self._count_violations(key, mean < 0.02) >= 2:
            return (
                f"Entropy has collapsed to {mean:.3f} nats per word, so sampling is nearly deterministic. "
                "Lower the learning rate, or stop the run."
            )
        if key == "advantage/zero_share" and self._count_violations(key, mean > 0.98) >= 2:
            return (
                f"{mean:.0%} of advantages are zero: sampled rewards equal their baseline, "
                "so the policy gradient is zero. Check that the reward terms vary between samples."
            )
        if key.startswith("accuracy/") and self._count_violations(key, mean > 0.99) >= 4:
            return (
                f"The accuracy of discriminator {key.removeprefix('accuracy/')} has saturated ({mean:.1%}), so its "
                "reward is uninformative. Lower its updates per step or its learning rate."
            )
        return None

    def record_validation(self, stage: str, step: int, cider: float) -> None:
        if stage != "rl":
            self._validations.clear()
        while self._validations and self._validations[-1][0] >= step:
            self._validations.pop()  # the run was restored from an earlier checkpoint
        self._validations.append((step, cider))
        scores = [score for _, score in self._validations]
        reward = self._latest_means.get("reward/sampled")
        # The peak is the score before RL or a mean of three validations, so that one outlier cannot set it.
        smoothed = fmean(scores[-3:])
        if len(scores) == 1 or smoothed > self._peak[0]:
            self._peak = (smoothed, reward)
        if len(scores) < 4 or reward is None:
            return
        peak, peak_reward = self._peak
        if peak_reward is None:
            peak_reward = self._first_means["reward/sampled"]
        # Second differences cancel a linear trend and have 6 times the noise variance. Few samples widen the margin.
        squared_differences = [(a - 2 * b + c) ** 2 for a, b, c in zip(scores, scores[1:], scores[2:])]
        margin = max(0.03 * peak, 0.02, (3 + 4 / len(squared_differences)) * (fmean(squared_differences) / 6) ** 0.5)
        if max(scores[-3:]) < peak - margin and reward > peak_reward:
            message = (
                f"Validation CIDEr has fallen from {100 * peak:.1f} to {100 * smoothed:.1f} (×100) while the "
                f"reward rose from {peak_reward:.3f} to {reward:.3f}, which indicates overfitting or reward hacking. "
                "The best checkpoint is kept; lower the learning rate, or stop the run."
            )
            self._add_alert("validation", step, message)

    def _count_violations(self, key: str, is_violated: bool) -> int:
        self._violation_counts[key] = self._violation_counts[key] + 1 if is_violated else 0
        return self._violation_counts[key]

    def _add_alert(self, key: str, step: int, message: str) -> None:
        self.alerts.setdefault(key, f"Step {step:,}: {message}")
