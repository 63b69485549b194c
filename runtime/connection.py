"""Connects this process to Ray as a driver whose workers import the same code as it does."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from ..allocator import get_worker_environment
from ..configs.schema import Recipe
from ..errors import UserError
from . import head_process
from .ray_compat import bind_driver_to_loopback, disable_uv_runtime_env, patch_environment
from .staging import PACKAGE_DIRECTORY, stage_code


@contextmanager
def local_ray(environment: Mapping[str, str]) -> Iterator[str]:
    """Start Ray on loopback with the extra variables in `environment`, connect, and yield the dashboard's URL.

    All of Ray's processes exit at the end of the block, or when this process is killed.
    """
    directory = Path(tempfile.mkdtemp(prefix="duelcap-"))  # removed by the head process
    (directory / "duelcap").symlink_to(PACKAGE_DIRECTORY)
    # Workers start in `directory`, so relative entries would no longer locate the user's modules.
    user_paths = [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
    python_path = ":".join(map(str, [directory, *user_paths]))
    read_descriptor, write_descriptor = os.pipe()
    with subprocess.Popen(
        [sys.executable, "-P", head_process.__file__, str(directory), str(write_descriptor)],
        stdin=subprocess.PIPE,
        pass_fds=[write_descriptor],
        cwd=directory,
        env={**os.environ, **get_worker_environment(), **environment, "PYTHONPATH": python_path},
        process_group=0,
    ):
        os.close(write_descriptor)
        with os.fdopen(read_descriptor) as address_pipe:
            address = address_pipe.read()
        if not address:
            raise UserError("Ray did not start on this machine. See its error output above.")
        with bind_driver_to_loopback(), _connect_driver(address, directory) as dashboard_url:
            yield dashboard_url


@contextmanager
def join_ray(address: str, recipe: Recipe) -> Iterator[str]:
    """Connect to the cluster that this machine is a node of, upload the code, and yield the dashboard's URL."""
    # Inside a Ray job, the variable lets `directory` replace the job's `working_dir` for the workers.
    with stage_code(recipe) as directory, patch_environment(RAY_OVERRIDE_JOB_RUNTIME_ENV="1"), ExitStack() as stack:
        try:
            if address != "auto":  # `ray.init` would retry an unreachable address for minutes
                parts = urlsplit(f"//{address}")
                socket.create_connection((parts.hostname, parts.port or 0), timeout=10).close()
            runtime_env = {"working_dir": str(directory), "env_vars": get_worker_environment()}
            dashboard_url = stack.enter_context(_connect_driver(address, directory, runtime_env=runtime_env))
        except OSError as error:
            raise UserError(f"Cannot join the Ray cluster at {address}: {error}") from error
        yield dashboard_url


@contextmanager
def _connect_driver(address: str, code_directory: Path, **options: Any) -> Iterator[str]:
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        # Ray adds the driver's working directory to the workers' import path. In a clone, that would make
        # `models` and `metrics` top-level packages.
        with chdir(code_directory), disable_uv_runtime_env():
            context = ray.init(address, logging_level=logging.ERROR, **options)
        signal.signal(signal.SIGTERM, sigterm_handler)
        yield f"http://{context.dashboard_url}" if context.dashboard_url else ""
    finally:
        ray.shutdown()


def describe_token_location() -> str:
    if os.environ.get("RAY_AUTH_TOKEN"):
        return "$RAY_AUTH_TOKEN"
    return os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")
