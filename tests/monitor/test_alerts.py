import random

import pytest

from duelcap.monitor.alerts import AlertMonitor

NORMAL_VALUES = {"length": 11.0, "entropy": 2.0, "advantage/zero_share": 0.1, "accuracy/classifier": 0.8}


def collect_training_alerts(get_values, update_count=1000, stage="rl"):
    monitor = AlertMonitor()
    for step in range(10, update_count + 1, 10):
        monitor.record_training(stage, step, 10, NORMAL_VALUES | get_values(step))
    return list(monitor.alerts)


def collect_validation_alerts(scores, reward_slope=0.01):
    """Return the alert keys for validation `scores`, of which the first precedes RL."""
    monitor = AlertMonitor()
    monitor.record_validation("warmup", 0, scores[0])
    for index, score in enumerate(scores[1:], 1):
        monitor.record_training("rl", 100 * index, 100, {"reward/sampled": 1 + reward_slope * index})
        monitor.record_validation("rl", 100 * index, score)
    return list(monitor.alerts)


THRESHOLD_VIOLATIONS = [
    ("length", 3.0),
    ("entropy", 0.005),
    ("advantage/zero_share", 1.0),
    ("accuracy/classifier", 1.0),
]


@pytest.mark.parametrize(("key", "value"), THRESHOLD_VIOLATIONS)
def test_alert_requires_consecutive_violations(key, value):
    assert collect_training_alerts(lambda step: {key: value} if step > 500 else {}) == [key]
    assert collect_training_alerts(lambda step: {key: value} if 500 < step <= 560 else {}) == []


def test_typical_self_critical_training_triggers_no_alert():
    def get_typical_values(step):
        progress = step / 1000
        return {"length": 11 - 3 * progress, "entropy": 2 - 1.85 * progress, "advantage/zero_share": 0.8 * progress}

    assert collect_training_alerts(get_typical_values) == []


def test_saturated_accuracy_triggers_no_alert_during_warmup():
    assert collect_training_alerts(lambda step: {"accuracy/classifier": 1.0}, stage="warmup") == []


def test_skipped_update_triggers_alert_outside_rl():
    assert collect_training_alerts(lambda step: {"skipped_updates": int(step == 30)}, stage="mle") == ["skipped"]


@pytest.mark.parametrize("scores", [[0.73, 0.70, 0.69, 0.68], [0.7, 0.75, 0.8, 0.8, 0.8, 0.77, 0.74, 0.7, 0.68]])
def test_validation_alert_requires_increasing_reward(scores):
    assert collect_validation_alerts(scores) == ["validation"]
    assert collect_validation_alerts(scores, reward_slope=-0.01) == []


def test_validation_alert_ignores_single_outlier():
    assert collect_validation_alerts([0.7, 0.71, 0.72, 0.80, 0.73, 0.73, 0.74, 0.74]) == []
    assert collect_validation_alerts([0.7, 0.71, 0.72, 0.50, 0.73, 0.73, 0.74, 0.74]) == []


@pytest.mark.parametrize("noise", [0.01, 0.03])
def test_validation_alert_error_rates_are_below_5_percent(noise):
    def compute_alert_rate(slope):
        rng = random.Random(0)
        runs = ([0.75 + slope * index + rng.gauss(0, noise) for index in range(30)] for _ in range(300))
        return sum(bool(collect_validation_alerts(scores)) for scores in runs) / 300

    assert compute_alert_rate(0) < 0.05
    assert compute_alert_rate(-0.007) > 0.95
