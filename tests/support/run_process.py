"""Runs `launch` or `train` as a subprocess, for the benchmarks and the end-to-end tests."""

import json
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from duelcap.monitor.log import LogReader, Row
from duelcap.runtime import control

CLI_PATH = Path(__file__).resolve().parents[2] / "cli.py"


def get_matching_options(run) -> list[str]:
    """Return the options that give a new run the recipe, size, corpus and view of `run`."""
    options = [f"--recipe={run.recipe.name}", f"--size={run.recipe.size}", f"--corpus={run.corpus_path}"]
    return [*options, f"--set=generator.view={run.recipe.generator.view}"]


class RunProcess:
    def __init__(
        self, path: Path, settings: Sequence[str], *options: object, cli_path: Path = CLI_PATH,
        command_name: str = "launch", **popen_options: Any,
    ) -> None:  # fmt: skip
        self.path = path
        self.log_path = path.with_suffix(".log")
        self.command = [sys.executable, str(cli_path), command_name, f"--run={path}", *map(str, options)]
        self.command += [f"--set={setting}" for setting in settings]
        self._popen_options = popen_options

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def start(self) -> None:
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, process_group=0, **self._popen_options
            )

    def wait_until(self, condition: Callable[[], Any], timeout: float = 300) -> Any:
        """Return the first true value of `condition`. Fail if the launcher exits or `timeout` seconds pass first."""
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert self.process.poll() is None, f"The launcher has exited:\n{self.read_log()}"
            assert time.monotonic() < deadline, f"Timed out after {timeout} s:\n{self.read_log()}"
            time.sleep(0.1)
        return value

    def read_log(self) -> str:
        return self.log_path.read_text()

    def get_status(self) -> dict[str, Any]:
        return control.get_status(self.path) if (self.path / "run.json").exists() else {"workers": [], "step": 0}

    def get_pids(self, role: str) -> list[int]:
        """Return the pids of `role`: actor, learner, validator, hub (the coordinator's status key) or redis."""
        status = self.get_status()
        if role == "redis":
            return [status["redis_pid"]] if status.get("redis_pid") else []
        if role in ("validator", "hub"):
            return [status[role]["pid"]] if status.get(role) else []
        return [worker["pid"] for worker in status["workers"] if worker["role"] == role]

    def list_processes(self) -> list[psutil.Process]:
        launcher = psutil.Process(self.process.pid)
        return [launcher, *launcher.children(recursive=True)]

    def read_metrics(self) -> list[Row]:
        return list(LogReader(self.path).new_rows())

    def read_audit_log(self, rank: int = 0) -> list[Row]:
        rows = []
        with suppress(FileNotFoundError):
            for line in (self.path / f"audit-{rank}.jsonl").read_bytes().splitlines():
                with suppress(ValueError):  # a killed learner may have written a partial line
                    rows.append(json.loads(line))
        return rows

    def wait_for_updates(self, update_count: int = 3) -> None:
        """Wait for `update_count` more RL updates. Requires `audit=true`."""
        start = len(self.read_audit_log())
        self.wait_until(lambda: sum(row["stage"] == "rl" for row in self.read_audit_log()[start:]) >= update_count)

    def kill_descendant(self, pid: int) -> None:
        next(process for process in self.list_processes() if process.pid == pid).kill()

    def check_audit_log(self, images: Sequence[int], epochs: int, max_lag: int, learners: int = 1) -> None:
        """Assert that no request was trained twice or beyond `max_lag`, and that `epochs` epochs are complete."""
        counts_by_epoch: dict[int, Counter[int]] = defaultdict(Counter)
        for rank in range(learners):
            rows = [row for row in self.read_audit_log(rank) if row["stage"] == "rl"]
            assert max(row["lag"] for row in rows) <= max_lag
            assert len({(row["attempt"], str(row["ticket"])) for row in rows}) == len(rows)
            # A restart restores a checkpoint, which discards the later updates.
            effective_rows: list[Row] = []
            for row in rows:
                while effective_rows and effective_rows[-1]["step"] >= row["step"]:
                    assert effective_rows.pop()["attempt"] < row["attempt"]
                effective_rows.append(row)
            for row in effective_rows:
                counts_by_epoch[row["epoch"]].update(row["images"])
        assert epochs > 0 and all(counts_by_epoch.pop(epoch) == Counter(images) for epoch in range(epochs))
        assert all(counts <= Counter(images) for counts in counts_by_epoch.values())  # the incomplete epoch
