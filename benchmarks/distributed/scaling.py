"""Measure how `launch` scales: rollouts per second by actor count, and updates per second by learner count.

RUN supplies the recipe, corpus and weights; OPTIONS are passed to `launch`. Each count is interleaved with a run that
has one such worker. Each rollout is trained on once, so with one learner the two rates are equal. Learners split each
batch and run with the largest actor count. Use `--stage mle` if no core is left for actors.
"""

import time
from pathlib import Path

import click

from duelcap.storage.run import Run
from tests.support.run_process import RunProcess, get_matching_options

from .interleaving import TIME_SLICE_SECONDS, start_suspended

WARMUP_SLICE_COUNT = 5  # after every worker has appeared in the metrics log


def run_time_slices(runs, slice_count):
    for _ in range(slice_count):
        for run in runs:
            assert not run.has_exited
            run.run_time_slice()


def has_started_workers(run, actor_count):
    logged_keys = {key for row in run.read_training_rows() for key in row}
    return logged_keys >= {"seconds", *(f"actor/actor-{index}/images_per_second" for index in range(actor_count))}


def measure_update_rates(processes, actor_counts, seconds):
    """Return the updates per second of each of two runs."""
    with start_suspended(processes[0]) as baseline, start_suspended(processes[1]) as scaled:
        runs = baseline, scaled
        while not all(map(has_started_workers, runs, actor_counts)):
            run_time_slices(runs, 1)
        run_time_slices(runs, WARMUP_SLICE_COUNT)
        start_time = time.time()
        run_time_slices(runs, round(seconds / TIME_SLICE_SECONDS))
        return [
            run.compute_update_rate([row for row in run.read_training_rows() if row["time"] > start_time])
            for run in runs
        ]


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("work_directory", type=click.Path(path_type=Path))
@click.argument("source", metavar="RUN", type=click.Path(exists=True))
@click.option("--actors", default="1", help="Actor counts to measure with one learner, such as 2,4.")
@click.option("--learners", default="1", help="Learner counts to measure with the largest actor count.")
@click.option("--seconds", default=60.0, help="Measurement time for each run.")
@click.option("--stage", type=click.Choice(["rl", "mle"]), default="rl")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
def main(work_directory, source, actors, learners, seconds, stage, options):
    work_directory.mkdir(parents=True)
    counts = {"actors": sorted(map(int, actors.split(","))), "learners": sorted(map(int, learners.split(",")))}
    # With a learning rate of 0, caption lengths are stationary, so every measurement does the same work.
    settings = [f"start_from={source}", "mle.epochs=0", "warmup.epochs=0", "rl.epochs=0", "log_every=5"]
    settings += [f"{stage}={{epochs: 100000, rate: 0, validate_every: 100000}}", "validation_images=16"]
    for role, fixed_counts in (("actors", {"learners": 1}), ("learners", {"actors": counts["actors"][-1]})):
        for count in (count for count in counts[role] if count > 1):
            configurations = [fixed_counts | {role: worker_count} for worker_count in (1, count)]
            processes = [
                RunProcess(
                    work_directory / f"{role}-{count}-{index}",
                    [*settings, *(f"{key}={value}" for key, value in configuration.items())],
                    *get_matching_options(Run(source)),
                    *options,
                )
                for index, configuration in enumerate(configurations)
            ]
            actor_counts = [configuration["actors"] * (stage == "rl") for configuration in configurations]
            baseline_rate, rate = measure_update_rates(processes, actor_counts, seconds)
            efficiency = rate / baseline_rate / count
            print(f"{count} {role}: {rate:.2f} updates/s against {baseline_rate:.2f}, {efficiency:.0%} of linear")


if __name__ == "__main__":
    main()
