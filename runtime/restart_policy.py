"""Decides whether a crashed worker is restarted or ends the run."""

import time
from collections import defaultdict

import click
from ray.exceptions import RayError, RayTaskError

from ..errors import UserError

# An exception is usually deterministic. A process exit (a signal, a lost node, a segfault) is more often transient.
MAX_EXCEPTIONS = 3
MAX_PROCESS_EXITS = 10
EXCEPTION_WINDOW_SECONDS = 600  # exceptions within this window accumulate even if the run's step advances


class RewardTermError(Exception):
    """A user's reward term raised in a worker. Unlike a UserError it may be transient, so the worker restarts."""


def get_cause(error: RayError) -> BaseException:
    return error.cause if isinstance(error, RayTaskError) else error


def get_traceback(error: RayError) -> str:
    """Return the worker's traceback, with its chained exceptions, or Ray's description of the process exit."""
    return click.unstyle(str(error))


def describe_crash(name: str, error: RayError) -> str:
    cause = get_cause(error)
    if isinstance(cause, UserError | RewardTermError):
        return f"{name}: {cause}"
    return f"{name} failed ({type(cause).__name__}: {cause})" if is_worker_exception(error) else f"{name} died"


def is_worker_exception(error: RayError) -> bool:
    """Return whether the worker's own code raised, as opposed to the exit of its process or of another worker."""
    return isinstance(error, RayTaskError) and not isinstance(error.cause, RayError)


class RestartPolicy:
    def __init__(self) -> None:
        # (worker name, whether it raised) -> the time and the step of each crash
        self._crashes: dict[tuple[str, bool], list[tuple[float, int]]] = defaultdict(list)

    def record_crash(self, name: str, error: RayError, max_step: int) -> None:
        """Raise `UserError` if the worker must not be restarted. `max_step` is the highest step of the run so far."""
        now, is_exception, summary = time.monotonic(), is_worker_exception(error), describe_crash(name, error)
        if isinstance(get_cause(error), UserError):
            raise UserError(*summary.splitlines())
        crashes = self._crashes[name, is_exception]
        crashes.append((now, max_step))
        window_start = now - EXCEPTION_WINDOW_SECONDS if is_exception else now
        crash_count = sum(step == max_step or crash_time > window_start for crash_time, step in crashes)
        if crash_count >= (MAX_EXCEPTIONS if is_exception else MAX_PROCESS_EXITS):
            raise UserError(f"{name} crashed {crash_count} times. The last checkpoint is kept.", summary)
