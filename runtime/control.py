"""The files in a run directory through which `status`, `scale` and `stop` reach a live run."""

import json
import math
import os
import shutil
import socket
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from ..errors import UserError, format_error, sanitize_line
from ..monitor.log import read_last_training_row
from ..monitor.terminal import log_message
from .run_lock import LOCK_FILE, acquire_lock, is_locked, release_lock
from .stopping import StopHandler
from .watchdog import Stall

STATUS_FILE, STOP_FILE, ACTORS_FILE, TOKEN_FILE = ".status.json", ".stop", ".actors", ".token"
ERROR_LOG = "errors.log"
SETUP_DIRECTORIES = ("scenes", "models")  # `open_run` may create these before it rejects a request
STATES = ("running", "stopped", "finished", "failed")
KILLED_MESSAGE = "The run's process was killed. The same command resumes the run from the last checkpoint."


class RunControl:
    """The `train` or `launch` process's end of the control files. It holds the run directory's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status: dict[str, Any] = {}
        self._status_lock = threading.RLock()  # the watchdog's thread reports stalls
        self._stalls: dict[str, Stall] = {}
        self._process_name = "launcher"
        self._stop_handler = StopHandler(
            path / STOP_FILE, lambda stall: self.report_stalls({self._process_name: stall})
        )
        self.should_stop = self._stop_handler.should_stop

    def __enter__(self) -> Self:
        path = self.path
        conflicts = [name for name in (STATUS_FILE, STOP_FILE, ACTORS_FILE, TOKEN_FILE) if os.path.lexists(path / name)]
        if conflicts and not _is_run(path):
            raise UserError(f"{path} contains {conflicts[0]} and is not a run. Use a new or empty --run directory.")
        self._new_directories = [directory for directory in (path, *path.parents) if not directory.exists()]
        self._new_entries = {name for name in (LOCK_FILE, *SETUP_DIRECTORIES) if not os.path.lexists(path / name)}
        self._lock_file = acquire_lock(path)
        for name in (STOP_FILE, ACTORS_FILE):
            (path / name).unlink(missing_ok=True)
        if previous_status := _read_status(path):
            self.update_status(**_select_persistent_fields(previous_status))
        return self

    def __exit__(self, *_: object) -> None:
        is_rejected = not _is_run(self.path)
        try:
            if is_rejected:
                for name in self._new_entries - {LOCK_FILE}:
                    shutil.rmtree(self.path / name, ignore_errors=True)
                if LOCK_FILE in self._new_entries:
                    (self.path / LOCK_FILE).unlink(missing_ok=True)
        finally:
            release_lock(self._lock_file)
        if is_rejected:
            with suppress(OSError):  # NFS keeps the deleted lock file as .nfsXXXX until it is closed
                for directory in self._new_directories:
                    directory.rmdir()

    @contextmanager
    def track_command(self, command: str) -> Iterator[None]:
        """Convert SIGINT and SIGTERM to a stop request, report stalls, and record the block's final state."""
        self._process_name = "learner-0" if command == "train" else "launcher"
        try:
            with self._stop_handler.install_handlers():
                process = {"command": command, "pid": os.getpid(), "host": socket.gethostname()}
                self.update_status(state="running", error=None, last_error=None, restarts=0, **process)
                yield
        except KeyboardInterrupt:
            with suppress(OSError):
                self.update_status(state="stopped")
            raise
        except BaseException as error:
            summary = format_error(error)
            if not isinstance(error, UserError | OSError):
                summary = f"{type(error).__name__}: {summary}"
            log_reference = self.record_error(summary, "".join(traceback.format_exception(error)))
            with suppress(OSError):  # a failed write must not mask `error`
                self.update_status(state="failed", error=summary)
            if isinstance(error, UserError | OSError):
                raise UserError(*summary.splitlines(), *log_reference.splitlines()) from error
            error.add_note(log_reference)
            raise

    def update_status(self, **values: Any) -> None:
        with self._status_lock:
            if self._status | values != self._status:
                self._status |= values
                _write_json(self.path / STATUS_FILE, self._status)

    def record_error(self, summary: str, details: str) -> str:
        """Append to the error log and set `last_error`. Return a sentence that names the log, if it was written."""
        timestamp = datetime.now().astimezone().isoformat(timespec="seconds")
        lines = f"[{timestamp}] {summary}\n{details}\n".splitlines()
        with suppress(OSError), self._status_lock:
            with (self.path / ERROR_LOG).open("a", encoding="utf-8") as log:
                log.writelines(f"{sanitize_line(line)}\n" for line in lines)
            self.update_status(last_error="\n".join(map(sanitize_line, summary.splitlines())))
            return f"Details: {self.path / ERROR_LOG}"
        return ""

    def count_restart(self) -> None:
        self.update_status(restarts=self._status.get("restarts", 0) + 1)

    def report_stalls(self, stalls: Mapping[str, Stall | None]) -> None:
        """Print and log each new stall. None marks a process that is not stalled, or no longer exists."""
        with self._status_lock:
            for name, stall in stalls.items():
                if stall is None:
                    self._stalls.pop(name, None)
                elif self._stalls.get(name) != stall:
                    self._stalls[name] = stall
                    summary = f"{name} is stalled: no progress for {stall.timeout:.0f} s."
                    advice = f"The run waits for it; `stop` ends the run. {self.record_error(summary, stall.stack)}"
                    log_message(f"{summary} {advice}", *stall.stack.splitlines())
            self.update_status(stalls=[{"name": name, "stack": stall.stack} for name, stall in self._stalls.items()])

    def start_attempt(self) -> int:
        """Return the number of this start of the learners. It keeps increasing when the run is resumed."""
        self.update_status(attempt=self._status.get("attempt", 0) + 1)
        return self._status["attempt"]

    def get_requested_actor_count(self) -> int | None:
        return _read_json(self.path / ACTORS_FILE)


