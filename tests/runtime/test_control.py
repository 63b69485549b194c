import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from run_process import CLI_PATH

from duelcap.commands import cli
from duelcap.errors import UserError
from duelcap.runtime import control
from duelcap.runtime.launcher import Request
from duelcap.storage.run import Run


def test_train_resumes_after_stop_command(scenes_corpus, long_run_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = ["train", "--recipe=scst", "--size=tiny", f"--corpus={scenes_corpus.path}"]
    arguments += [f"--set={setting}" for setting in long_run_settings]
    outputs = {}

    def run_control_commands():
        while not (logs := list(tmp_path.glob("runs/*/metrics.jsonl"))):
            time.sleep(0.05)
        for command in (["status", "--json"], ["scale", "--actors=2"], ["stop"]):
            command_line = [sys.executable, "-X", "importtime", CLI_PATH, *command, logs[0].parent]
            outputs[command[0]] = subprocess.run(command_line, capture_output=True, text=True)

    thread = threading.Thread(target=run_control_commands, daemon=True)
    thread.start()
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 0 and "same command resumes" in result.stderr
    thread.join()
    status = json.loads(outputs["status"].stdout)
    assert (status["state"], status["workers"][0]["role"], status["dashboard_url"]) == ("running", "learner", None)
    assert f"Device: {status['workers'][0]['device']}" in result.stderr
    assert "Only `launch` has actors" in outputs["scale"].stderr
    assert outputs["stop"].stdout.startswith("stopped")
    imported = {line.split("|")[-1].strip() for output in outputs.values() for line in output.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "ray"}

    (path,) = (tmp_path / "runs").iterdir()
    run = Run(path)
    epochs = run.step // run.stages[0].steps_per_epoch + 1
    assert CliRunner().invoke(cli, [*arguments, f"--set=rl.epochs={epochs}"]).exit_code == 0
    assert control.get_status(path)["state"] == "finished"
    steps = [json.loads(line)["step"] for line in (path / "audit-0.jsonl").read_text().splitlines()]
    assert steps == list(range(Run(path).step))


def test_default_run_directory_depends_on_options(tmp_path):
    def get_directory(recipe=None, size=None, corpus=None, overrides=()):
        return Request(recipe, size, corpus, None, list(overrides)).get_run_directory(Path("runs"))

    variants = [{}, {"recipe": "scst"}, {"size": "small"}, {"corpus": Path("coco")}, {"overrides": ["seed=1"]}]
    directories = {get_directory(**options) for options in variants}
    for seed in (1, 2):
        (tmp_path / "recipe.yaml").write_text(f"seed: {seed}")
        directories.add(get_directory(str(tmp_path / "recipe.yaml")))
    assert len(directories) == 7
    assert get_directory() == get_directory("idgan", overrides=["rl.epochs=9"]) == Path("runs/idgan-scenes")


def test_rejected_request_preserves_state(tmp_path):
    with control.RunControl(tmp_path) as first, first.track_command("launch"):
        first.update_status(state="finished", workers=[{"role": "actor", "pid": 1}])
    with control.RunControl(tmp_path):
        assert control.get_status(tmp_path)["workers"] == []
    assert control.get_status(tmp_path)["state"] == "finished"


@pytest.mark.parametrize("name", [".stop", ".actors", ".status.json", ".token", ".lock", "errors.log", "notes.txt"])
def test_rejected_request_preserves_user_files(tmp_path, name):
    files = {name: '{"state": "draft", "attempt": 2}', "run.json": "{}"}
    for file_name, content in files.items():
        (tmp_path / file_name).write_text(content)
    assert CliRunner().invoke(cli, ["train", f"--run={tmp_path}"]).exit_code == 1
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_rejected_request_removes_created_directories_on_nfs(tmp_path, monkeypatch):
    """NFS renames a deleted file that is still open, and removes it when it is closed."""
    path = tmp_path / "runs" / "first"
    release_lock, unlink = control.release_lock, Path.unlink
    with control.RunControl(path):
        (path / "scenes").mkdir()
        monkeypatch.setattr(Path, "unlink", lambda file, **_: file.rename(path / ".nfs0001"))
        monkeypatch.setattr(control, "release_lock", lambda file: (release_lock(file), unlink(path / ".nfs0001")))
    assert not list(tmp_path.iterdir())


def test_status_reports_logged_error(tmp_path):
    with (
        pytest.raises(UserError, match=r"errors\.log"),
        control.RunControl(tmp_path) as run,
        run.track_command("launch"),
    ):
        run.count_restart()
        raise UserError("The term failed.") from ZeroDivisionError("at redis://:sesame@host")
    log = (tmp_path / "errors.log").read_text()
    assert "ZeroDivisionError: at redis://:***@host" in log and "sesame" not in log
    output = CliRunner().invoke(cli, ["status", str(tmp_path)]).stdout
    assert output.splitlines() == ["failed", "The term failed.", "restarts: 1", f"error log: {tmp_path}/errors.log"]


def test_control_discards_requests_to_previous_launch(tmp_path):
    with control.RunControl(tmp_path) as first, first.track_command("launch"):
        control.request_actor_count(tmp_path, 3)
        (tmp_path / control.STOP_FILE).touch()
        assert (first.get_requested_actor_count(), first.should_stop(), first.start_attempt()) == (3, True, 1)
    with control.RunControl(tmp_path) as second:
        assert (second.get_requested_actor_count(), second.should_stop(), second.start_attempt()) == (None, False, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("status nowhere", "not a run directory"),
        ("stop nowhere", "not a run directory"),
        ("train --set actors=2", "setting of `launch`"),
        ("launch --set redis=unix://nowhere.sock", "Cannot use Redis"),
        ("launch --set address=http://127.0.0.1:1", "must be absolute"),
        ("launch --set actorz=2", "Unknown setting 'actorz'"),
        ("launch --recipe nothing", "Unknown recipe"),
    ],
)
def test_invalid_command_creates_no_run_directory(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(cli, arguments.replace("unix://", f"unix://{tmp_path}/").split())
    assert result.exit_code == 1 and message in result.stderr
    assert not list(tmp_path.iterdir())
