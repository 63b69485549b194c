"""Time whole commands and the Python interface, startup included.

RUN was trained on a corpus prepared from images. IMAGE_DIRECTORY contains at least --count images.
"""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import click

from duelcap import Captioner
from duelcap.corpus.vision.image_io import find_images
from duelcap.formats import CHECKPOINT_FORMAT
from duelcap.storage.checkpoints import load_tensors, save_tensors
from duelcap.storage.run import Run
from tests.support.run_process import CLI_PATH


@contextmanager
def print_duration(label):
    start_time = time.perf_counter()
    yield
    print(f"{time.perf_counter() - start_time:8.2f} s  {label}", flush=True)


def time_command(label, *arguments):
    with print_duration(label):
        subprocess.run([sys.executable, CLI_PATH, *arguments], check=True, capture_output=True)


@click.command(help=__doc__)
@click.argument("work_directory", type=click.Path(path_type=Path))
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.argument("image_directory", type=click.Path(exists=True, path_type=Path))
@click.option("--count", "image_count", type=click.IntRange(5), default=1000)
def main(work_directory, run, image_directory, image_count):
    work_directory.mkdir(parents=True)
    images, model_path = find_images([image_directory])[:image_count], work_directory / "model"
    time_command("--help", "--help")
    time_command("evaluate --no-meteor", "evaluate", run, "--no-meteor")
    time_command("export", "export", run, f"--out={model_path}", "--include-training-captions")
    for subset in (images[:1], images):
        time_command(f"caption, {len(subset):,} images", "caption", model_path, *subset)

    subset, caption_path = images[: image_count // 5], work_directory / "metadata.jsonl"
    rows = [json.dumps({"file_name": str(path.relative_to(image_directory)), "text": "an image"}) for path in subset]
    caption_path.write_text("\n".join(rows))
    options = f"--images={image_directory}", f"--out={work_directory / 'corpus'}"
    time_command(f"prepare, {len(subset):,} images", "prepare", caption_path, *options)

    checkpoint, _ = load_tensors(Run(run).checkpoint_path, CHECKPOINT_FORMAT)
    tensors = {key: tensor.clone() for key, tensor in checkpoint.items()}
    with print_duration(f"writing a checkpoint of {sum(tensor.nbytes for tensor in tensors.values()) / 1e6:.0f} MB"):
        save_tensors(work_directory / "checkpoint.safetensors", tensors, {}, CHECKPOINT_FORMAT)
    with print_duration("Captioner.load and the first caption, with torch already imported"):
        captioner = Captioner.load(model_path)
        captioner.caption(images[:1])
    for subset in (images[-1:], images[-64:]):
        with print_duration(f"Captioner.caption, {len(subset)} images"):
            captioner.caption(subset)


if __name__ == "__main__":
    main()
