"""Submits runs and control commands to a remote cluster as Ray jobs."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import yaml
from ray.job_submission import JobDetails, JobStatus

from ..configs.cluster import ClusterFile
from ..configs.recipes import copy_recipe, get_default_size, list_recipe_names, load_recipe
from ..errors import UserError
from ..monitor.terminal import log_message
from .connection import describe_token_location
from .jobs_client import JobsClient
from .launcher import Request
from .provisioning import ensure_cluster
from .staging import stage_code

COMMAND = ["python", "-m", "duelcap.cli"]
# Separates Ray's setup lines from the command's output in a job's log. Ray's entrypoint line may follow it.
OUTPUT_MARKER = "--- duelcap ---"
STOP_TIMEOUT_SECONDS = 300
FOLLOW_RECONNECT_TIMEOUT_SECONDS = 3600.0


def submit_run(request: Request, cluster_file: ClusterFile) -> None:
    """Submit the run as a Ray job, and print its log until it ends or the user presses Ctrl-C."""
    settings, launcher_path = cluster_file.settings, cluster_file.launcher_path
    run_directory = request.get_run_directory(settings.runs)
    # Validate the recipe and the paths before any node is provisioned.
    recipe = load_recipe(request.recipe, request.size or get_default_size(request.corpus), request.overrides)
    paths = {"--run (or `runs`)": run_directory, "--corpus": request.corpus, "start_from": recipe.start_from}
    for name, path in paths.items():
        if path and not str(path).startswith(("/", "~")):
            raise UserError(
                f"{name} is {path}, but the paths of a Ray job must be absolute, on a file system that its nodes share."
            )
    with stage_code(recipe) as directory:
        arguments = _stage_settings(directory, request, cluster_file)
        if launcher_path:
            if not cluster_file.has_dashboard_address and "address" in settings.model_fields_set:
                log_message(f"address={settings.address} is not used: submitting to the head of {launcher_path}.")
            ensure_cluster(launcher_path, cluster_file.has_dashboard_address)
        with JobsClient(cluster_file) as client:
            job_id = client.submit_job(
                shlex.join([*COMMAND, "launch", f"--run={run_directory}", *arguments]),
                # The variable makes `ray job stop` wait for the final checkpoint.
                {"working_dir": str(directory), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_TIMEOUT_SECONDS)}},
            )
            log_message(f"Submitted Ray job {job_id} to {client.address} (token: {describe_token_location()}).")
            log_message(f"Ctrl-C leaves it running. To end it: stop {run_directory} --cluster FILE")
            try:
                job = client.follow_job(job_id, FOLLOW_RECONNECT_TIMEOUT_SECONDS)
            except KeyboardInterrupt:
                return
            except UserError as error:
                advice = f"Ray job {job_id} may still be running. To check: status {run_directory} --cluster FILE"
                raise UserError(*error.args, advice) from error
    if job.status == JobStatus.FAILED:
        raise UserError(f"Ray job {job_id} failed: {_get_first_message_line(job)}")


def run_remote_command(cluster_file: ClusterFile, arguments: Sequence[str]) -> str:
    """Run a duelcap command on the cluster, and return its output."""
    with stage_code() as directory, JobsClient(cluster_file) as client:
        entrypoint = f"echo {OUTPUT_MARKER}; {shlex.join([*COMMAND, *arguments])}"
        job_id = client.submit_job(entrypoint, {"working_dir": str(directory)})
        job = client.wait_for_job(job_id)
        log = client.get_log(job_id).replace(f"Running entrypoint for job {job_id}: {job.entrypoint}\n", "")
        output = log.partition(f"{OUTPUT_MARKER}\n")[2]
        if job.status != JobStatus.SUCCEEDED:
            raise UserError(*(output.removeprefix("Error: ").strip() or _get_first_message_line(job)).split("\n"))
        with suppress(UserError):  # the command has succeeded; only its entry in the dashboard would remain
            client.delete_job(job_id)
    return output


def _stage_settings(directory: Path, request: Request, cluster_file: ClusterFile) -> list[str]:
    """Write the settings to `directory`, keeping any Redis password off the command line. Return the job's options."""
    # Omit defaults, because the default of `threads` depends on this machine's environment.
    settings = cluster_file.settings.model_dump(mode="json", exclude_unset=True) | {"address": "auto"}
    (directory / "cluster.yaml").write_text(yaml.safe_dump(settings))
    recipe = request.recipe
    if recipe and recipe not in list_recipe_names():
        recipe = str(copy_recipe(recipe, directory / "recipe").relative_to(directory))
    options = {"cluster": "cluster.yaml", "recipe": recipe, "size": request.size, "corpus": request.corpus}
    arguments = [f"--{name}={value}" for name, value in options.items() if value]
    return arguments + [f"--set={override}" for override in request.overrides]


def _get_first_message_line(job: JobDetails) -> str:
    return (job.message or "").partition("\n")[0]
