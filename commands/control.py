"""`status`, `scale` and `stop`. For a locally readable run directory they import neither torch nor Ray."""

from pathlib import Path
from typing import Any

import click

from ..errors import sanitize_line
from ..runtime import control
from .launch import CLUSTER_FILE_TYPE, DIRECTORY_TYPE
from .output import json_option, print_json

run_argument = click.argument("run", type=DIRECTORY_TYPE)
cluster_option = click.option(
    "--cluster", type=CLUSTER_FILE_TYPE, help="The file given to `launch`, if only that cluster can read RUN."
)


@click.command("status")
@run_argument
@cluster_option
@json_option
def show_status(run: Path, cluster: Path | None, as_json: bool) -> None:
    """Print a run's state, step, workers and errors."""
    if _forward_command(cluster, "status", run, *["--json"] * as_json):
        return
    (print_json if as_json else _print_status)(control.get_status(run))


@click.command("scale")
@run_argument
@click.option("--actors", type=click.IntRange(1, 1024), required=True, help="The target number of actors.")
@cluster_option
def scale_actors(run: Path, actors: int, cluster: Path | None) -> None:
    """Change the number of actors of a live run."""
    from ..runtime.resources import list_actor_count_warnings

    if _forward_command(cluster, "scale", run, f"--actors={actors}"):
        return
    status = control.request_actor_count(run, actors)
    click.echo(f"Requested {actors} actor{'s' * (actors > 1)}.")
    if "useful_actors" in status:
        for warning in list_actor_count_warnings(actors, status["fitting_actors"], status["useful_actors"]):
            click.echo(warning)


@click.command("stop")
@run_argument
@click.option(
    "--timeout",
    type=click.IntRange(min=0),
    default=600,
    help="Seconds to wait for the run to end. The request stays in effect afterwards.",
)
@cluster_option
def stop_run(run: Path, timeout: int, cluster: Path | None) -> None:
    """Write a checkpoint and end a live run."""
    if not _forward_command(cluster, "stop", run, f"--timeout={timeout}"):
        _print_status(control.stop_run(run, timeout))


def _forward_command(cluster: Path | None, command: str, run: Path, *options: str) -> bool:
    """Run `command` through the Jobs API if `cluster` uses it, and return whether it was forwarded."""
    if cluster is None:
        return False
    from ..configs.cluster import load_cluster

    cluster_file = load_cluster(cluster)
    if cluster_file.uses_jobs_api:
        from ..runtime.jobs import run_remote_command

        click.echo(run_remote_command(cluster_file, [command, *options, "--", str(run)]), nl=False)
    return cluster_file.uses_jobs_api


def _print_status(status: dict[str, Any]) -> None:
    lines = [status["state"] + (f", stage {status['stage']}, step {status['step']}" if status["stage"] else "")]
    lines += (status["error"] or "").splitlines()
    if status["restarts"]:
        lines.append(f"restarts: {status['restarts']}")
    if status["last_error"] and status["last_error"] != status["error"]:
        lines += f"last error: {status['last_error']}".splitlines()
    if status["last_error"] and status["error_log"]:
        lines.append(f"error log: {status['error_log']}")
    lines += [f"{name}: {status[f'{name}_url']}" for name in ("dashboard", "curves") if status.get(f"{name}_url")]
    for worker in filter(None, [*status["workers"], status.get("validator")]):
        device = worker.get("device") or "starting"
        lines.append(f"  {worker['name']:<10} pid {worker['pid']:<8} {device:<8} {worker.get('host', '')}")
    for stall in status["stalls"]:
        lines += [f"{stall['name']} is stalled:", *stall["stack"].splitlines()]
    actor_count = sum(worker["role"] == "actor" for worker in status["workers"])
    if missing_count := max(0, status.get("actors_asked", 0) - actor_count):
        lines.append(f"{missing_count} of the {status['actors_asked']} requested actors are not running.")
    click.echo("\n".join(map(sanitize_line, lines)))
