"""Detects that a thread has stopped making progress. It imports neither torch nor Ray."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Self

from ..errors import UserError

STALL_TIMEOUT_VARIABLE = "DUELCAP_STALL_SECONDS"
DEFAULT_STALL_TIMEOUT_SECONDS = 60.0
# The timeout grows to a multiple of the longest call that has returned, up to a multiple of its base value.
SLOW_CALL_FACTOR = 3
MAX_TIMEOUT_FACTOR = 30
SAMPLES_PER_TIMEOUT = 60
GRACE_PERIOD_FRACTION = 1 / 6


def get_stall_timeout() -> float:
    value = os.environ.get(STALL_TIMEOUT_VARIABLE, str(DEFAULT_STALL_TIMEOUT_SECONDS))
    if not (value.replace(".", "", 1).isdecimal() and 0.1 <= float(value) <= 1e6):
        raise UserError(f"{STALL_TIMEOUT_VARIABLE}={value!r} must be a number of seconds from 0.1 to 1000000.")
    return float(value)


def is_environment_frame(frame: FrameType) -> bool:
    """Return whether `frame` runs in `duelcap.envs`, the package that calls reward terms."""
    return frame.f_globals.get("__name__", "").startswith("duelcap.envs.")


@dataclass(frozen=True)
class Stall:
    timeout: float
    stack: str


class Watchdog:
    """Samples the thread that enters it, and calls `on_sample` from its own thread after each sample.

    Progress is a heartbeat or a change of the stack, so long work needs no heartbeats. A call of a reward term
    counts as one frame: a term that loops indefinitely is a stall.
    """

    def __init__(self, base_timeout: float, on_sample: Callable[[], None] = lambda: None) -> None:
        self.base_timeout = self.timeout = base_timeout
        self.sample_seconds = min(base_timeout, DEFAULT_STALL_TIMEOUT_SECONDS) / SAMPLES_PER_TIMEOUT
        self.idle_seconds = 0.0
        self.in_reward_term = False
        self.stall: Stall | None = None
        self._on_sample = on_sample
        self._has_heartbeat = False
        self._signature: object = None
        self._exit_event = threading.Event()
        self._sampler = threading.Thread(target=self._run_sampler, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self.thread_id = threading.get_ident()
        self._progress_time = time.monotonic()
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_event.set()
        self._sampler.join()
        self.stall = self._signature = None

    def record_heartbeat(self) -> None:
        self._has_heartbeat = True

    def _run_sampler(self) -> None:
        while not self._exit_event.wait(self.sample_seconds):
            self._take_sample()
            self._on_sample()

    def _take_sample(self) -> None:
        has_heartbeat, self._has_heartbeat = self._has_heartbeat, False
        frames = [] if has_heartbeat else self._get_frames()
        depth = next((index for index, frame in enumerate(frames) if is_environment_frame(frame)), None)
        self.in_reward_term = depth is not None
        # The reference to the term's frame keeps the next call from reusing its identity.
        term_frame = frames[depth - 1] if depth else None
        signature = term_frame, [(id(frame), frame.f_lasti) for frame in frames[depth:]]
        if has_heartbeat or signature != self._signature:
            now = time.monotonic()
            scaled_duration = SLOW_CALL_FACTOR * (now - self._progress_time)
            self.timeout = min(max(self.timeout, scaled_duration), MAX_TIMEOUT_FACTOR * self.base_timeout)
            self._signature, self._progress_time, self.idle_seconds, self.stall = signature, now, 0.0, None
            return
        self.idle_seconds += self.sample_seconds  # the clock would include time spent suspended
        if self.stall is None and self.idle_seconds >= self.timeout:
            self.stall = Stall(self.timeout, "".join(traceback.format_stack(frames[0])))

    def _get_frames(self) -> list[FrameType]:
        """Return the monitored thread's frames, innermost first."""
        frames, frame = [], sys._current_frames().get(self.thread_id)
        while frame:
            frames.append(frame)
            frame = frame.f_back
        return frames
