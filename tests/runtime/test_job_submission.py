"""`launch` as a Ray job: Ray's real client against a scripted Jobs API on loopback, which has no WebSockets."""

import io
import json
import shlex
import threading
import zipfile
from contextlib import chdir, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import ray
from click.testing import CliRunner

from duelcap.commands import cli
from duelcap.configs.cluster import Cluster, load_cluster
from duelcap.configs.recipes import load_recipe, load_recipe_file_settings, load_user_settings
from duelcap.runtime import jobs, jobs_client
from duelcap.training.corpus_defaults import fit_epochs, fit_max_length, measure_caption_lengths


class JobsApiHandler(BaseHTTPRequestHandler):
    """Each status request consumes one of `server.events`: a (status, log) pair, an HTTP reply, "drop" or "stall"."""

    def do_GET(self):
        server = self.server
        if self.path == "/api/version":
            self.send_reply(200, {"ray_version": ray.__version__})
        elif self.path.startswith("/api/packages") or self.path.endswith("/tail"):
            self.send_reply(404, "Not Found")
        elif self.path.endswith("/logs"):
            self.send_reply(*((500, "The node died") if server.log is None else (200, {"logs": server.log})))
        elif (event := server.events.pop(0) if server.events else "drop") == "stall":
            self.rfile.read()  # until the client disconnects
        elif event != "drop" and isinstance(event[0], int):
            self.send_reply(*event)
        elif event != "drop":
            status, server.log = event
            job = server.jobs[self.path.rpartition("/")[2]]
            server.log = server.log and server.log.format(**job)
            self.send_reply(200, job | {"type": "SUBMISSION", "status": status, "message": "Cause\nDetail"})

    def do_PUT(self):
        self.server.package = zipfile.ZipFile(io.BytesIO(self.read_body()))
        self.send_reply(200, "")

    def do_POST(self):
        job = json.loads(self.read_body())
        job_id = job.get("submission_id", f"job-{len(self.server.jobs)}")
        if job_id in self.server.jobs:
            self.send_reply(400, f"ValueError: Job with submission_id {job_id} already exists.")
            return
        self.server.jobs[job_id] = job
        if not self.server.drops_submission_reply:
            self.send_reply(200, {"job_id": job_id, "submission_id": job_id})

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def send_reply(self, status_code, content):
        body = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status_code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in ("RECONNECT_INTERVAL_SECONDS", "LOG_POLL_INTERVAL_SECONDS"):
        monkeypatch.setattr(jobs_client, name, 0.01)
    # This server has no authentication, and the user's token must not be needed or read.
    monkeypatch.setattr("ray.dashboard.modules.dashboard_sdk.get_auth_headers_if_auth_enabled", lambda _: {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), JobsApiHandler) as server:
        server.events, server.jobs, server.drops_submission_reply = [("SUCCEEDED", "")], {}, False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def invoke_launch(server, *arguments):
    address = f"--set=address=http://127.0.0.1:{server.server_port}"
    return CliRunner().invoke(cli, ["launch", address, "--run=/shared/run", *arguments])


def get_entrypoint(server):
    [job] = server.jobs.values()
    return shlex.split(job["entrypoint"])


