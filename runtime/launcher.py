"""The life cycle of one run, on Ray or in this process."""

import hashlib
import os
import secrets
import socket
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from .. import hardware
from ..configs.cluster import Cluster
from ..configs.documents import read_yaml
from ..configs.recipes import DEFAULT_RECIPE, list_recipe_names
from ..errors import UserError
from ..monitor.terminal import log_message
from ..monitor.watcher import Watcher
from ..storage.run import Run
from ..training.run_setup import open_run
from ..training.summary import print_run_summary
from .control import TOKEN_FILE, RunControl
from .ray_compat import get_auth_token, patch_environment
from .stopping import StallInterrupt


@dataclass(frozen=True)
class Request:
    """The command-line options that define a run."""

    recipe: str | None
    size: str | None
    corpus: Path | None
    path: Path | None
    overrides: list[str]

    def get_run_directory(self, parent: Path) -> Path:
        """Return --run, or else a name derived from the options, so that the same command resumes the run."""
        if self.path:
            return self.path
        # rl.epochs is excluded, so that a higher value extends the same run.
        settings = sorted(item for item in self.overrides if not item.startswith("rl.epochs="))
        if self.recipe and self.recipe not in list_recipe_names() and Path(self.recipe).is_file():
            settings.append(repr(read_yaml(Path(self.recipe))))  # an edited recipe file starts a new run
        parts = [
            Path(self.recipe or DEFAULT_RECIPE).stem,
            self.size,
            self.corpus.resolve().name if self.corpus else "scenes",
            hashlib.sha256(repr(settings).encode()).hexdigest()[:6] if settings else None,
        ]
        return parent / "-".join(filter(None, parts))


def run_in_process(request: Request) -> None:
    def train_run(run: Run, control: RunControl) -> bool:
        from ..training.local import train_locally

        process = {"pid": os.getpid(), "host": socket.gethostname(), "device": _report_device(run)}
        control.update_status(workers=[{"role": "learner", "name": "learner-0", **process}])
        with Watcher(run.path, gauges=False):
            return train_locally(run, control.should_stop)

    _execute_run(request, request.get_run_directory(Cluster().runs), "train", train_run)


def _report_device(run: Run) -> str:
    """Print and return this process's device. If the machine's GPU is unusable, print the cause too."""
    device = hardware.get_default_device()
    if (device.type == "cuda" or hardware.has_visible_gpu()) and (cause := hardware.try_cuda_device(device.index or 0)):
        if device.type == "cuda":
            raise UserError(f"{device} is unusable: {cause}", "To train on the CPU, set CUDA_VISIBLE_DEVICES=''.")
        log_message(f"This machine's GPU is unusable: {cause}", "Continuing on the CPU.")
    log_message(f"Device: {hardware.describe_device(device, run.recipe.precision)}")
    return str(device)


def run_on_ray(request: Request, cluster: Cluster) -> None:
    from ..monitor.server import CurvesServer
    from . import connection
    from .broker import Broker
    from .supervisor import Supervisor

    broker = Broker(cluster)

    def supervise_run(run: Run, control: RunControl) -> bool:
        # The first error ends the run. Ray would print a traceback for each other worker that has the same error.
        with patch_environment(RAY_IGNORE_UNHANDLED_ERRORS="1"), ExitStack() as stack:
            token = secrets.token_hex()  # replaced by Ray's token if the cluster has one
            server = stack.enter_context(CurvesServer(run.path, lambda: token, port=cluster.curves_port))
            environment = server.get_ray_environment() if cluster.address == "local" else {}
            if cluster.address == "local":
                dashboard_url = stack.enter_context(connection.local_ray(environment))
            else:
                dashboard_url = stack.enter_context(connection.join_ray(cluster.address, run.recipe))
            control.update_status(dashboard_url=dashboard_url or None, curves_url=server.url)
            log_message(f"Queues: {broker.description}")
            log_message(f"Ray dashboard: {dashboard_url or 'this cluster has none'}")
            log_message(f"Reward curves: {'its Metrics tab, or ' if environment else ''}{server.url}")
            if ray_token := get_auth_token():
                token, location = ray_token, connection.describe_token_location()
            else:
                (run.path / TOKEN_FILE).touch(mode=0o600)
                (run.path / TOKEN_FILE).write_text(token)
                location = str(run.path / TOKEN_FILE)
            log_message(f"Log in with the token in {location}")
            stack.enter_context(Watcher(run.path, gauges=True))
            return Supervisor(run, cluster, broker, control).supervise_run()

    _execute_run(request, request.get_run_directory(cluster.runs), "launch", supervise_run)


def _execute_run(request: Request, directory: Path, command: str, train: Callable[[Run, RunControl], bool]) -> None:
    with RunControl(directory.absolute()) as control:
        corpus = request.corpus and request.corpus.absolute()
        run = open_run(control.path, request.recipe, request.size, corpus, request.overrides)
        if run.is_finished:
            control.update_status(state="finished", error=None)
            log_message(f"{directory} is finished. Extend it with --set rl.epochs=N, or start another with --run.")
            return
        log_message(f"Run: {directory} (if it is interrupted, the same command resumes it)")
        with control.track_command(command):
            try:
                is_finished = train(run, control)
            except StallInterrupt:
                summary = "A blocked call was interrupted to stop the run."
                log_message(f"{summary} {control.record_error(summary, traceback.format_exc())}")
                is_finished = False
            control.update_status(state="finished" if is_finished else "stopped")
    if is_finished:
        print_run_summary(run)
        log_message(f"Finished {directory}.")
    else:
        log_message(f"Stopped {directory}. The same command resumes it from step {run.step:,}.")
