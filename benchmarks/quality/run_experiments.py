"""Train every experiment of docs/results.md, then write its tables and plot to RESULTS_DIRECTORY.

CORPUS is Flickr8k, prepared with `--regions detector`. Repeat the command to resume; finished runs are kept.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from duelcap.configs.recipes import load_recipe, load_user_settings
from duelcap.storage.run import Run
from duelcap.training.corpus_defaults import fit_epochs
from tests.support.run_process import CLI_PATH

from .experiments import EXPERIMENTS_PATH, read_experiments
from .report import write_report

# These do not affect the final weights. `start_from` is an absolute path, which changes if the directory moves.
IGNORED_SETTINGS = {"start_from": True, "checkpoint_seconds": True, "select_by": True}
IGNORED_SETTINGS |= {"mle": {"validate_every"}, "rl": {"validate_every"}}
EXISTING_PATH = click.Path(exists=True, path_type=Path)


def is_finished(experiment, run_path, overrides):
    if not (run_path / "run.json").exists():
        return False
    run, arguments = Run(run_path), (experiment.recipe, experiment.size, overrides)
    expected = fit_epochs(load_recipe(*arguments), run.open_corpus(), load_user_settings(*arguments))
    # Unless it is set, `max_length` is fitted to the corpus.
    ignored = IGNORED_SETTINGS | dict.fromkeys({"max_length"} - expected.model_fields_set, True)
    if not experiment.start:
        ignored |= {"reward": True, "rl": set(type(expected.rl).model_fields) - {"epochs"}}
    if run.recipe.model_dump(exclude=ignored) != expected.model_dump(exclude=ignored):
        raise click.ClickException(f"The settings of {run_path} differ from its experiment's. Move it to retrain.")
    return run.is_finished


def train_experiment(experiment, seed, corpus, results_directory, dependency):
    if dependency:
        dependency.result()
    run_path = experiment.get_run_path(results_directory, seed)
    overrides = experiment.build_overrides(results_directory, seed)
    if is_finished(experiment, run_path, overrides):
        return
    command = [sys.executable, CLI_PATH, experiment.command, f"--corpus={corpus}", f"--run={run_path}"]
    command += [f"--recipe={experiment.recipe}", f"--size={experiment.size}", *(f"--set={item}" for item in overrides)]
    click.echo(f"Training {run_path.name}", err=True)
    with (log_path := results_directory / f"{run_path.name}.log").open("a") as log:
        if subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=log, stderr=log).returncode:
            raise click.ClickException(f"The run {run_path.name} failed: see {log_path}.")


@click.command(help=__doc__)
@click.argument("corpus", type=EXISTING_PATH)
@click.argument("results_directory", type=click.Path(resolve_path=True, path_type=Path))
@click.option("--jobs", "job_count", type=click.IntRange(1), default=os.cpu_count(), help="Concurrent one-thread runs.")
@click.option("--only", "names", multiple=True, help="An experiment, with its `start` and `against` dependencies.")
@click.option("--experiments", "path", type=EXISTING_PATH, default=EXPERIMENTS_PATH, help="Another experiments file.")
def main(corpus, results_directory, job_count, names, path):
    experiments, futures = read_experiments(path, names), {}
    results_directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(job_count) as pool:
        for experiment in sorted(experiments.values(), key=lambda experiment: experiment.start is not None):
            for seed in range(experiment.seeds):
                dependency = futures.get((experiment.start, seed % experiment.start_seeds))
                arguments = experiment, seed, corpus, results_directory, dependency
                futures[experiment.name, seed] = pool.submit(train_experiment, *arguments)
        try:
            for future in futures.values():
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
    click.echo(write_report(experiments, results_directory))


if __name__ == "__main__":
    main()
