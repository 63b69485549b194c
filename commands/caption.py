"""`caption` and `export`: using a trained model."""

from pathlib import Path

import click

from ..errors import UserError, sanitize_line
from .output import json_option, print_json

DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, path_type=Path)
EXISTING_PATH_TYPE = click.Path(exists=True, path_type=Path)

beam_option = click.option(
    "--beam", type=click.IntRange(1, 64), help="Beam width; 1 is greedy.  [default: the recipe's, 3]"
)
checkpoint_option = click.option(
    "--checkpoint",
    type=click.Choice(["best", "last", "mle"]),
    default="best",
    help="A run's best weights on validation, its latest, or those from the end of pre-training.",
)
rerank_option = click.option(
    "--rerank", is_flag=True, help="Let IDGAN's selector choose among generated and retrieved captions."
)


@click.command("caption")
@click.argument("model", type=DIRECTORY_TYPE)
@click.argument("images", nargs=-1, type=EXISTING_PATH_TYPE)
@click.option(
    "--features", type=EXISTING_PATH_TYPE, help="Caption these features, for a model trained on imported ones."
)
@beam_option
@checkpoint_option
@rerank_option
@click.option(
    "--attention",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write attention maps into this directory.",
)
@click.option("--encoder", metavar="DIR", help="A local copy of the model's image encoder.")
@click.option("--detector", metavar="DIR", help="A local copy of the model's object detector.")
@json_option
def caption_images(
    model: Path, images: tuple[Path, ...], features: Path | None, beam: int | None, checkpoint: str, rerank: bool,
    attention: Path | None, encoder: str | None, detector: str | None, as_json: bool,
) -> None:  # fmt: skip
    """Caption images, or directories of them, with a run or an exported MODEL."""
    if bool(images) == bool(features):
        raise click.UsageError("Name either images or --features.")
    if attention and (features or rerank):
        raise click.UsageError(
            "--attention draws a generated caption on its image, so it excludes --features and --rerank."
        )
    from ..inference.captioner import Captioner
    from ..inference.file_captioning import caption_feature_file, caption_image_files

    captioner = Captioner.load(model, checkpoint, encoder=encoder, detector=detector)
    failures, results = list[str](), []
    if features:
        captions = caption_feature_file(captioner, features, beam, rerank)
    else:
        captions = caption_image_files(captioner, images, beam, rerank, attention, failures)
    for name, text in captions:
        if as_json:
            results.append({"image_id": name, "caption": text})
        else:
            click.echo(f"{sanitize_line(str(name))}\t{sanitize_line(text)}")
    if as_json:
        print_json(results)
    if failures:
        raise UserError(*failures)


@click.command("export")
@click.argument("run", type=DIRECTORY_TYPE)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The directory to write.")
@checkpoint_option
@click.option(
    "--include-training-captions",
    is_flag=True,
    help="Add the caption and feature vector of each training image that IDGAN retrieves from.",
)
@json_option
def export_model(run: Path, out: Path, checkpoint: str, include_training_captions: bool, as_json: bool) -> None:
    """Write a model directory that captions without the run, its corpus, Ray or Redis."""
    from ..inference.captioner import Captioner
    from ..monitor.terminal import log_message

    captioner = Captioner.load(run, checkpoint, device="cpu")
    captioner.export(out, include_training_captions)
    stage, step = captioner.model.metadata["stage"], captioner.model.metadata["step"]
    has_captions = include_training_captions and bool(captioner.retrieval_index)
    log_message(f"Exported the {checkpoint} weights, of stage {stage} and step {step:,}, to {out}.")
    if stage != "rl" and captioner.recipe.rl.epochs:
        log_message("They are from before RL. `--checkpoint last` selects the latest weights.")
    if has_captions:
        log_message("The export holds one caption and one feature vector of every training image.")
    if as_json:
        print_json({"stage": stage, "step": step, "includes_training_captions": has_captions})
