"""The lock that one process holds on a run directory. The kernel releases it when that process exits."""

import fcntl
import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from ..errors import UserError

LOCK_FILE = ".lock"


def acquire_lock(directory: Path) -> IO[str]:
    """Create `directory` and its lock file if they are missing, and return that file, locked."""
    for _ in range(10):  # `is_locked` holds a shared lock briefly
        with ExitStack() as stack, suppress(BlockingIOError, FileNotFoundError):
            directory.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context((directory / LOCK_FILE).open("a"))
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder deletes the file if its request is rejected.
            if os.path.samestat(os.fstat(lock_file.fileno()), (directory / LOCK_FILE).stat()):
                stack.pop_all()
                return lock_file
        time.sleep(0.05)
    raise UserError(f"{directory} is already running. End it with `stop`, or choose another --run.")


def release_lock(lock_file: IO[str]) -> None:
    with lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_UN)  # `close` does not release it while a forked child has the descriptor


def is_locked(directory: Path) -> bool:
    try:
        with (directory / LOCK_FILE).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
