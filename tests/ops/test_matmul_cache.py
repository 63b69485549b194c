"""A learner that reuses the sampler's matrix products, against one that computes them."""

import weakref

import numpy as np
import pytest
import torch

from duelcap.learner.objectives import TrainingBatch
from duelcap.ops import linear
from duelcap.ops.matmul_cache import MatmulCache, apply_cached

IMAGE_IDS = np.arange(8)


@pytest.fixture
def make_replicas(make_components):
    def make_replicas(*arguments):
        """Return two sets of components with equal weights. Tests generate rollouts only with the first."""
        replicas = make_components(*arguments), make_components(*arguments)
        for replica in replicas:
            replica.learner.begin_stage("rl", reset_state=True)
        return replicas

    return make_replicas


def compute_update(replica, rollout):
    """Return the metrics and the generator's first moment after one update with learning rate 0."""
    metrics = replica.learner.update_models(TrainingBatch(IMAGE_IDS, rollout, 0), lr_multiplier=0)
    return metrics, replica.learner.optimizers["generator"].adamw.exp_avg


def assert_equal_updates(replicas, rollout):
    cached, uncached = (compute_update(replica, rollout) for replica in replicas)
    assert uncached[1].any()
    torch.testing.assert_close(cached, uncached, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("recipe", ["scst", "idgan", "scgan", "best"])
def test_cached_gradients_match_uncached_gradients(make_replicas, ragged_corpus, recipe):
    replicas = make_replicas(ragged_corpus, recipe, "rl.temperature=0.7")
    assert_equal_updates(replicas, replicas[0].generate_rollout(IMAGE_IDS, seed=1))


def test_cache_misses_are_computed(make_replicas, ragged_corpus):
    replicas = make_replicas(ragged_corpus, "scst")
    rollout = replicas[0].generate_rollout(IMAGE_IDS, seed=1)
    rollout.tokens[1:] = replicas[0].generate_rollout(IMAGE_IDS, seed=2).tokens[1:]
    assert_equal_updates(replicas, rollout)


def test_weight_change_invalidates_cache(make_replicas, ragged_corpus):
    replicas = make_replicas(ragged_corpus, "scst")
    rollout = replicas[0].generate_rollout(IMAGE_IDS, seed=1)
    for replica in replicas:
        scaled = {key: value * (1.5 if "weight" in key else 1) for key, value in replica.learner.get_weights().items()}
        replica.learner.load_weights(scaled, "scaled weights")
    assert_equal_updates(replicas, rollout)


@pytest.mark.usefixtures("bfloat16_emulation")
@pytest.mark.parametrize("recipe", ["scst", "best"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cache_serves_95_percent_of_forward_rows(make_replicas, scenes_corpus, monkeypatch, recipe, precision):
    replicas = make_replicas(scenes_corpus, recipe, f"precision={precision}")
    rollout, row_counts, apply_linear = replicas[0].generate_rollout(IMAGE_IDS, seed=1), [], linear._apply_linear

    def count_forward_rows(x, weight, *bias):
        row_counts[-1] += len(x) * len(bias)  # only the forward pass provides `bias`
        return apply_linear(x, weight, *bias)

    monkeypatch.setattr(linear, "_apply_linear", count_forward_rows)
    for replica in replicas:
        row_counts.append(0)
        compute_update(replica, rollout)
    assert row_counts[0] < row_counts[1] / 20


def test_cache_releases_consumed_outputs():
    weight, step_inputs = torch.randn(4, 3), torch.randn(3, 5, 3)
    cache, computed_row_counts = MatmulCache(weight), []

    def apply_layer(x):
        return apply_cached(weight, x, lambda rows: computed_row_counts.append(len(rows)) or rows @ weight.T)

    cache.enable_recording()
    with cache.record_outputs():
        outputs = [weakref.ref(apply_layer(x)) for x in step_inputs]
    with cache.reuse_outputs():
        for consumed_count, x in enumerate(step_inputs[:2], 1):
            torch.testing.assert_close(apply_layer(x[[3, 0, 1]]), x[[3, 0, 1]] @ weight.T)
            assert [output() is None for output in outputs] == [index < consumed_count for index in range(3)]
        partly_released = torch.cat([step_inputs[2], step_inputs[0, :2]])
        torch.testing.assert_close(apply_layer(partly_released), partly_released @ weight.T)
    assert computed_row_counts == [5, 5, 5, 2]
