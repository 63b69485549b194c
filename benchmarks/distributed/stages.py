"""Measure images per second in each stage under `train` and `launch`, and the time to the first update.

Each of RUNS supplies its recipe name, size, corpus and weights. The stages are shortened and the learning rates are 0.
"""

import math
from pathlib import Path

import click

from duelcap.monitor.log import is_validation
from duelcap.storage.run import Run
from tests.support.run_process import RunProcess, get_matching_options

from .interleaving import TIME_SLICE_SECONDS, start_suspended

COMMANDS, STAGES = ("train", "launch"), ("mle", "warmup", "rl")
UPDATE_COUNT = 80  # in each stage
WARMUP_STEPS = 14  # which load kernels and wait for actors to start


def build_short_run_settings(source):
    settings = [f"{name}={{epochs: {UPDATE_COUNT / source.stages[0].steps_per_epoch}, rate: 0}}" for name in STAGES]
    return [*settings, f"start_from={source.path}", "validation_images=16", "log_every=2"]


def compare_commands(source, work_directory, settings):
    """Run both commands to completion. The one at the lower step gets longer time slices, so their stages overlap."""
    processes = [
        RunProcess(
            work_directory / f"{source.path.name}-{name}", settings, *get_matching_options(source), command_name=name
        )
        for name in COMMANDS
    ]
    with start_suspended(processes[0]) as train, start_suspended(processes[1]) as launch:
        while not (train.has_exited and launch.has_exited):
            trailing, leading = sorted((launch, train), key=lambda sliced_run: sliced_run.run.get_status()["step"])
            trailing.run_time_slice()
            leading.run_time_slice(TIME_SLICE_SECONDS / 4)
        batch_size = source.stages[0].image_count / source.stages[0].steps_per_epoch
        return [summarize_run(sliced_run, batch_size) for sliced_run in (train, launch)]


def summarize_run(sliced_run, batch_size):
    rows = sliced_run.read_training_rows()
    stages = [[row for row in rows if row["stage"] == name and row["stage_step"] >= WARMUP_STEPS] for name in STAGES]
    rates = [batch_size * sliced_run.compute_update_rate(stage) if stage else math.nan for stage in stages]
    cider = [row["val/CIDEr"] for row in sliced_run.run.read_metrics() if is_validation(row)][-1]
    startup_seconds, total_seconds = map(sliced_run.compute_active_seconds, (rows[0]["time"], math.inf))
    return startup_seconds, *rates, total_seconds, 100 * cider


@click.command(help=__doc__)
@click.argument("work_directory", type=click.Path(path_type=Path))
@click.argument("runs", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--whole", "is_whole_run", is_flag=True, help="Train the unmodified recipe from start to end.")
def main(work_directory, runs, is_whole_run):
    work_directory.mkdir(parents=True)
    print(" " * 14, *(f"{name:>9}" for name in ("start, s", *STAGES, "total, s", "CIDEr")), sep="")
    for source in map(Run, runs):
        settings = [] if is_whole_run else build_short_run_settings(source)
        for name, values in zip(COMMANDS, compare_commands(source, work_directory, settings)):
            print(f"{source.recipe.name:7}{name:7}", *(f"{value:9.1f}" for value in values), sep="", flush=True)


if __name__ == "__main__":
    main()
