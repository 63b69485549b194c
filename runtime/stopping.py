"""Stop requests in the process that runs `train` or `launch`, and their escalation while it is stalled."""

import faulthandler
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from . import stop_guard
from .stop_guard import INTERRUPT_SIGNAL, STACK_DUMP_SIGNAL, STOP_SIGNALS
from .watchdog import GRACE_PERIOD_FRACTION, Stall, Watchdog, get_stall_timeout

EXIT_TIMEOUT_SECONDS = 20
STDERR = 2

# Otherwise the guard would read a signal to a forked child, such as a pool's worker, as a stop request.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


class StallInterrupt(BaseException):
    """Raised in a blocked main thread after a stop request. The trainer checkpoints as it propagates.

    It is not an Exception, so that a retry loop in a reward term does not suppress it.
    """


class StopHandler:
    """`on_stall` is called from another thread when the main thread stalls, and with None when it recovers."""

    def __init__(self, stop_path: Path, on_stall: Callable[[Stall | None], None]) -> None:
        self._stop_path, self._on_stall = stop_path, on_stall
        self._watchdog = Watchdog(get_stall_timeout(), self._handle_sample)
        self._grace_seconds = GRACE_PERIOD_FRACTION * self._watchdog.base_timeout
        self._is_signalled = self._is_interruptible = self._was_interrupted = False
        self._reported_stall: Stall | None = None
        self._blocked_seconds = 0.0  # since the stop request or the last interrupt

    def should_stop(self) -> bool:
        """Return whether a stop is requested, and record a heartbeat of the main thread."""
        self._watchdog.record_heartbeat()
        return self._is_requested()

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handle signals and monitor the main thread during the block."""
        with ExitStack() as stack:
            handlers: dict[int, Any] = dict.fromkeys(STOP_SIGNALS, self._handle_stop_signal)
            for signal_number, handler in (handlers | {INTERRUPT_SIGNAL: self._raise_interrupt}).items():
                stack.callback(signal.signal, signal_number, signal.signal(signal_number, handler))
            faulthandler.register(STACK_DUMP_SIGNAL, file=STDERR)
            stack.callback(faulthandler.unregister, STACK_DUMP_SIGNAL)
            self._start_guard(stack)
            stack.enter_context(self._watchdog)
            self._is_interruptible = True
            try:
                yield
            finally:
                self._is_interruptible = False
                if self._was_interrupted:
                    # The interpreter joins threads at exit, and the interrupted call may have left one blocked.
                    threading._register_atexit(  # type: ignore[attr-defined]
                        faulthandler.dump_traceback_later, EXIT_TIMEOUT_SECONDS, file=STDERR, exit=True
                    )

    def _start_guard(self, stack: ExitStack) -> None:
        signal_reader, signal_writer = os.pipe()
        for descriptor in (signal_reader, signal_writer):
            stack.callback(os.close, descriptor)
            os.set_blocking(descriptor, False)
        arguments = os.getpid(), self._stop_path, signal_reader, self._watchdog.timeout, self._grace_seconds
        command = [sys.executable, "-P", stop_guard.__file__, *map(str, arguments)]
        # The guard inherits this mask, and so survives a signal to the process group.
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            guard = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[signal_reader])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        stack.enter_context(guard)
        stack.callback(guard.kill)
        assert guard.stdin
        self._progress_descriptor = guard.stdin.fileno()
        os.set_blocking(self._progress_descriptor, False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(signal_writer, warn_on_full_buffer=False))

    def _is_requested(self) -> bool:
        return self._is_signalled or self._stop_path.exists()

    def _handle_stop_signal(self, signal_number: int, _: object) -> None:
        if self._is_signalled and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._is_signalled = True
        os.write(STDERR, b"\nStopping at a checkpoint. A second Ctrl-C exits immediately, without one.\n")

    def _raise_interrupt(self, *_: object) -> None:
        if self._is_interruptible and self._is_requested():
            self._was_interrupted = True
            raise StallInterrupt("The call was blocked when the stop was requested.")

    def _handle_sample(self) -> None:
        watchdog = self._watchdog
        with suppress(OSError):
            os.write(self._progress_descriptor, f"{watchdog.timeout} {watchdog.idle_seconds}\n".encode())
        if watchdog.stall is not self._reported_stall:
            self._reported_stall = watchdog.stall
            with suppress(OSError):
                self._on_stall(watchdog.stall)
        # A reward term runs between updates, so interrupting it loses no work and need not wait for a stall.
        is_blocked = watchdog.idle_seconds and (watchdog.in_reward_term or watchdog.stall) and self._is_requested()
        self._blocked_seconds = self._blocked_seconds + watchdog.sample_seconds if is_blocked else 0.0
        if self._blocked_seconds >= self._grace_seconds:
            self._blocked_seconds = 0.0
            signal.pthread_kill(watchdog.thread_id, INTERRUPT_SIGNAL)
