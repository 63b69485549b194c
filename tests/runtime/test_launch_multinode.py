"""Runs on one Ray cluster of three nodes, which have none of the user's modules on their import path.

Several tests share one run of two learners. `live_run` resumes it if an earlier test has ended it.
"""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml
from run_process import RunProcess

from duelcap.formats import CHECKPOINT_FORMAT
from duelcap.replay.queues import create_redis_client
from duelcap.runtime.ray_compat import LOCAL_ENVIRONMENT
from duelcap.storage.checkpoints import load_tensors
from duelcap.storage.run import Run

MAX_LAG = 4
NODES_SCRIPT = Path(__file__).resolve().parents[1] / "support" / "ray_nodes.py"


@pytest.fixture(scope="module")
def node_environment():
    # pytest's temporary directory is too long for the paths of Ray's Unix sockets.
    with tempfile.TemporaryDirectory() as directory:
        variables = {"RAY_TMPDIR": directory, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        # The id makes the nodes' logical GPUs unusable on any machine.
        yield os.environ | LOCAL_ENVIRONMENT | variables | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "99"}


@pytest.fixture(scope="module")
def ray_cluster(node_environment):
    command = [sys.executable, NODES_SCRIPT, node_environment["RAY_TMPDIR"]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=node_environment, process_group=0, **pipes) as process:
        process.address, process.dashboard_url = json.loads(process.stdout.readline())
        yield process


@pytest.fixture(scope="module")
def make_run(ray_cluster, node_environment, user_environment, long_run_settings, tmp_path_factory):
    def make_run(corpus_path, *overrides):
        settings = [*long_run_settings, f"address={ray_cluster.address}", "learner_gpus=0", "actor_gpus=0"]
        settings += ["reward.probe:compute_reward=1", "actors=1", *overrides]
        path, environment = tmp_path_factory.mktemp("runs") / "run", node_environment | user_environment
        return RunProcess(path, settings, "--recipe=scst", "--corpus", corpus_path, env=environment)

    return make_run


@pytest.fixture(scope="module")
def shared_run(make_run, scenes_corpus, shared_redis):
    settings = ["learners=2", "actors=2", "checkpoint_seconds=1", f"redis={shared_redis.url}"]
    with make_run(scenes_corpus.path, *settings) as run:
        yield run


@pytest.fixture
def live_run(shared_run):
    if shared_run.process.poll() is not None:
        shared_run.start()
    shared_run.wait_for_updates(1)
    shared_run.wait_until(lambda: len(shared_run.get_pids("actor")) == 2 and shared_run.get_pids("validator"))
    return shared_run


def count_key_prefixes(redis_url):
    return len({key.split(b":")[1] for key in create_redis_client(redis_url).scan_iter()})


def test_submitted_job_trains_example_components_beside_another_run(
    ray_cluster, live_run, shared_redis, scenes_corpus, long_run_settings, example_settings, user_environment,
    check_example_components, invoke_cli, tmp_path,
):  # fmt: skip
    (tmp_path / "base.yaml").write_text("{base: scst, reward: {'probe:compute_reward': 1}}")
    (tmp_path / "recipe.yaml").write_text("{base: base.yaml, seed: 7}")
    cluster = {"address": ray_cluster.dashboard_url, "redis": shared_redis.url}
    cluster_path = tmp_path / "cluster.yaml"
    cluster_path.write_text(yaml.safe_dump(cluster | {"actors": 1, "learner_gpus": 0, "actor_gpus": 0}))
    cluster_option = f"--cluster={cluster_path}"
    options = [cluster_option, "--recipe", tmp_path / "recipe.yaml", "--corpus", scenes_corpus.path, "--size=tiny"]
    settings = [*long_run_settings, *example_settings]
    with RunProcess(tmp_path / "job", settings, *options, env=os.environ | user_environment) as job:
        job.wait_for_updates()
        live_run.wait_for_updates()
        assert count_key_prefixes(shared_redis.url) == 2
        job.wait_until(lambda: "Reward curves: http://" in job.read_log())
        assert "sesame" not in job.read_log()
        job.process.send_signal(signal.SIGINT)  # detaches the client from the job
        assert job.process.wait(60) == 0

    status = json.loads(invoke_cli("status", job.path, "--json", cluster_option).stdout)
    assert (status["state"], len(status["workers"])) == ("running", 2)
    assert "Requested 2" in invoke_cli("scale", job.path, "--actors=2", cluster_option).stdout
    assert invoke_cli("stop", job.path, cluster_option).stdout.startswith("stopped")
    assert Run(job.path).step == job.read_audit_log()[-1]["step"] + 1
    assert Run(job.path).recipe.seed == 7
    check_example_components(job)
    assert count_key_prefixes(shared_redis.url) == 1
    result = invoke_cli("status", tmp_path / "missing", cluster_option)
    assert result.exit_code == 1 and "not a run directory" in result.stderr


def test_learner_counts_dropped_rollouts(live_run, shared_redis):
    client, row_count = create_redis_client(shared_redis.url), len(live_run.read_metrics())
    key = client.keys("*:alive")[0].replace(b"alive", b"rollouts-0")
    rollout = live_run.wait_until(lambda: client.blpop([key], 1))[1]
    client.rpush(key, rollout[:100], b"\xff not msgpack", rollout, rollout)
    live_run.wait_for_updates(MAX_LAG + 4)
    for reason, expected_count in (("malformed", 2), ("repeated", 1)):
        assert sum(row.get(f"dropped/{reason}", 0) for row in live_run.read_metrics()[row_count:]) >= expected_count


