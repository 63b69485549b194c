"""`launch` on this machine, with Ray and a private Redis.

Starting Ray is slow, so most tests share one run. `live_run` resumes it if an earlier test has ended it.
"""

import ipaddress
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import psutil
import pytest
import redis
from run_process import RunProcess

from duelcap.allocator import get_worker_environment
from duelcap.formats import CHECKPOINT_FORMAT
from duelcap.runtime import control
from duelcap.runtime.staging import PACKAGE_DIRECTORY, stage_code
from duelcap.runtime.watchdog import STALL_TIMEOUT_VARIABLE
from duelcap.storage.checkpoints import load_tensors
from duelcap.storage.run import Run

MAX_LAG = 4
requires_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="requires redis-server")


def list_live_processes(processes, timeout):
    return [process for process in psutil.wait_procs(processes, timeout)[1] if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def clone_directory(tmp_path_factory):
    with stage_code() as staging_directory:
        directory = shutil.copytree(staging_directory / "duelcap", tmp_path_factory.mktemp("home") / "my clone-2")
    for marker in directory.rglob("__init__.py"):  # shares the bytecode and Numba's cache with the other tests
        if (cache := PACKAGE_DIRECTORY / marker.parent.relative_to(directory) / "__pycache__").is_dir():
            marker.with_name("__pycache__").symlink_to(cache)
    return directory


@pytest.fixture(scope="module")
def shared_run(clone_directory, scenes_corpus, long_run_settings, user_environment):
    settings = [*long_run_settings, "reward.probe:compute_reward=1", "actors=1", "checkpoint_seconds=1"]
    environment = os.environ | user_environment | {STALL_TIMEOUT_VARIABLE: "3"}
    options = {"cli_path": clone_directory / "cli.py", "cwd": clone_directory, "env": environment}
    with RunProcess(clone_directory.parent / "run", settings, "--corpus", scenes_corpus.path, **options) as run:
        yield run


@pytest.fixture
def live_run(shared_run):
    if shared_run.process.poll() is not None:
        shared_run.start()
    shared_run.wait_for_updates(1)
    shared_run.wait_until(lambda: shared_run.get_pids("actor") and shared_run.get_pids("validator"))
    return shared_run


def test_status_lists_workers(live_run, invoke_cli):
    status = json.loads(invoke_cli("status", live_run.path, "--json").stdout)
    assert (status["state"], status["stage"]) == ("running", "rl")
    assert [worker["role"] for worker in status["workers"]] == ["learner", "actor"]
    assert {worker["pid"] for worker in status["workers"]} < {process.pid for process in live_run.list_processes()}
    live_run.wait_until(lambda: f"Learner device: {status['workers'][0]['device']}" in live_run.read_log(), 30)
    assert status["dashboard_url"] in live_run.read_log() and "auth_token" in live_run.read_log()


def test_workers_import_clone_without_exposing_its_subdirectories(live_run, clone_directory, probe_directory):
    package_directory, import_path = json.loads((probe_directory / "imports.json").read_text())
    assert Path(package_directory) == clone_directory
    assert not any(Path(entry, "cli.py").exists() for entry in import_path if entry)


def test_workers_inherit_allocator_tunables(live_run):
    # Ray overwrites a worker's environment block with its process title, so this reads the parent's.
    raylet = next(process for process in live_run.list_processes() if process.name() == "raylet")
    assert get_worker_environment()["GLIBC_TUNABLES"].split(":")[0] in raylet.environ()["GLIBC_TUNABLES"]


def test_sockets_use_loopback_only(live_run):
    processes = live_run.list_processes()
    sockets = [connection for process in processes for connection in process.net_connections()]
    assert len(sockets) > 10
    for address in filter(None, (address for socket in sockets for address in (socket.laddr, socket.raddr))):
        assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback
    environment = next(process for process in processes if "dashboard.py" in " ".join(process.cmdline())).environ()
    assert Path(environment["HOME"]) != Path.home()
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"


@requires_redis
def test_private_redis_requires_password(live_run):
    assert "a private redis-server" in live_run.read_log()
    server = psutil.Process(*live_run.get_pids("redis"))
    with pytest.raises(redis.AuthenticationError):
        redis.Redis("127.0.0.1", server.net_connections()[0].laddr.port, retry=None).ping()
    assert "requirepass" not in str(server.cmdline())
    assert "redis://" not in live_run.read_log() + json.dumps(live_run.get_status())


def test_scale_warns_about_excess_actors(live_run, invoke_cli):
    with mock.patch.object(control, "_write_json"):  # so that the run does not start them
        output = invoke_cli("scale", live_run.path, "--actors", 1024).stdout
    assert f"Only {live_run.get_status()['fitting_actors']} actors fit" in output and "at most 5 actors busy" in output


@pytest.mark.parametrize("command", ["launch", "train"])
def test_command_rejects_locked_run_directory(live_run, invoke_cli, command):
    result = invoke_cli(command, "--run", live_run.path)
    assert result.exit_code == 1 and "already running" in result.stderr
    assert live_run.get_status()["state"] == "running"


def test_scaling_loses_no_requests(live_run, invoke_cli):
    row_count = len(live_run.read_metrics())
    assert invoke_cli("scale", live_run.path, "--actors", 3).stdout == "Requested 3 actors.\n"
    expected_keys = {f"actor/actor-{index}/images_per_second" for index in range(3)}
    live_run.wait_until(lambda: expected_keys <= {key for row in live_run.read_metrics()[row_count:] for key in row})
    removed_actors = [psutil.Process(pid) for pid in live_run.get_pids("actor")[1:]]
    invoke_cli("scale", live_run.path, "--actors", 1)
    live_run.wait_until(lambda: len(live_run.get_pids("actor")) == 1)
    live_run.wait_for_updates(MAX_LAG + 3)  # more than the outstanding requests
    assert len(removed_actors) == 2 and not list_live_processes(removed_actors, 30)
    assert not any(row.get("reissued") for row in live_run.read_metrics()[row_count:])


def test_learner_skips_non_finite_loss(live_run, inject_reward_fault):
    row_count = len(live_run.read_metrics())
    with inject_reward_fault("overflow"):
        live_run.wait_until(lambda: any(row.get("skipped_updates") for row in live_run.read_metrics()[row_count:]))
    step = live_run.get_status()["step"] + MAX_LAG + 3
    live_run.wait_until(lambda: Run(live_run.path).step > step)
    tensors, _ = load_tensors(Run(live_run.path).checkpoint_path, CHECKPOINT_FORMAT)
    assert all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize("role", ["actor", pytest.param("redis", marks=requires_redis), "validator", "learner", "hub"])
def test_supervisor_replaces_killed_process(live_run, scenes_corpus, role):
    live_run.wait_until(lambda: live_run.read_audit_log()[-1]["epoch"] > 0)
    status, (pid,) = live_run.get_status(), live_run.get_pids(role)
    live_run.kill_descendant(pid)
    live_run.wait_until(lambda: live_run.get_pids(role) not in ([], [pid]))
    live_run.wait_for_updates(MAX_LAG + 3)
    last_update = live_run.read_audit_log()[-1]
    assert last_update["attempt"] == status["attempt"] + (role in ("learner", "hub"))
    assert live_run.get_status()["restarts"] == status["restarts"] + (role != "redis")
    live_run.check_audit_log(scenes_corpus.splits["train"].tolist(), last_update["epoch"], MAX_LAG)


def test_run_resumes_after_launcher_is_killed(live_run, scenes_corpus):
    live_run.wait_until(lambda: live_run.read_audit_log()[-1]["epoch"] > 0)
    processes = live_run.list_processes()
    live_run.process.kill()
    assert not list_live_processes(processes, 15)
    status = live_run.get_status()
    assert (status["state"], status["workers"], status["dashboard_url"]) == ("failed", [], None)
    assert "killed" in status["error"]
    checkpoint_step, update_count = Run(live_run.path).step, len(live_run.read_audit_log())
    live_run.start()
    live_run.wait_for_updates()
    updates = live_run.read_audit_log()
    assert updates[update_count]["step"] == checkpoint_step > 0
    live_run.check_audit_log(scenes_corpus.splits["train"].tolist(), updates[-1]["epoch"], MAX_LAG)


def test_sigint_checkpoints_run_with_blocked_reward_term(live_run, invoke_cli, inject_reward_fault):
    with inject_reward_fault("block"):
        live_run.wait_until(
            lambda: any(
                stall["name"] == "actor-0" and "probe.py" in stall["stack"] for stall in live_run.get_status()["stalls"]
            )
        )
        assert "actor-0 is stalled" in live_run.read_log()
        assert "in compute_reward" in invoke_cli("status", live_run.path).stdout
        descendants = live_run.list_processes()[1:]
        os.killpg(live_run.process.pid, signal.SIGINT)
        assert live_run.process.wait(120) == 0
    assert not list_live_processes(descendants, 0)
    assert live_run.get_status()["state"] == "stopped"
    assert Run(live_run.path).step == live_run.read_audit_log()[-1]["step"] + 1


def test_example_components_finish_after_cpu_fallback(
    scenes_corpus, long_run_settings, example_settings, user_environment, check_example_components, invoke_cli,
    tmp_path, monkeypatch,
):  # fmt: skip
    # Ray counts one GPU, whose id exists on no machine.
    environment = os.environ | user_environment | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "CUDA_VISIBLE_DEVICES": "99"}
    settings = [*long_run_settings, *example_settings, "rl.epochs=2", "actors=1"]
    with RunProcess(
        tmp_path / "run", settings, "--recipe=scst", "--corpus", scenes_corpus.path, env=environment
    ) as run:
        assert run.process.wait(300) == 0, run.read_log()
    assert "but it is unusable: torch" in run.read_log() and "Continuing on the CPU" in run.read_log()
    run.check_audit_log(scenes_corpus.splits["train"].tolist(), 2, MAX_LAG)
    check_example_components(run)
    status = run.get_status()
    assert status["state"] == "finished"
    assert [row["step"] for row in run.read_metrics() if "val/CIDEr" in row][-1] == status["step"]
    for directory in user_environment["PYTHONPATH"].split(os.pathsep):
        monkeypatch.syspath_prepend(directory)
    result = invoke_cli("launch", "--run", run.path)
    assert result.exit_code == 0 and "is finished" in result.stderr
