"""`evaluate`: the official scores of a run's weights."""

from pathlib import Path

import click

from .caption import beam_option, checkpoint_option, rerank_option
from .output import json_option
from .score import add_scorer_options, print_scores


@click.command("evaluate")
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--split", default="val", help="The split of the run's corpus to caption.")
@beam_option
@checkpoint_option
@rerank_option
@add_scorer_options
@json_option
def evaluate_split(
    run: Path, split: str, beam: int | None, checkpoint: str, rerank: bool, as_json: bool, **scorers: bool
) -> None:
    """Caption a split, write a COCO results file, and score it."""
    from ..inference import evaluation

    scores, details = evaluation.evaluate_run(run, split, checkpoint, beam, rerank, **scorers)
    print_scores(scores, as_json, details)
