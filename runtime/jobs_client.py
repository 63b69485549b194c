"""A client of Ray's Jobs API that uses plain HTTP requests with a timeout, and reconnects when they fail."""

import logging
import os
import re
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from ..configs.cluster import ClusterFile
from ..errors import UserError
from ..monitor.terminal import log_message
from .ports import find_free_port, is_port_open
from .provisioning import read_launcher_config
from .ray_compat import create_submission_client

TUNNEL_TIMEOUT_SECONDS = 120
REQUEST_TIMEOUT_SECONDS = 60.0
RECONNECT_TIMEOUT_SECONDS = 120.0
RECONNECT_INTERVAL_SECONDS = 2.0
POLL_INTERVAL_SECONDS = 0.25
# The API returns the whole log for each request, so a long log is polled less often.
LOG_POLL_INTERVAL_SECONDS = 1.0
LOG_CHARACTERS_PER_SECOND = 50_000
# Ray's replies that a retry cannot change. A proxy without a backend may reply with any other status, 404 included.
PERMANENT_ERROR = re.compile(r"status code (400|413|404: Job \S+ does not exist)")


class JobsClient(ExitStack):
    """Connects on entry, to the dashboard at `address` or through an SSH tunnel to the cluster's head."""

    def __init__(self, cluster_file: ClusterFile) -> None:
        super().__init__()
        self.address = cluster_file.settings.address
        self._launcher_path = None if cluster_file.has_dashboard_address else cluster_file.launcher_path
        self._client: JobSubmissionClient | None = None

    def __enter__(self) -> "JobsClient":
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk"):
            logging.getLogger(name).setLevel(logging.WARNING)
        if self._launcher_path:
            read_launcher_config(self._launcher_path)
        self._send_request(lambda client: None, timeout=0)
        return self

    def submit_job(self, entrypoint: str, runtime_env: dict[str, Any]) -> str:
        """Submit a job and return its id. The id is generated here, so a retry cannot start a second job."""
        job_id = f"duelcap-{uuid.uuid4().hex[:16]}"

        def send_submission(client: JobSubmissionClient) -> None:
            try:
                client.submit_job(entrypoint=entrypoint, runtime_env=runtime_env, submission_id=job_id)
            except RuntimeError as error:
                if f"{job_id} already exists" not in str(error):
                    raise

        self._send_request(send_submission, RECONNECT_TIMEOUT_SECONDS)
        return job_id

    def wait_for_job(self, job_id: str) -> JobDetails:
        while not (job := self._get_job(job_id, RECONNECT_TIMEOUT_SECONDS)).status.is_terminal():
            time.sleep(POLL_INTERVAL_SECONDS)
        return job

    def follow_job(self, job_id: str, reconnect_timeout: float) -> JobDetails:
        """Print each line of the job's log once, and return the job when it has ended."""
        offset = 0
        while True:
            job, log = self._get_job(job_id, reconnect_timeout), ""
            has_ended = job.status.is_terminal()
            # The log is on the job's node, which may have died. Only the status decides whether to keep polling.
            with suppress(UserError):
                log = self.get_log(job_id)
            end = len(log) if has_ended else log.rfind("\n") + 1
            if end > offset:
                log_message(*log[offset:end].removesuffix("\n").split("\n"))
                offset = end
            if has_ended:
                return job
            time.sleep(max(LOG_POLL_INTERVAL_SECONDS, offset / LOG_CHARACTERS_PER_SECOND))

    def get_log(self, job_id: str) -> str:
        return self._send_request(lambda client: client.get_job_logs(job_id), RECONNECT_TIMEOUT_SECONDS)

    def delete_job(self, job_id: str) -> None:
        self._send_request(lambda client: client.delete_job(job_id), timeout=0)

    def _get_job(self, job_id: str, timeout: float) -> JobDetails:
        return self._send_request(lambda client: client.get_job_info(job_id), timeout)

    def _send_request[Result](self, request: Callable[[JobSubmissionClient], Result], timeout: float) -> Result:
        """Return the result of `request`, reconnecting for up to `timeout` seconds after it first fails."""
        deadline = None
        while True:
            try:
                self._client = self._client or self._create_client()
                result = request(self._client)
            except (OSError, RuntimeError) as error:
                self._client = None
                self.close()  # terminates the tunnel, which may be stalled
                is_first_failure, deadline = deadline is None, deadline or time.monotonic() + timeout
                is_permanent = isinstance(error, AuthenticationError) or PERMANENT_ERROR.search(str(error))
                if is_permanent or time.monotonic() >= deadline:
                    prefix = "" if self._launcher_path else f"Ray's Jobs API at {self.address}: "
                    raise UserError(prefix + " ".join(str(error).split())) from error
                if is_first_failure:
                    log_message(f"Disconnected from Ray's Jobs API. Reconnecting for up to {timeout:,.0f} seconds.")
                time.sleep(RECONNECT_INTERVAL_SECONDS)
            else:
                if deadline is not None:
                    log_message("Reconnected to Ray's Jobs API.")
                return result

    def _create_client(self) -> JobSubmissionClient:
        if self._launcher_path:
            self.address = self.enter_context(open_tunnel(self._launcher_path))
        return create_submission_client(self.address, REQUEST_TIMEOUT_SECONDS)


@contextmanager
def open_tunnel(launcher_path: Path) -> Iterator[str]:
    """Forward the head's dashboard over SSH, which needs no open port and encrypts the token. Yield its local URL."""
    port = find_free_port()
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "dashboard", str(launcher_path), f"--port={port}"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True) as tunnel:
        try:
            deadline = time.monotonic() + TUNNEL_TIMEOUT_SECONDS
            while not is_port_open(port):
                if tunnel.poll() is not None or time.monotonic() > deadline:
                    raise ConnectionError(f"Cannot reach the head of {launcher_path} through SSH. Is the cluster up?")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(tunnel.pid, signal.SIGTERM)
