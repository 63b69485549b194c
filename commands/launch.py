"""The `launch` and `train` commands."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..errors import UserError

DIRECTORY_TYPE = click.Path(file_okay=False, path_type=Path)
CLUSTER_FILE_TYPE = click.Path(exists=True, dir_okay=False, path_type=Path)


def add_run_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option(
            "--recipe", type=click.Path(readable=False), metavar="NAME|FILE", help="Training recipe.  [default: idgan]"
        ),
        click.option("--size", metavar="NAME", help="tiny, small or paper.  [default: tiny for scenes, else small]"),
        click.option("--corpus", type=DIRECTORY_TYPE, help="Output of `prepare`.  [default: the sample scenes]"),
        click.option("--run", "path", type=DIRECTORY_TYPE, help="Run directory.  [default: named under runs/]"),
        click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Override a setting."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.command("launch")
@click.option("--cluster", type=CLUSTER_FILE_TYPE, help="Cluster file or Ray launcher file.  [default: this machine]")
@add_run_options
def launch_run(cluster: Path | None, overrides: tuple[str, ...], **options: Any) -> None:
    """Train on Ray, with actors and learners. An unfinished run resumes."""
    from ..configs.cluster import load_cluster, split_overrides
    from ..runtime import launcher

    cluster_overrides, recipe_overrides = split_overrides(overrides)
    cluster_file = load_cluster(cluster, cluster_overrides)
    request = launcher.Request(overrides=recipe_overrides, **options)
    if cluster_file.uses_jobs_api:
        from ..runtime.jobs import submit_run

        submit_run(request, cluster_file)
    else:
        launcher.run_on_ray(request, cluster_file.settings)


@click.command("train")
@add_run_options
def train_run(overrides: tuple[str, ...], **options: Any) -> None:
    """Train in this process, without Ray or Redis. An unfinished run resumes."""
    from ..configs.cluster import split_overrides
    from ..runtime import launcher

    cluster_overrides, recipe_overrides = split_overrides(overrides)
    if cluster_overrides:
        raise UserError(f"{cluster_overrides[0].partition('=')[0]!r} is a setting of `launch`; `train` is one process.")
    launcher.run_in_process(launcher.Request(overrides=recipe_overrides, **options))
