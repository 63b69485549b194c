"""Measure the time and memory of importing features of COCO's shape, and of one epoch of training on them.

Each image has 36 x 2048 synthetic features in a bottom-up TSV and five captions, and needs 0.55 MB of disk. Memory is
the peak of anonymous memory, which excludes the page cache and the memory-mapped corpus.
"""

import json
import sys
import tempfile
import time
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import psutil

from tests.support.run_process import CLI_PATH

REGION_COUNT, FEATURE_DIM, WORD_COUNT = 36, 2048, 9500


def write_dataset(directory: Path, image_count: int) -> None:
    rng = np.random.default_rng(0)
    # Three regions fill whole base64 groups, so rows can be concatenated from chunks that are encoded once.
    values = (rng.normal(size=(1024, 3 * FEATURE_DIM)) - 0.5).clip(min=0).astype("<f4")
    chunks = [b64encode(chunk) for chunk in values]
    corners = rng.uniform(0, 240, (REGION_COUNT, 2))
    boxes = b64encode(np.hstack([corners, corners + rng.uniform(20, 240, (REGION_COUNT, 2))]).astype("<f4"))
    with (directory / "features.tsv").open("wb") as file:
        for image in range(image_count):
            file.write(b"%d\t640\t480\t%d\t%s\t" % (image, REGION_COUNT, boxes))
            file.writelines([*(chunks[index] for index in rng.integers(len(chunks), size=REGION_COUNT // 3)), b"\n"])

    weights = 1 / np.arange(1, WORD_COUNT + 1)
    word_ids = rng.choice(WORD_COUNT, (image_count, 5, 16), p=weights / weights.sum())
    lengths = 8 + rng.poisson(2.5, (image_count, 5))
    records = [
        {
            "cocoid": image,
            "split": "val" if image % 25 == 0 else "train",
            "sentences": [" ".join(f"w{n}" for n in row[:end]) for row, end in zip(word_ids[image], lengths[image])],
        }
        for image in range(image_count)
    ]
    (directory / "captions.json").write_text(json.dumps({"images": records}))


def measure_command(directory: Path, *arguments: str) -> str:
    start_time, peak_bytes = time.perf_counter(), 0
    with (directory / "log").open("wb") as log:
        process = psutil.Popen([sys.executable, CLI_PATH, *arguments], cwd=directory, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak_bytes = max(peak_bytes, memory.rss - memory.shared)
            time.sleep(0.02)
    if process.returncode:
        sys.exit((directory / "log").read_text())
    return f"{time.perf_counter() - start_time:7.1f} s {peak_bytes / 1e9:5.2f} GB"


@click.command(help=__doc__)
@click.option("--images", "image_counts", multiple=True, type=int, default=[2000, 20000])
@click.option("--size", default="tiny", help="Size of the model to train; 'none' skips training.")
@click.option("--directory", "parent", type=click.Path(exists=True), help="For the data. Use a disk, not tmpfs.")
def main(image_counts: tuple[int, ...], size: str, parent: str | None) -> None:
    for image_count in image_counts:
        with tempfile.TemporaryDirectory(dir=parent) as name:
            write_dataset(directory := Path(name), image_count)
            usage = measure_command(directory, "prepare", "captions.json", "--features=features.tsv", "--out=corpus")
            print(f"{image_count:7,} images  prepare {usage}", flush=True)
            if size != "none":
                epochs = "--set=mle.epochs=1", "--set=warmup.epochs=0", "--set=rl.epochs=0"
                usage = measure_command(directory, "train", "--corpus=corpus", "--run=run", f"--size={size}", *epochs)
                print(f"{image_count:7,} images  train   {usage}", flush=True)


if __name__ == "__main__":
    main()
