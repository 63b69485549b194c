"""Run processes in alternating time slices, so that drift in the machine's speed affects all of them equally."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from subprocess import TimeoutExpired

import numpy as np
import psutil

from duelcap.monitor.log import Row, is_validation
from tests.support.run_process import RunProcess

TIME_SLICE_SECONDS = 2.0  # long enough to refill the CPU caches, and shorter than any timeout of a run


class TimeSlicedRun:
    """A run whose processes are suspended outside its time slices."""

    def __init__(self, run: RunProcess) -> None:
        self.run, self.slice_boundaries = run, [time.time()]
        self._suspend_processes()

    def _suspend_processes(self) -> None:
        self._suspended = [] if self.has_exited else self.run.list_processes()
        for process in self._suspended:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        self.slice_boundaries.append(time.time())

    def resume_processes(self) -> None:
        self.slice_boundaries.append(time.time())
        for process in reversed(self._suspended):
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def run_time_slice(self, seconds: float = TIME_SLICE_SECONDS) -> None:
        if not self.has_exited:
            self.resume_processes()
            with suppress(TimeoutExpired):
                self.run.process.wait(seconds)
            self._suspend_processes()

    @property
    def has_exited(self) -> bool:
        assert not self.run.process.poll(), self.run.read_log()
        return self.run.process.returncode is not None

    def compute_active_seconds(self, timestamp: float) -> float:
        """Return the total duration of the time slices before `timestamp`, a value of `time.time()`."""
        starts, ends = np.reshape(self.slice_boundaries, (-1, 2)).T
        return float((np.clip(timestamp, starts, ends) - starts).sum())

    def read_training_rows(self) -> list[Row]:
        return [row for row in self.run.read_metrics() if not is_validation(row)]

    def compute_update_rate(self, rows: Sequence[Row]) -> float:
        """Return the updates per active second between the first and the last of `rows`."""
        start, end = (self.compute_active_seconds(row["time"]) for row in (rows[0], rows[-1]))
        return (rows[-1]["step"] - rows[0]["step"]) / (end - start)


@contextmanager
def start_suspended(run: RunProcess) -> Iterator[TimeSlicedRun]:
    with run:
        sliced_run = TimeSlicedRun(run)
        try:
            yield sliced_run
        finally:
            sliced_run.resume_processes()  # suspended Ray processes would not exit with the launcher
