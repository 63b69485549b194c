"""`prepare`: build a corpus."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..errors import UserError, sanitize_line
from .output import json_option, print_json

MAX_PRINTED_SKIPS = 20
MODEL_HELP = "Hugging Face model name or directory."
PATH_TYPE = click.Path(path_type=Path)


def parse_split_lists(
    _context: click.Context, _option: click.Option, values: tuple[str, ...]
) -> list[tuple[str, Path]]:
    pairs = [value.partition("=") for value in values]
    if not all(name and path for name, _, path in pairs):
        raise click.BadParameter("expected NAME=LIST, as in val=val_names.txt")
    return [(name, Path(path).expanduser()) for name, _, path in pairs]


@click.command("prepare")
@click.argument("captions", type=PATH_TYPE)
@click.option("--out", required=True, type=PATH_TYPE, metavar="CORPUS", help="Directory to create or update.")
@click.option("--images", type=PATH_TYPE, metavar="DIR", help="Image directory, searched recursively.")
@click.option("--features", type=PATH_TYPE, help="Bottom-up TSV, <name>_att directory or HDF5, instead of --images.")
@click.option(
    "--split",
    "split_lists",
    multiple=True,
    callback=parse_split_lists,
    metavar="NAME=LIST",
    help="A file that lists the images of train, val or test. Repeatable.",
)
@click.option("--encoder", default="google/siglip-base-patch16-224", metavar="NAME", help=MODEL_HELP)
@click.option("--grid", default=7, type=click.IntRange(1, 32), metavar="N", help="Store N x N cells per image.")
@click.option("--regions", default="grid", type=click.Choice(["grid", "detector"]), help="Also store detected objects.")
@click.option("--detector", default="facebook/detr-resnet-50", metavar="NAME", help=MODEL_HELP)
@click.option("--boxes", default=30, type=click.IntRange(1, 300), metavar="N", help="Maximum detections per image.")
@click.option("--image-column", metavar="NAME", help="Image name column (a number if there is no header).")
@click.option("--caption-column", "caption_columns", multiple=True, metavar="NAME", help="Caption column. Repeatable.")
@click.option("--encoding", default="utf-8-sig", metavar="NAME", help="Text encoding of CAPTIONS and the split lists.")
@click.option("--allow-missing", is_flag=True, help="Continue even if many images are missing or unreadable.")
@click.option("--append", is_flag=True, help="Add to the images and captions that the corpus already has.")
@click.option("--remove-missing", is_flag=True, help="Remove the corpus's images that are not in this input.")
@json_option
def build_corpus(
    captions: Path,
    out: Path,
    images: Path | None,
    features: Path | None,
    encoder: str,
    grid: int,
    regions: str,
    detector: str,
    boxes: int,
    image_column: str | None,
    caption_columns: tuple[str, ...],
    encoding: str,
    as_json: bool,
    **options: Any,
) -> None:
    """Build a corpus from captions and their images or features.

    CAPTIONS is Karpathy or COCO JSON, JSON Lines, a delimited table, a Flickr token file, a Hugging Face image
    directory, or a directory with a .txt file beside each image. Run it again to resume after an interruption or
    to apply corrected captions: stored features are reused, images keep their splits, and earlier versions of the
    corpus remain available to their runs.
    """
    source = images or features
    if not source or (images and features):
        raise UserError("specify either --images DIR or --features PATH")
    if options["append"] and options["remove_missing"]:
        raise UserError("specify either --append or --remove-missing")
    if features:
        reject_options(["encoder", "grid", "regions", "detector", "boxes"], "applies to --images, not to --features")
    elif regions == "grid":
        reject_options(["detector", "boxes"], "requires --regions detector")

    from ..corpus.build.pipeline import prepare_corpus
    from ..corpus.readers.columns import ReaderOptions

    spec: dict[str, Any] = {"name": resolve_model_name(encoder), "grid": grid}
    if regions == "detector":
        spec |= {"detector": resolve_model_name(detector), "boxes": boxes}
    reader_options = ReaderOptions(encoding, image_column, caption_columns)
    summary = prepare_corpus(captions, out, source, spec if images else None, reader_options=reader_options, **options)
    if as_json:
        print_json(summary)
    else:
        print_summary(summary, out)


def reject_options(options: list[str], reason: str) -> None:
    for option in options:
        if click.get_current_context().get_parameter_source(option) != ParameterSource.DEFAULT:
            raise UserError(f"--{option} {reason}")


def resolve_model_name(model: str) -> str:
    """Return the absolute path of a local `model`, so that `caption` finds it from any working directory."""
    return str(Path(model).resolve()) if (Path(model) / "config.json").is_file() else model


def print_summary(summary: dict[str, Any], output_directory: Path) -> None:
    skipped = summary["skipped"]
    lines = [
        f"Wrote {output_directory} (fingerprint {summary['fingerprint']})",
        "Images: " + ", ".join(f"{count:,} {split}" for split, count in summary["images"].items()),
        f"Added {summary['added']:,} images, removed {summary['removed']:,}",
        *(f"Missing from {split}: {count:,} images" for split, count in summary["missing"].items()),
        f"Captions: {summary['captions']:,}, with {summary['tokens']:,} tokens",
        f"Vocabulary: {summary['vocabulary']:,} words to generate, of {summary['words']:,}",
        *summary["notes"],
        *(f"Skipped {skip['image']}: {skip['reason']}" for skip in skipped[:MAX_PRINTED_SKIPS]),
    ]
    if len(skipped) > MAX_PRINTED_SKIPS:
        lines.append(f"Skipped {len(skipped) - MAX_PRINTED_SKIPS:,} more; --json lists them all.")
    for line in lines:  # image names may contain terminal control characters
        click.echo(sanitize_line(line))
