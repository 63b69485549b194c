"""The Ray actors that host the trainer, the rollout worker and the validator.

`run_task` is one long call, and the supervisor's short calls run on a second thread. torch is imported inside
`run_task`, after the environment variables are set and the run's paths are known to be readable.
"""

import faulthandler
import os
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import ray

from ..allocator import reduce_gc_frequency
from ..configs.cluster import Cluster
from ..errors import UserError
from ..replay.queues import Queue, RedisQueue
from ..training.transport import Transport
from .broker import wait_for_redis
from .coordinator import CoordinatorQueue, RayWeightStore
from .gpu_assignment import activate_assigned_gpu
from .resources import compute_actor_threads, compute_learner_threads
from .restart_policy import RewardTermError
from .watchdog import Stall, Watchdog, is_environment_frame

if TYPE_CHECKING:
    from ..storage.run import Run

# Idle OpenMP threads spin between kernels, for less than libgomp's default, and never while `contention` throttles.
OPENMP_DEFAULTS = {"GOMP_SPINCOUNT": "50000", "OMP_WAIT_POLICY": "PASSIVE"}
ACTOR_NICENESS = 4  # at this priority two actors share one core, and do not preempt the learner


@dataclass(frozen=True)
class WorkerConfig:
    run_path: Path
    corpus_path: Path
    cluster: Cluster
    coordinator: Any
    redis_url: str | None
    key_prefix: str
    stall_timeout: float

    def open_queue(self, name: str) -> Queue:
        url = self.redis_url
        return RedisQueue(url, self.key_prefix + name) if url else CoordinatorQueue(self.coordinator, name)


@dataclass(frozen=True)
class Health:
    """A worker's reply to the supervisor's periodic health check."""

    stall_timeout: float
    stall: Stall | None = None
    device: str | None = None  # None until torch is imported
    device_description: str | None = None


class WorkerProcess:
    _run_loop: Callable[..., Any]  # defined by each subclass

    def __init__(self, name: str, config: WorkerConfig) -> None:
        reduce_gc_frequency()
        self.name, self.config = name, config
        self.is_stopping, self.message_loss_count = False, 0
        self.watchdog = Watchdog(config.stall_timeout, self._schedule_stack_dump)
        self.health = Health(config.stall_timeout)

    def __repr__(self) -> str:
        return self.name

    def get_process_info(self) -> dict[str, Any]:
        node_id, gpu_ids = ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids()))
        return {"pid": os.getpid(), "host": socket.gethostname(), "node": node_id, "gpus": gpu_ids}

    def request_stop(self) -> None:
        self.is_stopping = True

    def record_message_loss(self) -> None:
        self.message_loss_count += 1

    def get_health(self) -> Health:
        return replace(self.health, stall_timeout=self.watchdog.timeout, stall=self.watchdog.stall)

    def run_task(self, *arguments: Any) -> Any:
        try:
            with self.watchdog:
                return self._run_loop(*arguments)
        except UserError as error:
            *_, (raising_frame, _) = traceback.walk_tb(error.__traceback__)
            if error.__cause__ and is_environment_frame(raising_frame):
                raise RewardTermError(*error.args) from error
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _schedule_stack_dump(self) -> None:
        """Reset faulthandler's timer, which fires even if native code holds the GIL and blocks the watchdog."""
        faulthandler.dump_traceback_later(self.watchdog.timeout, file=2)

    def _should_stop(self) -> bool:
        self.watchdog.record_heartbeat()
        return self.is_stopping

    def _open_run(self, peers: tuple[dict[str, Any], ...] = ()) -> "Run":
        for label, path in (("run directory", self.config.run_path), ("corpus", self.config.corpus_path)):
            if not os.access(path, os.R_OK):
                raise UserError(
                    f"Node {socket.gethostname()} ({ray.util.get_node_ip_address()}) cannot read the {label} "
                    f"{path}. Mount it at that path on every node."
                )
        os.environ.update({name: value for name, value in OPENMP_DEFAULTS.items() if name not in os.environ})
        activate_assigned_gpu(self.get_process_info(), peers)
        from ..hardware import describe_device, get_default_device
        from ..storage.run import Run

        run, device = Run(self.config.run_path), get_default_device()
        description = describe_device(device, run.recipe.precision)
        self.health = replace(self.health, device=str(device), device_description=description)
        return run

    def _open_transport(self) -> Transport:
        config = self.config
        if config.redis_url:
            wait_for_redis(config.redis_url, 10)
        rollout_queues = [config.open_queue(f"rollouts-{rank}") for rank in range(config.cluster.learners)]
        weight_store = RayWeightStore(config.coordinator)
        return Transport(config.open_queue("requests"), rollout_queues, weight_store, lambda: self.message_loss_count)


