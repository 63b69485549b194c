"""The dispatcher's handling of rollouts that are lost, stale, duplicated or malformed."""

import msgpack
import numpy as np
import pytest

from duelcap.replay.messages import MalformedMessageError, Rollout, RolloutRequest
from duelcap.replay.queues import MemoryQueue
from duelcap.training.dispatcher import Dispatcher
from duelcap.training.transport import Transport


def make_rollout(step, policy_version=None, attempt=1, sample_count=2):
    zeros = np.zeros((1, sample_count, 3), np.float32)
    return Rollout(
        request_id=(attempt, step, 0),
        policy_version=step if policy_version is None else policy_version,
        tokens=zeros.astype(np.int32) + 4,
        log_probs=zeros - 1,
        advantages=zeros + step,
        greedy_tokens=np.ones((1, 3), np.int32),
        metrics={"length": 3},
    )


def drain_requested_steps(dispatcher):
    messages = iter(lambda: dispatcher.transport.request_queue.get(0), None)
    return [RolloutRequest.from_bytes(message).id[1] for message in messages]


@pytest.fixture
def dispatcher(monkeypatch):
    """Return a dispatcher whose requests for steps 5 and 6 are pending and no longer queued."""
    monkeypatch.setattr("duelcap.training.dispatcher.POLL_SECONDS", 0.001)
    transport = Transport(MemoryQueue(), [MemoryQueue()], None, lambda: 0)
    dispatcher = Dispatcher(transport, 0, lambda _, rollout: rollout.tokens.shape[1] == 2)
    for step in (5, 6):
        dispatcher.issue_request(
            RolloutRequest(id=(1, step, 0), images=np.arange(1), seed=0, min_policy_version=4, compute_rewards=True)
        )
    assert drain_requested_steps(dispatcher) == [5, 6]
    return dispatcher


def test_rollout_serialization_round_trips():
    np.testing.assert_equal(dict(Rollout.from_bytes(make_rollout(3).to_bytes())), dict(make_rollout(3)))


def test_corrupt_bytes_raise_only_malformed_message_error():
    rng, valid = np.random.default_rng(0), make_rollout(3).to_bytes()
    objects = msgpack.ExtType(1, msgpack.packb(["|O", [1], bytes(8)]))
    for message in (b"", valid[:-1], msgpack.packb([2, {}]), msgpack.packb([1, {"tokens": objects}]), b"\x80\x04N."):
        with pytest.raises(MalformedMessageError):
            Rollout.from_bytes(message)
    rejected_count = 0
    for _ in range(2000):
        mutated = bytearray(valid)
        mutated[rng.integers(len(valid))] = rng.integers(256)
        try:
            Rollout.from_bytes(bytes(mutated))
        except MalformedMessageError:
            rejected_count += 1
    assert rejected_count > 500


def test_has_outstanding_requests_retains_polled_rollouts(dispatcher):
    for step in (6, 6, 5):
        assert dispatcher.has_outstanding_requests()
        dispatcher.rollout_queue.put(make_rollout(step).to_bytes())
    assert not dispatcher.has_outstanding_requests()
    assert [dispatcher.wait_for_rollout(step, lambda: True).request_id[1] for step in (5, 6)] == [5, 6]


def test_dispatcher_returns_only_valid_rollouts_in_step_order(dispatcher):
    non_finite = make_rollout(5)
    non_finite.advantages[:] = np.nan
    invalid = make_rollout(5, attempt=0), make_rollout(5, policy_version=3), make_rollout(5, sample_count=1), non_finite
    dispatcher.rollout_queue.put(b"noise")
    for rollout in (make_rollout(6), make_rollout(6), *invalid, make_rollout(5)):
        dispatcher.rollout_queue.put(rollout.to_bytes())
    assert [dispatcher.wait_for_rollout(step, lambda: False).advantages.max() for step in (5, 6)] == [5, 6]
    assert dispatcher.event_counts == {"dropped/malformed": 3, "dropped/repeated": 2, "dropped/stale": 1, "reissued": 2}
    assert drain_requested_steps(dispatcher) == [5, 5]


def test_dispatcher_reissues_pending_requests_after_message_loss(dispatcher):
    dispatcher.rollout_queue.put(make_rollout(6).to_bytes())
    dispatcher.transport.count_message_losses = lambda: 1
    assert dispatcher.wait_for_rollout(5, lambda: dispatcher.event_counts["reissued"] > 0) is None
    assert drain_requested_steps(dispatcher) == [5]


def test_dispatcher_reissues_pending_requests_after_timeout(dispatcher, monkeypatch):
    monkeypatch.setattr("duelcap.training.dispatcher.STARTUP_TIMEOUT_SECONDS", 0.01)
    assert dispatcher.wait_for_rollout(5, lambda: dispatcher.event_counts["reissued"] > 0) is None
    assert drain_requested_steps(dispatcher) == [5, 6]