def test_log_is_printed_once_across_connection_failures(server, monkeypatch):
    monkeypatch.setattr(jobs_client, "REQUEST_TIMEOUT_SECONDS", 1)
    server.drops_submission_reply = True
    server.events = [
        ("PENDING", ""),
        ("RUNNING", "log 1\nlog"),
        "drop",
        (502, "Bad Gateway"),
        (404, "No route"),
        (200, "<html>"),
        ("RUNNING", "log 1\nlog 2\n"),
        "stall",
        ("SUCCEEDED", "log 1\nlog 2\nlog \x1b3"),
    ]
    result = invoke_launch(server)
    assert result.exit_code == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if line.startswith("log")] == ["log 1", "log 2", r"log \x1b3"]
    assert len(server.jobs) == 1 and not server.events


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([("FAILED", "")], "failed: Cause\n"),
        ([("FAILED", None)], "failed: Cause\n"),
        ([(404, "Job a does not exist"), ("SUCCEEDED", "")], "does not exist"),
        ([(401, "Unauthorized"), ("SUCCEEDED", "")], "Token authentication"),
        ([("RUNNING", "")], "may still be running. To check: status /shared/run"),
    ],
)
def test_launch_reports_cause_of_permanent_failure(server, monkeypatch, events, message):
    monkeypatch.setattr(jobs, "FOLLOW_RECONNECT_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(jobs_client, "RECONNECT_TIMEOUT_SECONDS", 0.1)
    server.events = list(events)
    result = invoke_launch(server)
    assert result.exit_code == 1 and message in result.stderr


def test_remote_command_error_omits_ray_log_lines(server, tmp_path):
    (tmp_path / "cluster.yaml").write_text(f"address: http://127.0.0.1:{server.server_port}")
    ray_line = "Running entrypoint for job {submission_id}: {entrypoint}"
    server.events = ["drop", ("FAILED", f"Setup\n{jobs.OUTPUT_MARKER}\n{ray_line}\nError: Cause\n  Detail\n")]
    result = CliRunner().invoke(cli, ["status", "/shared/a\nFinished", f"--cluster={tmp_path}/cluster.yaml"])
    assert result.exit_code == 1 and result.stderr.endswith("Jobs API.\nError: Cause\n  Detail\n")


@pytest.mark.parametrize(("arguments", "expected_threads"), [([], "auto"), (["--set=threads=2"], 2)])
def test_job_receives_only_explicit_cluster_settings(server, tmp_path, monkeypatch, arguments, expected_threads):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    options = ["--corpus=/shared/my coco; ls", "--set=seed=3"]
    assert invoke_launch(server, *options, *arguments, "--set=redis=redis://:sesame@127.0.0.1").exit_code == 0
    assert set(options) < set(get_entrypoint(server)) and "sesame" not in str(server.jobs)
    server.package.extractall(tmp_path)
    assert (tmp_path / "duelcap/configs/sizes.yaml").exists() and not (tmp_path / "duelcap/tests").exists()
    monkeypatch.delenv("OMP_NUM_THREADS")
    expected = Cluster(address="auto", redis="redis://:sesame@127.0.0.1", threads=expected_threads)
    assert load_cluster(tmp_path / "cluster.yaml").settings == expected


def test_job_package_contains_user_component_module(server, write_reward_module):
    term = write_reward_module("def compute_reward(captions): ...")
    assert invoke_launch(server, f"--set=reward.{term}=1").exit_code == 0
    assert (
        server.package.read(f"duelcap/uploaded-modules/{term.partition(':')[0]}.py")
        == b"def compute_reward(captions): ..."
    )


@pytest.mark.parametrize(("env_vars", "expected_threads"), [({}, "auto"), ({"OMP_NUM_THREADS": "1"}, 1)])
def test_default_threads_ignore_omp_num_threads_set_by_ray(monkeypatch, env_vars, expected_threads):
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, json.dumps({"runtime_env": {"env_vars": env_vars}}))
    assert Cluster().threads == expected_threads


@pytest.mark.parametrize(
    "base_text",
    ["base: best", "{base: quick, mle.epochs: 2, max_length: 4, name: '010'}", "{reward.cider: 1, rl.rate: 1e-4}"],
)
def test_job_resolves_same_recipe_as_local_run(server, tmp_path, ragged_corpus, base_text):
    lengths = measure_caption_lengths(ragged_corpus, ragged_corpus.vocabulary)

    def resolve_recipe(name, size):
        provided = load_user_settings(name, size, ["seed=3"])
        recipe = fit_epochs(fit_max_length(load_recipe(name, size, ["seed=3"]), lengths), ragged_corpus, provided)
        return recipe, provided, load_recipe_file_settings(name, size)

    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/mine.yaml").write_text(base_text)
    (tmp_path / "mine.yaml").write_text("{base: bases/mine.yaml, sizes: {paper: {generator.width: 128}}}")
    assert invoke_launch(server, f"--recipe={tmp_path}/mine.yaml", "--set=seed=3").exit_code == 0
    server.package.extractall(tmp_path / "job")
    [staged_name] = (item.removeprefix("--recipe=") for item in get_entrypoint(server) if item.startswith("--recipe="))
    for size in ("tiny", "small", "paper"):  # a resumed run keeps its size, whatever the command's default
        expected = resolve_recipe(str(tmp_path / "mine.yaml"), size)
        with chdir(tmp_path / "job"):
            assert resolve_recipe(staged_name, size) == expected
