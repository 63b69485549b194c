"""Reconciles a run's worker processes with the requested counts until the run is finished or stopped."""

import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..configs.cluster import Cluster
from ..errors import UserError
from ..monitor.log import read_last_training_row
from ..monitor.terminal import log_message
from ..storage.run import Run
from .broker import Broker
from .control import ERROR_LOG, RunControl
from .coordinator import Coordinator
from .gpu_assignment import UnusableGpuError
from .resources import list_actor_count_warnings, plan_resources, select_validator_labels
from .restart_policy import RestartPolicy, describe_crash, get_cause, get_traceback, is_worker_exception
from .watchdog import Stall, get_stall_timeout
from .worker_handle import WorkerHandle
from .workers import ActorProcess, LearnerProcess, ValidatorProcess, WorkerConfig, get_rendezvous_path

POLL_SECONDS = 0.5
CHECKPOINT_TIMEOUT_SECONDS = 600  # for the checkpoint after an error; the wait ends earlier if the learners stall


class Supervisor:
    def __init__(self, run: Run, cluster: Cluster, broker: Broker, control: RunControl) -> None:
        self.run, self.cluster, self.broker, self.control = run, cluster, broker, control
        self.restart_policy, self.max_step = RestartPolicy(), 0
        self.learners: list[WorkerHandle] = []
        self.actors: dict[str, WorkerHandle] = {}
        self.validator: WorkerHandle | None = None
        self.validator_labels: dict[str, str] = {}
        self.is_trained = self.has_had_gpu = self.has_used_gpu = False
        self.stall_timeout = get_stall_timeout()
        self.stalls: dict[str, Stall | None] = {}
        self.printed_devices: set[str] = set()

    def supervise_run(self) -> bool:
        """Return True when the run is finished, and False when it was stopped."""
        self._update_plan()
        if self.cluster.address == "local" and self.plan.fitting_actors < 1:
            raise UserError(
                f"learners={self.cluster.learners} and one actor do not fit this machine. Lower learners, "
                "learner_cpus, learner_gpus, actor_cpus or actor_gpus."
            )
        for warning in list_actor_count_warnings(
            self.cluster.actors, self.plan.fitting_actors, self.plan.useful_actors
        ):
            log_message(warning)
        self._start_coordinator()
        try:
            while True:
                try:
                    self._reconcile_processes()
                except UnusableGpuError as error:
                    self._fall_back_to_cpu(error)
                if self.is_trained and self.validator and self.validator.has_returned():
                    return True
                if self.control.should_stop() and self._stop_learners():
                    return False
                time.sleep(POLL_SECONDS)
        except KeyboardInterrupt:
            raise
        except BaseException:
            with suppress(RayError):  # the failure of a disconnected cluster must not mask the original error
                self._checkpoint_learners()
            raise
        finally:
            self._kill_learners()
            self._drain_actors()
            self._kill_processes()
            self.broker.delete_keys()

    def _reconcile_processes(self) -> None:
        self._update_plan()
        if error := self.coordinator.get_error():
            self._record_crash("coordinator", error)
            self._checkpoint_learners()
            self._kill_processes()
            self._start_coordinator()
        with suppress(RayActorError):  # the next iteration replaces the coordinator
            if self.broker.poll_recovery(self.coordinator.actor):
                self._notify_message_loss()
        for process in (*self._list_workers(), self.coordinator):
            process.poll_placement()
        self._check_health()
        self._reconcile_learners()
        self._reconcile_validator()
        self._reconcile_actors()
        self._report_status()

    def _update_plan(self) -> None:
        resources = ray.cluster_resources()
        # If the last GPU node is removed, the workers wait for another instead of silently continuing on CPUs.
        self.has_had_gpu |= resources.get("GPU", 0) > 0
        resources["GPU"] = max(resources.get("GPU", 0), self.has_had_gpu)
        self.plan = plan_resources(self.cluster, resources, self.run.recipe.rl.max_lag)

    def _check_health(self) -> None:
        """Report each worker's stall, and print each device once per role."""
        stalls = {worker.name: worker.check_health(self.stall_timeout) for worker in self._list_workers()}
        self.control.report_stalls(dict.fromkeys(self.stalls) | stalls)
        self.stalls = stalls
        for worker in self._list_workers():
            if worker.health and worker.health.device:
                self.has_used_gpu |= worker.health.device != "cpu"
                line = f"{worker.role.capitalize()} device: {worker.health.device_description}"
                if line not in self.printed_devices:
                    self.printed_devices.add(line)
                    log_message(line)

    def _fall_back_to_cpu(self, error: UnusableGpuError) -> None:
        """Restart the workers without GPUs if the run is local and has neither requested nor used one, else raise."""
        is_automatic = {self.cluster.learner_gpus, self.cluster.actor_gpus} <= {"auto", 0}
        if self.cluster.address != "local" or not is_automatic or self.has_used_gpu:
            raise UserError(*error.args, "To train on CPUs, add --set learner_gpus=0 --set actor_gpus=0.") from None
        log_message(*error.args, "Continuing on the CPU.")
        self.cluster = self.cluster.model_copy(update={"learner_gpus": 0, "actor_gpus": 0})
        self._kill_processes()
        self._start_coordinator()

    def _start_coordinator(self) -> None:
        # The supervisor's node is the only one whose failure already ends the run.
        affinity = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        # With task events, Ray's head would store a record of every call, and its memory would grow for hours.
        actor = ray.remote(Coordinator).options(num_cpus=0, scheduling_strategy=affinity, enable_task_events=False)
        self.coordinator = WorkerHandle("coordinator", actor.remote()).start_task()
        self.broker.start_private_server(self.coordinator.actor)

    def _spawn_worker(self, process_class: type, name: str, **options: Any) -> WorkerHandle:
        run, broker, coordinator = self.run, self.broker, self.coordinator.actor
        config = WorkerConfig(
            run.path, run.corpus_path, self.cluster, coordinator, broker.url, broker.prefix, self.stall_timeout
        )
        return WorkerHandle(name, ray.remote(process_class).options(max_concurrency=2, **options).remote(name, config))

    def _reconcile_learners(self) -> None:
        tasks = [learner.task for learner in self.learners]
        if any(learner.get_error() for learner in self.learners):
            # When one learner process dies its peers raise, and their exceptions may arrive first.
            ray.wait(tasks, num_returns=len(tasks), timeout=2)
            error = min(filter(None, (learner.get_error() for learner in self.learners)), key=is_worker_exception)
            if self.learners[0].is_stopping:
                summary = self._log_crash("learner", error)
                raise UserError("A learner failed while stopping. The last checkpoint is kept.", summary)
            self._record_crash("learner", error)
            self._kill_learners()
        elif tasks and all(learner.has_returned() for learner in self.learners):
            self.is_trained = all(ray.get(tasks))
            self._kill_learners()
        if not (self.learners or self.is_trained or self.broker.is_disconnected or self.control.should_stop()):
            self.attempt, ranks = self.control.start_attempt(), range(self.cluster.learners)
            options = {"num_cpus": self.cluster.learner_cpus, "num_gpus": self.plan.learner_gpus}
            self.learners = [self._spawn_worker(LearnerProcess, f"learner-{rank}", **options) for rank in ranks]
            # Ray resolves these arguments first, so no task starts before every learner is placed.
            peers = [learner.process_info_reference for learner in self.learners]
            for rank, learner in enumerate(self.learners):
                learner.start_task(self.attempt, rank, *peers)

    def _reconcile_validator(self) -> None:
        if self.validator and (
            (error := self.validator.get_error()) or self._has_overdue_learner() or self._has_stale_labels()
        ):
            if error:
                self._record_crash("validator", error)
            self.validator.kill_process()
            self.validator = None
        if self.validator is None and (self.is_trained or self._can_spawn_workers()):
            self.validator_labels = select_validator_labels(ray.nodes(), self.plan.actor_gpus)
            options = {"num_cpus": 0, "num_gpus": self.plan.actor_gpus, "label_selector": self.validator_labels}
            self.validator = self._spawn_worker(ValidatorProcess, "validator", **options).start_task()
        if self.validator and self.is_trained:
            self.validator.request_stop()

    def _has_stale_labels(self) -> bool:
        """Return whether the validator is unplaced and the cluster's nodes have changed since it was spawned."""
        if not (self.validator and self.validator.is_overdue):
            return False
        return self.validator_labels != select_validator_labels(ray.nodes(), self.plan.actor_gpus)

    def _reconcile_actors(self) -> None:
        target_names = [f"actor-{index}" for index in range(self._compute_target_actor_count())]
        for name, actor in list(self.actors.items()):
            if name not in target_names:
                actor.request_stop()  # it completes its current request first
            if error := actor.get_error():
                self._record_crash(name, error)
                self._notify_message_loss()
            if error or actor.has_returned() or (actor.is_stopping and not actor.process_info):
                self.actors.pop(name).kill_process()
        options = {"num_cpus": self.cluster.actor_cpus, "num_gpus": self.plan.actor_gpus}
        for name in target_names:
            if name not in self.actors and self._can_spawn_workers():
                actor = self._spawn_worker(ActorProcess, name, scheduling_strategy="SPREAD", **options)
                self.actors[name] = actor.start_task()

    def _compute_target_actor_count(self) -> int:
        if self.is_trained or self._has_overdue_learner() or all(stage.name == "mle" for stage in self.run.stages):
            return 0
        requested_count = self.control.get_requested_actor_count() or self.cluster.actors
        # On a cluster, pending actors are the demand that makes Ray's autoscaler add nodes.
        return min(requested_count, self.plan.fitting_actors) if self.cluster.address == "local" else requested_count

    def _stop_learners(self) -> bool:
        """Request a checkpoint, and return whether the wait is over. Do not block: an update may need the actors."""
        for learner in self.learners:
            learner.request_stop()
        is_stalled = any(self.stalls.get(learner.name) for learner in self.learners)
        return not self._are_learners_placed() or (is_stalled and self._are_learners_inactive())

    def _checkpoint_learners(self) -> None:
        """Request a checkpoint, and block until every learner has ended or stalled, or the timeout expires."""
        deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
        while self._are_learners_placed() and time.monotonic() < deadline:
            self.control.should_stop()  # records the launcher's heartbeat
            for learner in self.learners:
                if learner.get_error():
                    learner.kill_process()  # aborts its peers' collective operation, so that they checkpoint
                else:
                    learner.request_stop()
            self._check_health()
            if self._are_learners_inactive():
                return
            time.sleep(POLL_SECONDS)

    def _are_learners_inactive(self) -> bool:
        return all(learner.has_ended() or self.stalls.get(learner.name) for learner in self.learners)

    def _are_learners_placed(self) -> bool:
        return bool(self.learners) and all(learner.process_info for learner in self.learners)

    def _can_spawn_workers(self) -> bool:
        return self._are_learners_placed() and not self.broker.is_disconnected

    def _has_overdue_learner(self) -> bool:
        """Return whether a learner's placement has timed out, in which case the other workers are preempted."""
        return any(learner.is_overdue for learner in self.learners)

    def _notify_message_loss(self) -> None:
        for learner in self.learners:
            learner.actor.record_message_loss.remote()

    def _record_crash(self, name: str, error: RayError) -> None:
        """Log the crash of the process `name`, and raise if it must not be restarted."""
        self.max_step = max(self.max_step, (read_last_training_row(self.run.path) or {}).get("step", 0))
        if isinstance(cause := get_cause(error), UnusableGpuError):
            raise cause
        summary = self._log_crash(name, error)
        self.restart_policy.record_crash(name, error, self.max_step)
        self.control.count_restart()
        log_message(f"{summary}; restarting it. Details: {self.run.path / ERROR_LOG}")

    def _log_crash(self, name: str, error: RayError) -> str:
        summary = describe_crash(name, error)
        self.control.record_error(summary, get_traceback(error))
        return summary

    def _list_workers(self) -> list[WorkerHandle]:
        return [*self.learners, *self.actors.values(), *filter(None, [self.validator])]

    def _report_status(self) -> None:
        self.control.update_status(
            workers=[worker.to_json() for worker in (*self.learners, *self.actors.values()) if worker.process_info],
            validator=self.validator.to_json() if self.validator and self.validator.process_info else None,
            hub=self.coordinator.process_info,
            redis_pid=self.broker.pid,
            actors_asked=self.control.get_requested_actor_count() or self.cluster.actors,
            fitting_actors=max(0, self.plan.fitting_actors),
            useful_actors=self.plan.useful_actors,
        )

    def _kill_learners(self) -> None:
        for learner in self.learners:
            learner.kill_process()
            get_rendezvous_path(self.run.path, self.attempt).unlink(missing_ok=True)
        self.learners = []

    def _drain_actors(self) -> None:
        """Wait for the actors to return. `ray.kill` is asynchronous, so an actor could recreate deleted Redis keys."""
        actors = [actor for name, actor in self.actors.items() if actor.process_info and not self.stalls.get(name)]
        for actor in actors:
            actor.request_stop()
        if actors:
            ray.wait([actor.task for actor in actors], num_returns=len(actors), timeout=10)

    def _kill_processes(self) -> None:
        self._kill_learners()
        for process in (*self._list_workers(), self.coordinator):
            process.kill_process()
        self.actors, self.validator = {}, None
