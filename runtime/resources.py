"""The allocation of a cluster's GPUs and cores to learners, actors and the validator."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ..configs.cluster import Cluster

# The part of a shared GPU that is left for actors, in units of one learner's fraction. At 1 or more, Ray would
# place another learner there while the next GPU is idle.
ACTOR_GPU_RESERVE = 2 / 3
HEAD_RESOURCE = "node:__internal_head__"


@dataclass(frozen=True)
class ResourcePlan:
    learner_gpus: float
    actor_gpus: float  # also the validator's fraction
    fitting_actors: int  # how many fit after the learners are placed; negative if the learners do not fit
    useful_actors: int  # the maximum number of outstanding rollout requests


def plan_resources(cluster: Cluster, resources: Mapping[str, float], max_lag: int) -> ResourcePlan:
    """Allocate `resources`, which is `ray.cluster_resources()`."""
    gpu_count, learner_count = int(resources.get("GPU", 0)), cluster.learners
    useful_actors = (max_lag + 1) * learner_count
    learner_gpus, actor_gpus = cluster.learner_gpus, cluster.actor_gpus
    if learner_gpus == "auto":
        reserve = 0 if gpu_count > learner_count or actor_gpus == 0 else ACTOR_GPU_RESERVE
        learner_gpus = _divide_gpu(1, math.ceil(learner_count / gpu_count) + reserve) if gpu_count else 0

    # Ray packs fractional requests first-fit.
    free_fractions, unplaced_count = [1.0] * gpu_count, 0
    for _ in range(learner_count if learner_gpus else 0):
        index = next((index for index, free in enumerate(free_fractions) if _count_slots(free, learner_gpus)), None)
        if index is None:
            unplaced_count += 1
        else:
            free_fractions[index] -= learner_gpus
    if actor_gpus == "auto":
        max_free, worker_count = max(free_fractions, default=0), max(useful_actors, cluster.actors) + 1
        actor_gpus = _divide_gpu(max_free, math.ceil(worker_count / free_fractions.count(max_free))) if gpu_count else 0

    fitting_actors = _count_slots(resources.get("CPU", 0) - learner_count * cluster.learner_cpus, cluster.actor_cpus)
    if actor_gpus:
        fitting_actors = min(fitting_actors, sum(_count_slots(free, actor_gpus) for free in free_fractions) - 1)
    return ResourcePlan(learner_gpus, actor_gpus, -1 if unplaced_count else fitting_actors, useful_actors)


def select_validator_labels(nodes: Iterable[Mapping[str, Any]], num_gpus: float) -> dict[str, str]:
    """Return a Ray label selector that keeps the validator on worker nodes. `nodes` is `ray.nodes()`.

    It excludes nodes without CPUs, and the head if another node is suitable. With a CPU reservation instead,
    the validator and the default workers would not fit on one core.
    """
    resources = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    suitable = {node for node, totals in resources.items() if totals.get("CPU") and totals.get("GPU", 0) >= num_gpus}
    worker_nodes = {node for node in suitable if HEAD_RESOURCE not in resources[node]}
    excluded = sorted(resources.keys() - (worker_nodes or suitable))
    return {"ray.io/node-id": f"!in({','.join(excluded)})"} if excluded else {}


def list_actor_count_warnings(actor_count: int, fitting_actors: int, useful_actors: int) -> list[str]:
    warnings = []
    if actor_count > fitting_actors:
        warnings.append(f"Only {max(0, fitting_actors)} actors fit the cluster now. The others wait for resources.")
    if actor_count > useful_actors:
        warnings.append(f"The lag bound keeps at most {useful_actors} actors busy. Raise rl.max_lag or learners.")
    return warnings


def _divide_gpu(fraction: float, part_count: float) -> float:
    """Return `fraction / part_count`, rounded down to Ray's precision so that all the parts fit."""
    return math.floor(fraction / part_count * 1e4 + 1e-6) / 1e4


def _count_slots(available: float, requested: float) -> int:
    return math.floor(available / requested + 1e-6)


def compute_learner_threads(cluster: Cluster, core_count: int, local_learner_count: int, is_contended: bool) -> int:
    """Return a learner's torch thread count. `is_contended` is whether actors or the validator are busy."""
    if cluster.threads != "auto":
        return cluster.threads
    # Actors use about a quarter of the CPU time. A learner thread that shares a core with one delays its OpenMP team.
    reserved_cores = max(core_count // 4, cluster.address == "local") if is_contended else 0
    return max(1, (core_count - reserved_cores) // local_learner_count)


def compute_actor_threads(cluster: Cluster, core_count: int) -> int:
    if cluster.threads != "auto":
        return cluster.threads
    return max(1, int(cluster.actor_cpus), core_count // 4 // cluster.actors)
