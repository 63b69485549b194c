"""The script that `connection.local_ray` starts: it runs a Ray head on loopback until its parent exits.

It has its own process group, so Ctrl-C and signals to the launcher's group leave Ray up during the final checkpoint.
"""

import logging
import os
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from duelcap.runtime.ray_compat import LOCAL_ENVIRONMENT, isolate_dashboard_home


def kill_descendants() -> None:
    """Kill this process's descendants. `ray.shutdown` leaves Ray's agents running for a minute."""
    suspended: set[psutil.Process] = set()
    # Suspend first, so that no process forks or orphans a child between the listing and the kill.
    while running := set(psutil.Process().children(recursive=True)) - suspended:
        for process in running:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        suspended |= running
    for process in suspended:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(suspended, timeout=2)


def run_head(temporary_directory: Path, address_descriptor: int) -> None:
    """Start the head, write its address to `address_descriptor`, and kill it when stdin closes."""

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        kill_descendants()
        shutil.rmtree(temporary_directory)
        os._exit(0)

    watcher = threading.Thread(target=exit_with_parent)
    watcher.start()
    os.environ.update(LOCAL_ENVIRONMENT)
    with os.fdopen(address_descriptor, "w") as address_pipe:
        import ray

        with isolate_dashboard_home(temporary_directory / "home"):
            ray.init("local", log_to_driver=False, logging_level=logging.ERROR)
        address_pipe.write(ray.get_runtime_context().gcs_address)
    watcher.join()


if __name__ == "__main__":
    run_head(Path(sys.argv[1]), int(sys.argv[2]))