def get_status(path: Path) -> dict[str, Any]:
    is_live = is_locked(path)
    recorded = _read_status(path)
    if not (is_live or recorded or (path / "run.json").exists()):
        raise UserError(f"{path} is not a run directory. If only its cluster can read it, add --cluster.")
    row = read_last_training_row(path) or {}
    defaults = {
        "state": "stopped",
        "stage": row.get("stage"),
        "step": row.get("step", 0),
        "error": None,
        "restarts": 0,
        "last_error": None,
        "error_log": str(path.absolute() / ERROR_LOG) if (path / ERROR_LOG).exists() else None,
        "stalls": [],
        "pid": None,
        "dashboard_url": None,
        "workers": [],
    }
    if is_live:
        return defaults | recorded | {"state": "running", "error": None}
    if recorded.get("state") == "running":
        recorded |= {"state": "failed", "error": KILLED_MESSAGE}
    return defaults | _select_persistent_fields(recorded)


def request_actor_count(path: Path, actor_count: int) -> dict[str, Any]:
    """Set the target number of actors, and return the run's status."""
    status = get_status(path)
    if status["state"] != "running" or not _is_run(path):
        raise UserError(f"{path} is not running. Resume it with `launch --set actors={actor_count}`.")
    if status.get("command") == "train":
        raise UserError(f"{path} runs in one process, under `train`. Only `launch` has actors to scale.")
    _write_json(path / ACTORS_FILE, actor_count)
    return status


def stop_run(path: Path, timeout: float = math.inf) -> dict[str, Any]:
    """Request a checkpoint, wait up to `timeout` seconds for the run to end, and return its status."""
    get_status(path)  # raises if `path` is not a run
    deadline, is_requested = time.monotonic() + timeout, False
    # A run that was restarted during the wait has deleted the stop file.
    while is_locked(path) and (not is_requested or (path / STOP_FILE).exists()):
        if not is_requested and _is_run(path):  # a new run is locked before it has a manifest
            (path / STOP_FILE).touch()
            is_requested = True
        if time.monotonic() >= deadline:
            status = get_status(path)
            process = f" (pid {status['pid']} on {status.get('host')})" if status["pid"] else ""
            outcome = "The stop request stays in effect." if is_requested else "It has not started and was not stopped."
            raise UserError(f"{path}{process} is still running after --timeout={timeout:g} seconds. {outcome}")
        time.sleep(0.1)
    return get_status(path)


def _select_persistent_fields(recorded: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that remain valid after the run's processes have exited."""
    return {key: recorded[key] for key in ("state", "error", "attempt", "restarts", "last_error") if key in recorded}


def _is_run(path: Path) -> bool:
    """Return whether duelcap wrote the manifest or the status file in `path`, and so owns the other control files."""
    return _has_keys(_read_json(path / "run.json"), "recipe", "corpus") or bool(_read_status(path))


def _read_status(path: Path) -> dict[str, Any]:
    recorded = _read_json(path / STATUS_FILE)
    return recorded if _has_keys(recorded, "state", "error") and recorded["state"] in STATES else {}


def _has_keys(value: Any, *keys: str) -> bool:
    return isinstance(value, dict) and all(key in value for key in keys)


def _read_json(path: Path) -> Any:
    # These files are not flushed to disk, so a power failure can leave one empty.
    with suppress(FileNotFoundError, IsADirectoryError, ValueError):
        return json.loads(path.read_text())
    return None


def _write_json(path: Path, value: Any) -> None:
    # Not `replace_atomically`: concurrent `scale` commands need distinct temporary files, and no fsync is required.
    temporary_path = path.with_name(f"{path.name}.{os.getpid()}")
    temporary_path.write_text(json.dumps(value))
    temporary_path.replace(path)
