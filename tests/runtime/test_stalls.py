"""Stall detection and the escalation of a stop request, without Ray."""

import json
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
from click.testing import CliRunner

from duelcap.commands import cli
from duelcap.errors import UserError
from duelcap.runtime import control
from duelcap.runtime.watchdog import STALL_TIMEOUT_VARIABLE, Watchdog, get_stall_timeout
from duelcap.storage.run import Run

# A stub for the package that calls reward terms, which would import torch.
CALL_TERM = 'call_term = eval("lambda term: term()", {"__name__": "duelcap.envs.reward"})'
STALLED_RUN = f"""
import ctypes, re, sys, time
from pathlib import Path
from duelcap.runtime.control import RunControl
{CALL_TERM}

def block_in_sleep():
    time.sleep(600)

def retry_call(suppressed=Exception):
    while True:
        try:
            block_in_sleep()
        except suppressed:
            pass

def ignore_interrupts():
    retry_call(BaseException)

def backtrack_regex():
    re.match("(a+)+b", "a" * 99)

def hold_gil():
    ctypes.PyDLL(None).system(b"echo $$; exec sleep 600")

with RunControl(Path(sys.argv[1])) as run, run.track_command("train"):
    print(flush=True)
    call_term(globals()[sys.argv[2]])
"""
BLOCKING_TERM = """
import threading
import numpy as np

call_count, blocking_call = 0, None

def compute_reward(captions):
    global call_count
    call_count += 1
    if call_count == blocking_call:
        threading.Event().wait(300)
    return np.zeros(len(captions.images))
"""


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def collect_stalls(function, timeout=0.3):
    stalls = set()
    with Watchdog(timeout, lambda: stalls.add(watchdog.stall)) as watchdog:
        function()
    return stalls - {None}


def call_term(term):
    namespace = {}
    exec(CALL_TERM, namespace)
    namespace["call_term"](term)


def test_watchdog_reports_looping_reward_term():
    def poll_server():
        for _ in range(60):
            time.sleep(0.01)
            time.sleep(0.01)

    (stall,) = collect_stalls(lambda: call_term(poll_server))
    assert "in poll_server" in stall.stack


def test_watchdog_accepts_short_calls_without_heartbeat():
    assert not collect_stalls(lambda: [call_term(lambda: time.sleep(0.05)) for _ in range(20)])


def test_watchdog_increases_timeout_after_slow_call():
    assert len(collect_stalls(lambda: [call_term(lambda: time.sleep(0.6)) for _ in range(3)], timeout=0.1)) == 1


@pytest.mark.parametrize("value", ["0", "-1", "nan", "soon", ""])
def test_get_stall_timeout_rejects_invalid_value(monkeypatch, value):
    monkeypatch.setenv(STALL_TIMEOUT_VARIABLE, value)
    with pytest.raises(UserError, match=STALL_TIMEOUT_VARIABLE):
        get_stall_timeout()


@pytest.mark.parametrize(("term", "request_kind", "expected_error"), [
    ("block_in_sleep", "signal", "StallInterrupt"),
    ("retry_call", "file", "StallInterrupt"),
    ("backtrack_regex", "file", "StallInterrupt"),
    ("ignore_interrupts", "file", control.KILLED_MESSAGE),
    ("hold_gil", "signal", control.KILLED_MESSAGE),
], ids=lambda value: value[:20])  # fmt: skip
def test_stop_request_escalates_until_stalled_process_exits(tmp_path, term, request_kind, expected_error):
    command = [sys.executable, "-c", STALLED_RUN, tmp_path, term]
    environment = os.environ | {STALL_TIMEOUT_VARIABLE: "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            for _ in range(2 if term == "hold_gil" else 1):
                process.stdout.readline()
            children = psutil.Process(process.pid).children(recursive=True)
            if request_kind == "signal":
                process.terminate()
            else:
                control.stop_run(tmp_path, timeout=60)
            stderr = process.communicate(timeout=60)[1].decode()  # every child has closed the pipe
        finally:
            process.kill()
    assert len(children) == (2 if term == "hold_gil" else 1)
    assert control.get_status(tmp_path)["error"].startswith(expected_error)
    assert f"in {term}" in stderr


def test_stop_timeout_does_not_kill_responsive_run(tmp_path, monkeypatch):
    monkeypatch.setenv(STALL_TIMEOUT_VARIABLE, "0.5")
    with control.RunControl(tmp_path) as run, run.track_command("train"):
        result = CliRunner().invoke(cli, ["stop", str(tmp_path), "--timeout=0"])
        assert result.exit_code == 1 and f"pid {os.getpid()}" in result.stderr and "stays in effect" in result.stderr
        for _ in range(75):
            assert run.should_stop()
            time.sleep(0.02)
    assert control.get_status(tmp_path)["last_error"] is None


def test_train_reports_reward_term_failures(scenes_corpus, long_run_settings, tmp_path, monkeypatch):
    (tmp_path / "blocking_term.py").write_text(BLOCKING_TERM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(STALL_TIMEOUT_VARIABLE, "3")
    monkeypatch.setattr("duelcap.runtime.watchdog.MAX_TIMEOUT_FACTOR", 1)  # compiling kernels would raise the timeout
    path, observed = tmp_path / "run", {}

    def stop_when_stalled():
        audit_path = path / "audit-0.jsonl"
        wait_until(lambda: audit_path.exists() and '"rl"' in audit_path.read_text())
        module = sys.modules["blocking_term"]
        module.blocking_call = module.call_count + 3
        wait_until(lambda: "blocking_term.py" in str(control.get_status(path)["stalls"]))
        observed["status"] = control.get_status(path)
        control.stop_run(path, timeout=120)

    thread = threading.Thread(target=stop_when_stalled, daemon=True)
    thread.start()
    settings = [f"--set={setting}" for setting in (*long_run_settings, "reward.blocking_term:compute_reward=1")]
    arguments = ["train", "--recipe=scst", "--size=tiny", f"--corpus={scenes_corpus.path}", f"--run={path}", *settings]
    result = CliRunner().invoke(cli, arguments)
    thread.join()
    assert result.exit_code == 0 and "learner-0 is stalled" in result.stderr and "in compute_reward" in result.stderr
    assert observed["status"]["state"] == "running" and control.get_status(path)["state"] == "stopped"
    assert "in compute_reward" in (path / "errors.log").read_text()
    last_update = json.loads((path / "audit-0.jsonl").read_text().splitlines()[-1])
    assert Run(path).step == last_update["step"] + 1

    sys.modules["blocking_term"].call_count = None  # the term now raises TypeError
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 1 and "'blocking_term:compute_reward'" in result.stderr
    assert f"{path}/errors.log" in result.stderr
    assert "call_count += 1" in (path / "errors.log").read_text() and control.get_status(path)["state"] == "failed"
