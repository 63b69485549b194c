"""The queue protocol on every backend, and the weight store that shares the coordinator with one of them."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray

from duelcap.replay.queues import MemoryQueue, RedisQueue
from duelcap.runtime.connection import local_ray
from duelcap.runtime.coordinator import Coordinator, CoordinatorQueue, RayWeightStore


@pytest.fixture(scope="module")
def coordinator():
    with local_ray({}):
        yield ray.remote(Coordinator).remote()


@pytest.fixture(params=["memory", "redis", "coordinator"])
def queue(request):
    if request.param == "redis":
        return RedisQueue(request.getfixturevalue("redis_server").url, "queue")
    if request.param == "coordinator":
        return CoordinatorQueue(request.getfixturevalue("coordinator"), request.node.name)
    return MemoryQueue()


def test_queue_preserves_message_order(queue):
    rng = random.Random(0)
    messages = [rng.randbytes(size) for size in (0, 1, 100, 300_000, 7)]
    for message in messages:
        queue.put(message)
    assert [queue.get(0) for _ in range(6)] == [*messages, None]


def test_get_blocks_until_message_or_timeout(queue):
    start_time = time.monotonic()
    assert queue.get(0.2) is None
    assert time.monotonic() - start_time >= 0.19
    assert queue.get(0.0001) is None
    threading.Timer(0.1, queue.put, [b"late"]).start()
    assert queue.get(30) == b"late"


def test_queue_delivers_each_message_to_one_reader(queue):
    with ThreadPoolExecutor(3) as readers:
        futures = [readers.submit(queue.get, 30) for _ in range(30)]
        for number in range(30):
            queue.put(bytes([number]))
        assert sorted(future.result()[0] for future in futures) == list(range(30))


def test_weight_store_returns_copy_of_latest_version(coordinator):
    store, weights = RayWeightStore(coordinator), np.zeros(100_000, np.float32)
    assert store.fetch_weights((0, 0)) is None
    store.publish_weights((1, 7), {"w": weights})
    weights += 1
    version, arrays = store.fetch_weights((1, 6))
    assert version == (1, 7) and not arrays["w"].any()
    assert store.fetch_weights((1, 7)) is None
    store.publish_weights((2, 3), {"w": weights})
    store.publish_weights((1, 8), {"w": weights * 2})  # a stale publication from the previous attempt
    version, arrays = store.fetch_weights((1, 7))
    assert version == (2, 3) and (arrays["w"] == 1).all()
