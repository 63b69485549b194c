"""`score`: the official scores of a COCO results file."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import UserError
from ..files import replace_atomically
from ..metrics.results import ImageId, read_results
from .output import json_option, print_json

if TYPE_CHECKING:
    from ..corpus.readers.columns import ReaderOptions
    from ..corpus.readers.records import ImageRecord
    from ..metrics.scores import Scores

RESULTS_TYPE = click.Path(exists=True, dir_okay=False, path_type=Path)
CAPTIONS_TYPE = click.Path(exists=True, path_type=Path)
OUTPUT_TYPE = click.Path(dir_okay=False, path_type=Path)
PER_IMAGE_KEY = re.compile(r"image_id|Bleu_\d|ROUGE_L|CIDEr|METEOR|SPICE|Retrieval_\d+")


def add_scorer_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add the options `meteor`, `spice` and `self_retrieval`, which are keywords of `metrics.scores.score`."""
    options = (
        click.option("--meteor/--no-meteor", default=True, help="METEOR needs Java and takes several seconds."),
        click.option("--spice", is_flag=True, help="Add SPICE. pycocoevalcap downloads Stanford CoreNLP for it."),
        click.option("--self-retrieval", is_flag=True, help="Add the recall of each image from its own caption."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command("score")
@click.argument("results", type=RESULTS_TYPE)
@click.option("--references", type=CAPTIONS_TYPE, required=True, help="Captions in any format that `prepare` reads.")
@add_scorer_options
@click.option("--against", type=RESULTS_TYPE, help="A baseline's results for the same images, for a paired comparison.")
@click.option("--training-captions", type=CAPTIONS_TYPE, help="Report the fraction of captions not in this file.")
@click.option("--per-image", type=OUTPUT_TYPE, help="Write each image's scores to this file as JSON.")
@click.option("--image-column", metavar="NAME", help="The references' column of image names.")
@click.option("--caption-column", "caption_columns", multiple=True, metavar="NAME", help="Their column of captions.")
@click.option("--encoding", default="utf-8-sig", help="Their text encoding.")
@json_option
def score_results(
    results: Path,
    references: Path,
    against: Path | None,
    training_captions: Path | None,
    per_image: Path | None,
    image_column: str | None,
    caption_columns: tuple[str, ...],
    encoding: str,
    as_json: bool,
    **scorer_options: bool,
) -> None:
    """Score a COCO results file: BLEU, ROUGE-L, CIDEr and METEOR, with 95% intervals."""
    from ..corpus.readers.columns import ReaderOptions
    from ..metrics.scores import compare, score

    if per_image and per_image.is_file() and not _is_per_image_output(per_image):
        raise UserError(f"--per-image would overwrite {per_image}, which `score` did not write. Pass another file.")
    reader_options = ReaderOptions(encoding, image_column, caption_columns)
    records = _read_records(references, reader_options)
    reference_texts = {record.id: record.texts for record in records}
    captions = _read_matched_results(results, records)
    baseline = _read_matched_results(against, records) if against else None
    training_texts = None
    if training_captions:
        # The file may contain every split. Without split labels, only the images being scored are excluded.
        training_texts = [
            text
            for record in _read_records(training_captions, reader_options)
            if record.split == "train" or (record.split is None and record.id not in captions)
            for text in record.texts
        ]
        if not training_texts:
            raise UserError(f"{training_captions} has no training images apart from those being scored.")
    scores = score(captions, reference_texts, training_captions=training_texts, **scorer_options)
    extra = {}
    if baseline:
        differences = compare(scores, score(baseline, reference_texts, training_captions=None, **scorer_options))
        extra["comparison"] = {name: asdict(difference) for name, difference in differences.items()}
    print_scores(scores, as_json, extra)
    if per_image:
        is_stream = per_image.exists() and not per_image.is_file()  # such as /dev/stdout
        with nullcontext(per_image) if is_stream else replace_atomically(per_image.resolve()) as path:
            path.write_text(json.dumps(scores.rows()))


def _is_per_image_output(path: Path) -> bool:
    """Return whether `path` is empty or contains only rows of an image id and its scores."""
    try:
        content = path.read_bytes()
        return not content or all(
            {"image_id", "Bleu_1", "CIDEr"} <= row.keys() and all(map(PER_IMAGE_KEY.fullmatch, row))
            for row in json.loads(content) or [{}]
        )
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return False


def _read_records(path: Path, reader_options: "ReaderOptions") -> list["ImageRecord"]:
    from ..corpus.readers.captions import read_captions
    from ..corpus.readers.records import SkipReport

    report = SkipReport(allow_missing=True)
    records = read_captions(path, reader_options, report)
    if skipped := report.skipped:
        report.notes.append(f"Skipped {len(skipped):,}, such as {skipped[0]['image']!r}: {skipped[0]['reason']}.")
    for note in report.notes:
        click.echo(f"Warning: {path}: {note}", err=True)
    return records


def _read_matched_results(path: Path, records: list["ImageRecord"]) -> dict[ImageId, str]:
    """Return the captions in `path` by the ids of `records`. Its keys are either all ids or all file names."""
    from ..corpus.readers.name_index import match_records

    results = read_results(path)
    captions: dict[ImageId, str] = {}
    for (key, caption), matches in zip(results.items(), match_records(list(results), records, exact_ids=True)):
        if len(matches) > 1:
            raise UserError(f"{key!r} in {path} matches both references {matches[0].id!r} and {matches[1].id!r}.")
        image_id = matches[0].id if matches else key  # `score` raises for an image without references
        if image_id in captions:
            raise UserError(f"{path} has two captions for image {image_id!r}. Keep one for each image.")
        captions[image_id] = caption
    return captions


def print_scores(scores: "Scores", as_json: bool, extra: Mapping[str, Any] | None = None) -> None:
    """Print a table or one JSON value. `extra` adds keys to the JSON and lines under the table."""
    for warning in scores.warnings:
        click.echo(f"Warning: {warning}", err=True)
    details = dict(extra or {})
    if as_json:
        print_json(scores.to_json() | details)
        return
    comparison = details.pop("comparison", {})
    click.echo(f"{len(scores.image_ids):,} images. Scores are x100, as in papers; --json gives them unscaled.\n")
    heading = f"{'':<13}{'score':>7}{'95% interval':>19}"
    click.echo(heading + f"{'baseline':>10}{'difference':>12}{'95% interval':>19}{'p':>8}" * bool(comparison))
    for name, bounds in scores.intervals.items():
        line = f"{name:<13}{100 * scores.values[name]:7.2f}{_format_interval(bounds, '')}"
        if difference := comparison.get(name):
            line += f"{100 * difference['baseline']:10.2f}{100 * difference['difference']:+12.2f}"
            line += f"{_format_interval(difference['interval'], '+')}{difference['p']:8.3f}"
        click.echo(line)
    for name, reason in scores.absent.items():
        click.echo(f"{name:<13}absent: {reason}")
    diversity = scores.diversity
    lines = {
        "Vocabulary used": f"{diversity['vocabulary']:,} words",
        "Mean length": f"{diversity['length']:.1f} words",
        "Distinct captions": f"{diversity['distinct']:.1%}",
        **({"Not seen in training": f"{diversity['novel']:.1%}"} if "novel" in diversity else {}),
        "Bad endings": f"{diversity['bad_endings']:.1%}",
        "Tokenization": scores.tokenization,
        **{name.replace("_", " ").capitalize(): value for name, value in details.items()},
    }
    click.echo("".join(f"\n{name:<21} {value}" for name, value in lines.items()))


def _format_interval(bounds: tuple[float, float], sign: str) -> str:
    return f"{100 * bounds[0]:{sign}.2f} to {100 * bounds[1]:{sign}.2f}".rjust(19)
