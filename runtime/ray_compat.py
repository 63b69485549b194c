"""Every patch of Ray and every use of its private API. Review this module when the Ray version changes.

Each function imports Ray itself, because `LOCAL_ENVIRONMENT` must be applied before Ray's first import.
"""

import os
import site
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Also applies on Linux: bind to loopback, without a route lookup towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would upload the working directory and reinstall it for its workers.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Workers inherit the launcher's niceness. Ray's default would lower their priority.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Longer monitoring intervals: each poll preempts a learner, and a single node has no peer to report its load to.
    "REPORTER_UPDATE_INTERVAL_MS": "15000",
    "METRICS_RECORD_INTERVAL_S": "60",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "5",
    "RAY_memory_monitor_refresh_ms": "1000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "1000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "10000",
}


@contextmanager
def patch_environment(**variables: str) -> Iterator[None]:
    """Set `variables` inside the block, then restore the whole environment, which Ray also modifies."""
    original = os.environ.copy()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def _patch_attribute(target: object, name: str, value: object) -> Iterator[None]:
    original = getattr(target, name)  # raises AttributeError if Ray has renamed it, so no patch is silently skipped
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, original)


def bind_driver_to_loopback() -> AbstractContextManager[None]:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 to a process that has already imported Ray."""
    from ray._private import ray_constants

    return _patch_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def disable_uv_runtime_env() -> AbstractContextManager[None]:
    """Apply RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 to a process that has already imported Ray."""
    from ray._private import ray_constants

    return _patch_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def isolate_dashboard_home(home: Path) -> AbstractContextManager[None]:
    """Create the directory `home`, and make it the HOME of any dashboard process started inside the block.

    The dashboard probes cloud metadata addresses, even with usage statistics disabled, unless its HOME contains
    ray_bootstrap_config.yaml. In the user's home directory, that file would affect other Ray tools.
    """
    from ray._private import services

    home.mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    (home / ".ray").symlink_to(Path.home() / ".ray")  # contains the authentication token
    start_api_server = services.start_api_server

    def start_isolated_api_server(*args: Any, **kwargs: Any) -> Any:
        with patch_environment(HOME=str(home), PYTHONUSERBASE=site.getuserbase()):
            return start_api_server(*args, **kwargs)

    return _patch_attribute(services, "start_api_server", start_isolated_api_server)


def get_auth_token() -> str:
    """Return Ray's authentication token, or an empty string if authentication is disabled."""
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    return AuthenticationTokenLoader.instance().get_raw_token()


def get_node_provider(launcher_config: dict[str, Any]) -> Any:
    from ray.autoscaler._private.providers import _get_node_provider

    return _get_node_provider(launcher_config["provider"], launcher_config["cluster_name"])


def create_submission_client(address: str, timeout: float) -> "JobSubmissionClient":
    """Return a Jobs API client with a request `timeout`. Ray sets none, so a stalled port-forward would block it."""
    from ray.job_submission import JobSubmissionClient

    class TimeoutClient(JobSubmissionClient):
        def _do_request(self, *args: Any, **kwargs: Any) -> Any:
            return super()._do_request(*args, **{"timeout": timeout, **kwargs})

    # Otherwise RAY_ADDRESS in the user's environment would override `address`.
    with patch_environment(RAY_API_SERVER_ADDRESS=address):
        return TimeoutClient(address)
