"""`bench`: how fast each phase of a run is on this machine."""

from pathlib import Path

import click

from .output import json_option, print_json


@click.command("bench")
@click.argument("path", metavar="RUN", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--batch-size", type=click.IntRange(1), default=32, help="Images in an update.")
@click.option("--seconds", type=click.FloatRange(0), default=3.0, help="How long to time each phase.")
@json_option
def benchmark_run(path: Path, batch_size: int, seconds: float, as_json: bool) -> None:
    """Time whole updates, beam search and CIDEr-D with a run's model and data. The run is not changed."""
    from ..storage.run import Run
    from ..storage.saved_model import SavedModel
    from ..training.profiling import Profiler, measure_phases

    run = Run(path)
    results = measure_phases(
        Profiler(run.recipe, run.open_corpus(), SavedModel(path, "last").tensors, batch_size), seconds
    )
    if as_json:
        print_json(results)
        return
    for name, value in results.items():
        text = value if not isinstance(value, float) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        click.echo(f"{name.replace('_', ' '):<28}{text}")
    click.echo(f"\nOne learner can use {results['actors_per_learner']} actor(s), each on hardware like its own.")
