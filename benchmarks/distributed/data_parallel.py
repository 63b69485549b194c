"""Measure how likelihood updates scale over learners with one core each, using gloo without Ray.

Timings of one learner and of all learners are interleaved, so that drift in the machine's speed affects both equally.
"independent" is all learners without all-reduce, which is the limit set by the cores themselves.
"""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click
import torch
from torch import distributed, multiprocessing

from duelcap.learner.learner import Learner
from duelcap.learner.objectives import TrainingBatch
from duelcap.storage.run import Run
from duelcap.storage.saved_model import SavedModel
from duelcap.training.profiling import Profiler

WARMUP_ROUND_COUNT = 2  # which compile kernels


def time_update(learner, image_ids):
    """Return the seconds until every rank has finished. A rank whose `learner` is None only waits."""
    distributed.barrier()
    start_time = time.perf_counter()
    if learner:
        learner.update_models(TrainingBatch(image_ids, None, 0), lr_multiplier=0)
    distributed.barrier()
    return time.perf_counter() - start_time


def run_rank(rank, world_size, run_path, shard_sizes, round_count, rendezvous_directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{rendezvous_directory}/group", rank=rank, world_size=world_size)
    run = Run(run_path)
    profiler = Profiler(run.recipe, run.open_corpus(), SavedModel(run_path, "last").tensors, 0)
    independent, parallel = profiler.learner, Learner(run.recipe, profiler.models, profiler.loader, rank, world_size)
    for learner in (independent, parallel):
        learner.begin_stage("mle", reset_state=True)
    for shard_size in shard_sizes:
        samples, single = defaultdict(list), None if rank else independent
        for _ in range(WARMUP_ROUND_COUNT + round_count):
            shard = (image_ids := profiler.sample_images(shard_size * world_size))[rank::world_size]
            single_seconds, independent_seconds, parallel_seconds = (
                time_update(learner, shard) for learner in (single, independent, parallel)
            )
            samples["updates per second"].append(1 / parallel_seconds)
            samples["independent efficiency"].append(single_seconds / independent_seconds)
            samples["weak scaling efficiency"].append(single_seconds / parallel_seconds)
            samples["strong scaling efficiency"].append(time_update(single, image_ids) / world_size / parallel_seconds)
        if not rank:
            medians = (f"{key} {statistics.median(values[WARMUP_ROUND_COUNT:]):.2f}" for key, values in samples.items())
            print(f"{world_size} learners with {shard_size} images each", *medians, sep="; ", flush=True)
    distributed.destroy_process_group()


@click.command(help=__doc__)
@click.argument("run_path", metavar="RUN", type=click.Path(exists=True, path_type=Path))
@click.option("--learners", "world_size", default=os.cpu_count())
@click.option("--shard-size", "shard_sizes", multiple=True, default=[16, 32, 64], help="Images per learner and update.")
@click.option("--rounds", "round_count", default=10)
def main(run_path, world_size, shard_sizes, round_count):
    with tempfile.TemporaryDirectory() as directory:
        multiprocessing.spawn(run_rank, (world_size, run_path, shard_sizes, round_count, directory), nprocs=world_size)


if __name__ == "__main__":
    main()