class ActorProcess(WorkerProcess):
    def _run_loop(self) -> None:
        run = self._open_run()
        from ..training.rollout_worker import RolloutWorker

        os.nice(ACTOR_NICENESS)
        _set_thread_count(compute_actor_threads(self.config.cluster, _count_cores()))
        worker = RolloutWorker(run, self._open_transport(), self.name)
        while not self._should_stop():
            worker.process_request(timeout=1)


class ValidatorProcess(WorkerProcess):
    def _run_loop(self) -> None:
        """Validate snapshots until a stop is requested and none is pending."""
        run = self._open_run()
        from ..training.validator import Validator

        _set_thread_count(compute_actor_threads(self.config.cluster, _count_cores()))
        validator = Validator(run)
        while True:
            is_stopping = self._should_stop()  # read first, so that a snapshot written meanwhile is validated
            if not validator.validate_next_snapshot():
                if is_stopping:
                    return
                time.sleep(0.5)


class LearnerProcess(WorkerProcess):
    def _run_loop(self, attempt: int, rank: int, *peers: dict[str, Any]) -> bool:
        """Return True when finished, and False when stopped. `peers` holds the process info of every rank."""
        run = self._open_run(peers)
        from ..training.trainer import Trainer

        core_count, local_learner_count = _count_cores(), sum(peer["node"] == peers[rank]["node"] for peer in peers)

        def update_thread_count(is_contended: bool) -> None:
            cluster = self.config.cluster
            _set_thread_count(compute_learner_threads(cluster, core_count, local_learner_count, is_contended))

        update_thread_count(False)
        if len(peers) > 1:
            _join_process_group(get_rendezvous_path(run.path, attempt), rank, peers)
        trainer = Trainer(run, self._open_transport(), attempt, rank, len(peers))
        return trainer.train(self._should_stop, update_thread_count)


def get_rendezvous_path(run_path: Path, attempt: int) -> Path:
    """Return the path of the learners' `FileStore`. torch's `TCPStore` would listen on every interface."""
    return run_path / f".group-{attempt}"


def _join_process_group(rendezvous_path: Path, rank: int, peers: tuple[dict[str, Any], ...]) -> None:
    import torch.distributed

    # By default gloo resolves the hostname, which may not give the address that Ray's nodes use.
    address = ray.util.get_node_ip_address()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    # NCCL requires a distinct GPU for each rank.
    gpus = {(peer["node"], gpu_id) for peer in peers for gpu_id in peer["gpus"]}
    backend = "cpu:gloo,cuda:nccl" if len(gpus) == len(peers) else "gloo"
    store = torch.distributed.FileStore(str(rendezvous_path), len(peers))
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=len(peers))


def _count_cores() -> int:
    """Return the smaller of Ray's CPU count for this node, which includes cgroup quotas, and the affinity mask's."""
    node_id = ray.get_runtime_context().get_node_id()
    ray_count = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == node_id)
    affinity_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else ray_count
    return max(1, int(min(ray_count, affinity_count)))


def _set_thread_count(thread_count: int) -> None:
    import torch

    if torch.get_num_threads() != thread_count:
        torch.set_num_threads(thread_count)
