"""The supervisor's handle on one Ray actor. No method blocks on that actor."""

import time
from contextlib import suppress
from typing import Any, Self

import ray
from ray.exceptions import RayError

from ..monitor.terminal import log_message
from .watchdog import Stall
from .workers import Health

PLACEMENT_TIMEOUT_SECONDS = 30  # after this, a process that has not started is assumed to lack resources
HEALTH_CHECK_SECONDS = 1.0
UNRESPONSIVE_MESSAGE = (
    "The process does not reply: it is suspended, unreachable, or in native code that holds the GIL. "
    "In the last case its stack is on standard error."
)


class WorkerHandle:
    def __init__(self, name: str, actor: Any) -> None:
        self.name, self.role, self.actor = name, name.partition("-")[0], actor
        self.process_info_reference = actor.get_process_info.remote()
        self.process_info: dict[str, Any] = {}  # empty until the process has started
        self.is_overdue = self.is_stopping = False
        self.health: Health | None = None
        self._health_reply: ray.ObjectRef | None = None
        self._spawn_time, self._health_request_time = time.monotonic(), 0.0

    def start_task(self, *arguments: Any) -> Self:
        self.task = self.actor.run_task.remote(*arguments)
        return self

    def poll_placement(self) -> None:
        if self.process_info:
            return
        if _is_ready(self.process_info_reference):
            with suppress(RayError):  # `get_error` reports it
                self.process_info, self.is_overdue = ray.get(self.process_info_reference), False
        elif not self.is_overdue and time.monotonic() - self._spawn_time > PLACEMENT_TIMEOUT_SECONDS:
            self.is_overdue = True
            log_message(f"{self.name} has not started yet: no node has its resources free, or its node is overloaded.")

    def check_health(self, default_timeout: float) -> Stall | None:
        """Update `health`, and return the worker's stall if it has one. Call this periodically."""
        if not self.process_info or self.has_ended():
            return None
        elapsed_seconds = time.monotonic() - self._health_request_time
        if self._health_reply is None:
            if elapsed_seconds >= HEALTH_CHECK_SECONDS:
                # With task events, Ray's head would store a record of every call.
                self._health_reply = self.actor.get_health.options(enable_task_events=False).remote()
                self._health_request_time = time.monotonic()
        elif _is_ready(self._health_reply):
            with suppress(RayError):  # `get_error` reports it
                self.health = ray.get(self._health_reply)
            self._health_reply = None
        elif elapsed_seconds > (timeout := self.health.stall_timeout if self.health else default_timeout):
            return Stall(timeout, UNRESPONSIVE_MESSAGE)
        return self.health.stall if self.health else None

    def request_stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            self.actor.request_stop.remote()

    def kill_process(self) -> None:
        ray.kill(self.actor)

    def get_error(self) -> RayError | None:
        if self.has_ended():
            try:
                ray.get(self.task)
            except RayError as error:
                return error
        return None

    def has_ended(self) -> bool:
        return _is_ready(self.task)

    def has_returned(self) -> bool:
        return self.has_ended() and self.get_error() is None

    def to_json(self) -> dict[str, Any]:
        device = (self.health and self.health.device) if self.process_info["gpus"] else "cpu"
        return {"role": self.role, "name": self.name, "device": device, **self.process_info}


def _is_ready(reference: ray.ObjectRef) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])
