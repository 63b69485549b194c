"""A process that ends its parent if the parent stays stalled after a stop request.

It works when native code holds the parent's GIL, so that neither threads nor signal handlers run there.
`stopping.StopHandler` runs this file as a script, so it imports no duelcap module.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
INTERRUPT_SIGNAL = signal.SIGUSR1
STACK_DUMP_SIGNAL = signal.SIGUSR2
POLLS_PER_GRACE_PERIOD = 20


def read_available_bytes(descriptor: int) -> bytes:
    with suppress(BlockingIOError):
        return os.read(descriptor, 1 << 16)
    return b""


def write_message(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


def kill_run_processes(parent_pid: int) -> None:
    """Kill the parent and its descendants in its process group. A local Ray has its own group, and exits by itself."""
    import psutil

    parent = psutil.Process(parent_pid)
    for process in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and os.getpgid(process.pid) == os.getpgrp():
                process.kill()


def guard_parent(
    parent_pid: int, stop_path: Path, signal_descriptor: int, timeout: float, grace_seconds: float
) -> None:
    """Poll the watchdog's "timeout idle_seconds" lines on stdin, and the parent's signals on `signal_descriptor`."""
    os.set_blocking(sys.stdin.fileno(), False)
    poll_seconds = min(1.0, grace_seconds / POLLS_PER_GRACE_PERIOD)
    # Durations count polls, because the clock also runs while the process group is suspended.
    idle_seconds = silent_seconds = overdue_seconds = 0.0
    stop_requested = is_reported = False
    while os.getppid() == parent_pid:
        if samples := read_available_bytes(sys.stdin.fileno()).splitlines():
            timeout, idle_seconds = map(float, samples[-1].split())
            silent_seconds, is_reported = 0.0, False
        elif silent_seconds >= timeout and not is_reported:  # the watchdog cannot report this stall
            write_message(f"The run is stalled: native code has held the GIL for {timeout:.0f} s. `stop` ends the run.")
            os.kill(parent_pid, STACK_DUMP_SIGNAL)
            is_reported = True
        signals = read_available_bytes(signal_descriptor)
        stop_requested |= stop_path.exists() or any(number in signals for number in STOP_SIGNALS)
        is_overdue = stop_requested and idle_seconds + silent_seconds >= timeout
        overdue_seconds = overdue_seconds + poll_seconds if is_overdue else 0.0
        if overdue_seconds == poll_seconds:
            os.kill(parent_pid, INTERRUPT_SIGNAL)
        elif overdue_seconds > 3 * grace_seconds:
            write_message("The stalled run ignores interrupts, and is killed. Its last checkpoint is kept.")
            kill_run_processes(parent_pid)
            return
        time.sleep(poll_seconds)
        silent_seconds += poll_seconds


if __name__ == "__main__":
    guard_parent(int(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), float(sys.argv[5]))
