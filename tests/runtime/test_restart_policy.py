import pytest
from ray.exceptions import ActorDiedError, RayTaskError

from duelcap.errors import UserError
from duelcap.runtime import restart_policy
from duelcap.runtime.restart_policy import RestartPolicy, describe_crash, get_traceback, is_worker_exception


def make_task_error(cause):
    return RayTaskError("run_task", f"Traceback: {cause}", cause).as_instanceof_cause()


def test_restart_policy_allows_worker_exits_at_different_steps():
    policy = RestartPolicy()
    for exit_index in range(500):
        policy.record_crash("learner", ActorDiedError(), exit_index // 5)


def test_restart_policy_counts_exits_per_worker():
    policy = RestartPolicy()
    for index in range(100):
        policy.record_crash(f"actor-{index}", ActorDiedError(), 0)


def test_restart_policy_limits_exits_at_same_step():
    policy = RestartPolicy()
    for _ in range(9):
        policy.record_crash("learner", ActorDiedError(), 40)
    with pytest.raises(UserError, match="learner crashed 10 times"):
        policy.record_crash("learner", ActorDiedError(), 40)


def test_restart_policy_limits_exceptions_within_time_window(monkeypatch):
    policy, error = RestartPolicy(), make_task_error(RuntimeError("out of memory"))
    for hour in range(20):
        monkeypatch.setattr(restart_policy.time, "monotonic", lambda hour=hour: 3600 * hour)
        policy.record_crash("actor-1", error, hour)
    policy.record_crash("actor-1", error, 21)
    with pytest.raises(UserError, match="RuntimeError: out of memory"):
        policy.record_crash("actor-1", error, 22)


def test_crash_summary_distinguishes_exit_from_exception():
    assert describe_crash("learner", ActorDiedError()) == "learner died"
    assert describe_crash("learner", make_task_error(KeyError(1))) == "learner failed (KeyError: 1)"


def test_get_traceback_returns_worker_traceback():
    assert "Traceback: no space" in get_traceback(make_task_error(UserError("no space")))


def test_peer_exit_is_not_worker_exception():
    assert not is_worker_exception(make_task_error(ActorDiedError()))
