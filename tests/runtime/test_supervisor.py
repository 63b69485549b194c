"""The supervisor's shutdown sequence, against mock workers."""

import subprocess
import sys
from unittest import mock

import pytest
import redis

from duelcap.configs.cluster import Cluster
from duelcap.runtime import supervisor as supervisor_module
from duelcap.runtime.resources import ResourcePlan
from duelcap.runtime.supervisor import Supervisor
from duelcap.runtime.watchdog import Stall


@pytest.fixture
def supervisor(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor_module, "POLL_SECONDS", 0)
    supervisor = Supervisor(mock.Mock(path=tmp_path), Cluster(), mock.Mock(), mock.Mock())
    learner = mock.Mock(health=None, **{"get_error.return_value": None, "check_health.return_value": None})
    learner.has_ended.side_effect = lambda: learner.request_stop.call_count >= 3  # the checkpoint takes three polls
    supervisor.learners, supervisor.attempt, supervisor.plan = [learner], 1, ResourcePlan(0, 0, 2, 5)
    supervisor.coordinator = mock.Mock(**{"get_error.return_value": None})
    supervisor._update_plan = supervisor._start_coordinator = mock.Mock()
    return supervisor


@pytest.mark.parametrize(("error_type", "is_stalled", "expected_calls"), [
    (redis.ResponseError, False, ["request_stop", "request_stop", "request_stop", "kill_process"]),
    (redis.ResponseError, True, ["request_stop", "kill_process"]),
    (KeyboardInterrupt, False, ["kill_process"]),
])  # fmt: skip
def test_supervisor_error_waits_for_checkpoint_of_live_learner(supervisor, error_type, is_stalled, expected_calls):
    (learner,) = supervisor.learners
    learner.check_health.return_value = Stall(60, "") if is_stalled else None
    supervisor.broker.poll_recovery.side_effect = error_type
    with pytest.raises(error_type):
        supervisor.supervise_run()
    assert [name for name, *_ in learner.method_calls if name in ("request_stop", "kill_process")] == expected_calls


def test_stop_request_waits_unless_learner_is_stalled(supervisor):
    (learner,) = supervisor.learners
    assert not supervisor._stop_learners()
    learner.check_health.return_value = Stall(60, "")
    supervisor._check_health()
    assert supervisor._stop_learners()


def test_worker_module_does_not_import_torch():
    """A worker sets its OpenMP and CUDA variables after this import, and torch reads them when it is imported."""
    source = "import sys, duelcap.runtime.workers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", source]).returncode == 0
