"""The allocation of GPU fractions and threads to workers."""

import pytest
import yaml

from duelcap.configs.cluster import Cluster, load_cluster
from duelcap.runtime.resources import (
    compute_actor_threads,
    compute_learner_threads,
    list_actor_count_warnings,
    plan_resources,
)
from duelcap.runtime.staging import PACKAGE_DIRECTORY


def test_aws_example_workers_fit_its_gpu_node():
    path = PACKAGE_DIRECTORY / "configs/clusters/aws-gpu.yaml"
    cluster_file = load_cluster(path)
    assert cluster_file.uses_jobs_api
    resources = yaml.safe_load(path.read_text())["available_node_types"]["gpu"]["resources"]
    plan = plan_resources(cluster_file.settings, resources, max_lag=4)
    assert plan.fitting_actors >= cluster_file.settings.actors == 4


@pytest.mark.parametrize("gpu_count", [1, 2, 3, 8])
@pytest.mark.parametrize("learner_count", [1, 2, 3])
def test_auto_gpu_fractions_fit_every_useful_worker(gpu_count, learner_count):
    plan = plan_resources(Cluster(learners=learner_count), {"CPU": 64, "GPU": gpu_count}, max_lag=4)
    assert plan.fitting_actors >= plan.useful_actors == 5 * learner_count
    free_units, gpu_indices = [10_000] * gpu_count, []  # Ray counts a GPU as 10,000 units
    for fraction in [plan.learner_gpus] * learner_count + [plan.actor_gpus] * (5 * learner_count + 1):
        assert fraction > 0
        gpu_indices.append(next(index for index in range(gpu_count) if free_units[index] >= round(fraction * 1e4)))
        free_units[gpu_indices[-1]] -= round(fraction * 1e4)
    assert len(set(gpu_indices[:learner_count])) == min(gpu_count, learner_count)


def test_plan_resources_counts_fitting_actors_without_gpus():
    plan = plan_resources(Cluster(), {"CPU": 2}, max_lag=4)
    assert (plan.learner_gpus, plan.actor_gpus, plan.fitting_actors) == (0, 0, 6)
    assert plan_resources(Cluster(learner_gpus=1), {"CPU": 2}, max_lag=4).fitting_actors < 0


def test_actor_count_warns_once_per_exceeded_limit():
    assert [len(list_actor_count_warnings(actor_count, 6, 5)) for actor_count in (5, 6, 7)] == [0, 1, 2]


def test_auto_learner_threads_reserve_cores_for_busy_workers(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert compute_learner_threads(Cluster(), 16, 1, False) == 16
    assert [compute_learner_threads(Cluster(), 2, 1, is_contended) for is_contended in (False, True)] == [2, 1]
    assert compute_learner_threads(Cluster(address="auto"), 2, 1, True) == 2  # the actors may be on other nodes
    assert compute_learner_threads(Cluster(), 16, 1, True) + 2 * compute_actor_threads(Cluster(), 16) == 16


def test_omp_num_threads_overrides_auto_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert compute_learner_threads(Cluster(), 16, 1, False) == compute_actor_threads(Cluster(), 16) == 3
