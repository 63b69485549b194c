"""A learner's end of the queues: it issues requests, and takes each one's rollout exactly once, in order."""

import time
from collections import Counter, deque
from collections.abc import Callable

from ..replay.messages import MalformedMessageError, Rollout, RolloutRequest
from .transport import Transport

POLL_SECONDS = 0.25
STARTUP_TIMEOUT_SECONDS = 60.0  # until the first rollout, while actors may still be starting
MIN_TIMEOUT_SECONDS = 10.0


class Dispatcher:
    def __init__(self, transport: Transport, rank: int, is_valid: Callable[[RolloutRequest, Rollout], bool]) -> None:
        self.transport, self.rollout_queue, self.is_valid = transport, transport.rollout_queues[rank], is_valid
        self.pending_requests: dict[int, RolloutRequest] = {}  # by step, until the learner takes the rollout
        self.completed_rollouts: dict[int, Rollout] = {}
        self.event_counts: Counter[str] = Counter()
        self.message_loss_count = transport.count_message_losses()
        self.rollout_durations: deque[float] = deque(maxlen=32)

    def issue_request(self, request: RolloutRequest) -> None:
        self.pending_requests[request.id[1]] = request
        self.transport.request_queue.put(request.to_bytes())

    def wait_for_rollout(self, step: int, should_stop: Callable[[], bool]) -> Rollout | None:
        """Return the rollout of `step`, or None if `should_stop` is true first."""
        durations = self.rollout_durations
        timeout = (
            MIN_TIMEOUT_SECONDS + 3 * len(self.pending_requests) * max(durations)
            if durations
            else STARTUP_TIMEOUT_SECONDS
        )
        deadline = time.monotonic() + timeout
        while step not in self.completed_rollouts:
            if should_stop():
                return None
            if self._receive_rollout(POLL_SECONDS):
                continue
            loss_count = self.transport.count_message_losses()
            if loss_count != self.message_loss_count or time.monotonic() > deadline:
                if loss_count == self.message_loss_count:
                    timeout *= 2  # exponential backoff, so that duplicates do not fill a queue that no actor reads
                self.message_loss_count, deadline = loss_count, time.monotonic() + timeout
                for missing_step in sorted(self.pending_requests.keys() - self.completed_rollouts.keys()):
                    self._reissue_request(missing_step)
        del self.pending_requests[step]
        return self.completed_rollouts.pop(step)

    def has_outstanding_requests(self) -> bool:
        """Return, without waiting, whether actors still hold one of this learner's requests."""
        while len(self.completed_rollouts) < len(self.pending_requests):
            if not self._receive_rollout(0):
                return True
        return False

    def _reissue_request(self, step: int) -> None:
        self.event_counts["reissued"] += 1
        self.issue_request(self.pending_requests[step])

    def _receive_rollout(self, timeout: float) -> bool:
        """Return whether a message arrived within `timeout` seconds."""
        if (message := self.rollout_queue.get(timeout)) is None:
            return False
        try:
            rollout = Rollout.from_bytes(message)
        except MalformedMessageError:
            self.event_counts["dropped/malformed"] += 1
            return True
        step = rollout.request_id[1]
        request = self.pending_requests.get(step)
        if request is None or request.id != rollout.request_id or step in self.completed_rollouts:
            self.event_counts["dropped/repeated"] += 1
        elif not self.is_valid(request, rollout):
            self.event_counts["dropped/malformed"] += 1
            self._reissue_request(step)
        elif not request.min_policy_version <= rollout.policy_version <= step:
            self.event_counts["dropped/stale"] += 1
            self._reissue_request(step)
        else:
            self.completed_rollouts[step] = rollout
            self.rollout_durations.append(rollout.busy_seconds)
        return True
