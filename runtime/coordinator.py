"""The Ray actor that holds the latest weights, and the queues of a run without Redis, with its clients."""

import asyncio
import os
import subprocess
import time
from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

import numpy as np
import ray
from ray.exceptions import ObjectLostError

from ..training.transport import Version


class Coordinator:
    def __init__(self) -> None:
        self._latest: tuple[Version, ray.ObjectRef] | None = None
        self._queues: dict[str, deque[bytes]] = defaultdict(deque)
        self._condition = asyncio.Condition()
        self._redis: subprocess.Popen[bytes] | None = None

    async def run_task(self) -> None:
        """Block indefinitely, so that the supervisor detects this process's exit as it does a worker's."""
        await asyncio.Event().wait()

    async def publish_weights(self, weights: tuple[Version, ray.ObjectRef]) -> None:
        # Only the latest version is referenced, so Ray frees the others instead of spilling them to disk.
        if self._latest is None or weights[0] >= self._latest[0]:
            self._latest = weights

    async def fetch_weights(self, newer_than: Version) -> tuple[Version, ray.ObjectRef] | None:
        return self._latest if self._latest and self._latest[0] > newer_than else None

    async def put_message(self, queue: str, message: bytes) -> None:
        async with self._condition:
            self._queues[queue].append(message)
            self._condition.notify_all()

    async def pop_message(self, queue: str) -> bytes | None:
        return self._queues[queue].popleft() if self._queues[queue] else None

    async def wait_for_message(self, queue: str, timeout: float) -> None:
        """Wait without removing the message, which would be lost if the caller exited during the call."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._condition:
                await self._condition.wait_for(lambda: self._queues[queue])

    async def start_redis(self, program: str, port: int, password: str) -> int:
        """Start the private Redis unless it is running, and return its pid. Ray kills it with this actor."""
        if self._redis is None or self._redis.poll() is not None:
            # The password is passed on stdin, because every local user can read a process's command line.
            self._redis = subprocess.Popen([program, "-"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
            assert self._redis.stdin
            with self._redis.stdin as settings:
                settings.write(f'bind 127.0.0.1\nport {port}\nrequirepass {password}\nsave ""\n'.encode())
        return self._redis.pid

    async def get_process_info(self) -> dict[str, Any]:
        return {"pid": os.getpid()}


class CoordinatorQueue:
    def __init__(self, coordinator: Any, name: str) -> None:
        self._coordinator, self._name = coordinator, name

    def put(self, message: bytes) -> None:
        ray.get(self._coordinator.put_message.remote(self._name, message))

    def get(self, timeout: float) -> bytes | None:
        deadline = time.monotonic() + timeout
        while (message := ray.get(self._coordinator.pop_message.remote(self._name))) is None:
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                break
            ray.get(self._coordinator.wait_for_message.remote(self._name, remaining_seconds))
        return message


class RayWeightStore:
    """Weights in Ray's object store. NumPy arrays are transferred once per node and read without a copy."""

    def __init__(self, coordinator: Any) -> None:
        self._coordinator = coordinator

    def publish_weights(self, version: Version, arrays: dict[str, np.ndarray]) -> None:
        # Ray does not resolve a reference inside a tuple, so the coordinator never receives the arrays.
        ray.get(self._coordinator.publish_weights.remote((version, ray.put(arrays))))

    def fetch_weights(self, newer_than: Version) -> tuple[Version, dict[str, np.ndarray]] | None:
        latest = ray.get(self._coordinator.fetch_weights.remote(newer_than))
        with suppress(ObjectLostError):  # the owning learner has exited, and its replacement publishes again
            return latest and (latest[0], ray.get(latest[1]))
        return None
