"""Keeping torch's threads fast when other programs use the same cores.

An idle OpenMP thread spins for milliseconds, which is fastest on free cores. Under contention it spins on the core
that its peer needs, and training slows several times over. Fewer threads would change floating-point results.
Instead this uses libgomp's documented rule: its threads stop spinning while they outnumber the cores.
"""

import os
import threading
import time
from functools import cache

import psutil
import torch

SAMPLE_SECONDS = 0.25
TOLERANCE_CORES = 0.25  # of other programs' load, which is ignored
PARALLEL_ELEMENT_COUNT = 2**20  # enough for torch to start an OpenMP team


class SpinThrottle:
    def __init__(self) -> None:
        self.cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self.release_event: threading.Event | None = None  # exists while spinning is throttled
        self.has_one_free_core = False  # then kernels whose results do not depend on the thread count run serially
        self.sample_time, self.foreign_seconds = time.monotonic(), self._measure_foreign_seconds()

    def _measure_foreign_seconds(self) -> float:
        """Return the CPU time that other processes have used on this process's cores, plus a constant."""
        times = [entry for core, entry in enumerate(psutil.cpu_times(percpu=True)) if core in self.cores]
        return sum(entry.user + entry.nice + entry.system for entry in times) - time.process_time()

    def update_policy(self) -> None:
        """Throttle spinning while too few cores are free for torch's threads. Call this between updates."""
        if (elapsed := time.monotonic() - self.sample_time) < SAMPLE_SECONDS:
            return
        foreign_seconds, thread_count = self._measure_foreign_seconds(), torch.get_num_threads()
        free_cores = len(self.cores) - (foreign_seconds - self.foreign_seconds) / elapsed
        self.sample_time, self.foreign_seconds = self.sample_time + elapsed, foreign_seconds
        is_contended = thread_count > 1 and free_cores < thread_count - TOLERANCE_CORES
        self.has_one_free_core = is_contended and free_cores < 1.5
        if is_contended and not self.release_event:
            self.release_event = threading.Event()
            for _ in range(len(self.cores) // (thread_count - 1)):
                threading.Thread(target=_hold_idle_team, args=[self.release_event], daemon=True).start()
        elif self.release_event and not is_contended:
            self.release_event.set()
            self.release_event = None


def _hold_idle_team(release_event: threading.Event) -> None:
    """Start an OpenMP team for this thread, which sleeps and is freed when the thread exits."""
    torch.ones(PARALLEL_ELEMENT_COUNT, dtype=torch.uint8, device="cpu")
    release_event.wait()


@cache
def get_spin_throttle() -> SpinThrottle:
    return SpinThrottle()