def test_run_recovers_from_redis_outages_without_restart(live_run, shared_redis):
    attempt = live_run.get_status()["attempt"]
    assert create_redis_client(shared_redis.url).client_kill_filter(_type="normal") >= 4
    live_run.wait_for_updates(MAX_LAG + 3)  # more than the outstanding requests
    log_length = len(live_run.read_log())
    shared_redis.kill()
    try:
        live_run.wait_until(lambda: "Lost Redis" in live_run.read_log()[log_length:])
    finally:
        shared_redis.start()
    live_run.wait_for_updates(MAX_LAG + 3)
    assert live_run.get_status()["attempt"] == attempt


def test_node_failure_reschedules_workers(live_run, ray_cluster, scenes_corpus):
    status = live_run.get_status()
    assert len({worker["node"] for worker in (*status["workers"], status["validator"])}) == 2  # none on the head
    node_id = next(worker["node"] for worker in status["workers"] if worker["name"] == "learner-1")
    print(node_id, file=ray_cluster.stdin, flush=True)
    try:
        live_run.wait_until(lambda: live_run.read_audit_log()[-1]["attempt"] > status["attempt"])
        live_run.wait_until(lambda: sum(worker["node"] != node_id for worker in live_run.get_status()["workers"]) == 4)
        live_run.wait_for_updates(12)
    finally:
        print("add", file=ray_cluster.stdin, flush=True)  # restores the capacity for other tests
    epoch = min(live_run.read_audit_log(rank)[-1]["epoch"] for rank in (0, 1))
    live_run.check_audit_log(scenes_corpus.splits["train"].tolist(), epoch, MAX_LAG, learners=2)


def test_sigterm_stops_all_learners_at_same_step(live_run, scenes_corpus):
    live_run.wait_until(lambda: live_run.read_audit_log()[-1]["epoch"] > 0)
    workers = [psutil.Process(worker["pid"]) for worker in live_run.get_status()["workers"]]
    live_run.process.terminate()
    assert live_run.process.wait(120) == 0
    assert not psutil.wait_procs(workers, 30)[1]
    last_updates = [live_run.read_audit_log(rank)[-1] for rank in (0, 1)]
    assert Run(live_run.path).step - 1 == last_updates[0]["step"] == last_updates[1]["step"]
    live_run.check_audit_log(scenes_corpus.splits["train"].tolist(), last_updates[0]["epoch"], MAX_LAG, learners=2)


def test_repeated_worker_exception_fails_run_without_redis(make_run, scenes_corpus, inject_reward_fault):
    with make_run(scenes_corpus.path, "reward.probe:compute_reward=0", "reward.probe:compute_faulty_reward=1") as run:
        run.wait_for_updates(MAX_LAG + 3)
        assert "memory of a Ray actor" in run.read_log()
        with inject_reward_fault("raise"):
            assert run.process.wait(300) == 1
    status = run.get_status()
    assert status["state"] == "failed" and status["restarts"] >= 2
    assert "crashed 3 times" in status["error"] and "ZeroDivisionError: the root cause" in status["error"]
    assert "in compute_faulty_reward" in Path(status["error_log"]).read_text()
    assert status["error_log"] in run.read_log().splitlines()[-1]
    assert Run(run.path).step == run.read_audit_log()[-1]["step"] + 1


def test_write_failure_preserves_checkpoint(make_run, scenes_corpus):
    with make_run(scenes_corpus.path, "mle.epochs=1000", "rl.epochs=0", "checkpoint_seconds=0") as run:
        run.wait_until(lambda: run.read_audit_log() and run.get_pids("learner"))
        # As on a full disk, the learner's next write of a checkpoint fails partway.
        checkpoint_path = Run(run.path).checkpoint_path
        size_limit = checkpoint_path.stat().st_size // 2
        psutil.Process(*run.get_pids("learner")).rlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
        assert run.process.wait(300) == 1
    assert run.get_status()["state"] == "failed" and "Could not write" in run.get_status()["error"]
    assert "Traceback" not in run.read_log()
    assert load_tensors(checkpoint_path, CHECKPOINT_FORMAT)[1]["step"] == run.read_audit_log()[-1]["step"]


def test_unusable_gpu_fails_cluster_run(make_run, scenes_corpus):
    with make_run(scenes_corpus.path, "learner_gpus=auto", "actor_gpus=auto") as run:
        assert run.process.wait(300) == 1
    assert "Ray assigned GPU 99" in run.get_status()["error"] and "unusable: torch" in run.get_status()["error"]
    assert "Unhandled error" not in run.read_log()


def test_unreadable_corpus_error_names_node(make_run, scenes_corpus, tmp_path):
    corpus_path = shutil.copytree(scenes_corpus.path, tmp_path / "corpus")
    with make_run(corpus_path) as run:
        run.wait_until((run.path / "run.json").exists)
        corpus_path.rename(tmp_path / "unmounted")  # after the launcher has opened it, and before any worker starts
        assert run.process.wait(300) == 1
    assert f"Node {os.uname().nodename} (127.0.0.1) cannot read the corpus {corpus_path}" in run.read_log()
    assert "Traceback" not in run.read_log()
