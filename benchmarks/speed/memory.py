"""Measure the peak resident memory of SCST updates at the reference shape.

Run benchmarks.speed.updates on the same WORK_DIRECTORY first, so that this process only loads the corpus and weights.
"""

import resource
from pathlib import Path

import click

from .updates import build_profiler


def get_peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


@click.command(help=__doc__)
@click.argument("work_directory", type=click.Path(exists=True, path_type=Path))
def main(work_directory):
    import_mib, profiler = get_peak_mib(), build_profiler(work_directory, "reference")
    image_ids = profiler.sample_images(profiler.batch_size)
    profiler.sample_images = lambda _: image_ids  # one batch: memory-mapped corpus pages count as resident
    for _ in range(12):
        profiler.run_rl()
    peak_mib = get_peak_mib()
    print(f"peak {peak_mib:,} MiB: {import_mib:,} for the libraries and {peak_mib - import_mib:,} for training")


if __name__ == "__main__":
    main()
