"""The assignment of logged keys to charts, shared by the web page, the Ray gauges and the Grafana dashboard."""

import re
from functools import cache
from typing import NamedTuple

# Logged per row but displayed cumulatively, so that downsampling cannot hide a rare event.
COUNTER_PATTERN = "dropped/.+|reissued|skipped_updates"


class Chart(NamedTuple):
    name: str
    section: str
    title: str
    key_pattern: str  # a regular expression whose group, if any, is the curve's label
    note: str
    scale: int = 1

    def get_label(self, key: str) -> str:
        match = re.fullmatch(self.key_pattern, key)
        return match[match.lastindex] if match and match.lastindex else key


# fmt: off
CHARTS = [
    Chart("reward", "Learning", "Reward", "reward/(sampled|greedy)", "Sampled captions, and the greedy caption"),
    Chart("validation_cider", "Learning", "Validation CIDEr", "val/(CIDEr)", "×100, as in papers", scale=100),
    Chart("reward_term", "Learning", "Reward terms", "reward/(.+)",
          "A reward model is still training, so its term need not increase"),
    Chart("accuracy", "Learning", "Discriminator accuracy", "accuracy/(.+)",
          "Real against generated captions; 0.5 is chance"),
    Chart("entropy", "Learning", "Entropy", "entropy", "Nats per word of sampled captions"),
    Chart("length", "Learning", "Caption length", "length|val/length", "Words, in training and in validation"),
    Chart("throughput", "System", "Throughput", "images_per_second", "Training images per second"),
    Chart("actor_throughput", "System", "Throughput per actor", "actor/(.+)/images_per_second",
          "Rollout images per second"),
    Chart("waiting", "System", "Idle time", "wait/(.+)", "Fraction of time; an idle learner needs more actors"),
    Chart("lag", "System", "Policy lag", "lag|lag_max", "Updates between generating a rollout and training on it"),
    Chart("off_policy", "System", "Off-policy correction", "log_ratio|clipped",
          "Divergence of the learner's policy from the actors'"),
    Chart("faults", "System", "Faults", COUNTER_PATTERN, "Cumulative counts"),
    Chart("loss", "Diagnostics", "Loss", "loss/(.+)", "In RL, the generator's loss does not measure progress"),
    Chart("gradient_norm", "Diagnostics", "Gradient norm", "grad_norm/(.+)", "By objective, before clipping"),
    Chart("advantage", "Diagnostics", "Advantage", "advantage/(.+)",
          "Reward minus its baseline; a negative mean is normal"),
    Chart("reward_spread", "Diagnostics", "Standard deviation of reward terms", "reward_spread/(.+)",
          "Over one image's captions; a constant term gives no gradient"),
    Chart("match", "Diagnostics", "Reward model validation accuracy", "val/match/(.+)",
          "An image's own caption ranked above another image's"),
    Chart("validation_reward", "Diagnostics", "Validation reward", "val/(reward(?:/.+)?)",
          "The terms without a trained model, and their weighted sum"),
    Chart("bad_endings", "Diagnostics", "Bad endings", "val/(bad_endings)",
          "Fraction of validation captions that end like “with a”"),
    Chart("other", "Diagnostics", "Other values", ".+", ""),
]
# fmt: on


@cache
def find_chart(key: str) -> Chart:
    """Return the first chart whose `key_pattern` matches `key`."""
    return next(chart for chart in CHARTS if re.fullmatch(chart.key_pattern, key, re.DOTALL))


def is_counter(key: str) -> bool:
    return find_chart(key).key_pattern == COUNTER_PATTERN
