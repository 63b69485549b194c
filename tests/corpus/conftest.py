import json
from itertools import count

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageDraw

from duelcap.commands import cli
from duelcap.corpus.store import Corpus

UNUSUAL_CAPTIONS = [
    "A dog, a cat; and a bird | 1,000 bees",
    '" Stop " says sign #3',
    'A 12" pizza on a plate',
    "Ein Mädchen läuft über die Straße",
    "一只狗在草地上跑",
]


@pytest.fixture
def captions_by_name(tmp_path):
    """One to three captions for each of twelve images in tmp_path/images, by file name."""
    (tmp_path / "images").mkdir()
    captions = {}
    for index in range(12):
        name = f"COCO_val2014_{100 + index:012}.png"
        image = Image.new("RGB", (64, 64), "white")
        ImageDraw.Draw(image).ellipse((4, 4, 12 + index, 28 - index), fill=(20 * index, 40, 200))
        image.save(tmp_path / "images" / name)
        captions[name] = [f"A blue dot of size {index} .", UNUSUAL_CAPTIONS[index % 5], "A dot"][: 1 + (index + 1) % 3]
    return captions


@pytest.fixture
def caption_file(captions_by_name, tmp_path):
    path = tmp_path / "captions.json"
    path.write_text(json.dumps(captions_by_name))
    return path


class PrepareCommand:
    """Invokes `duelcap prepare`, by default on `directory`/images with the pixel encoder and a new --out."""

    def __init__(self, directory):
        self.directory = directory
        self.corpus_counter = count()

    def invoke_cli(self, caption_path, *options):
        options = [str(option) for option in options]
        if "--out" not in options:
            options += ["--out", str(self.directory / f"corpus{next(self.corpus_counter)}")]
        if "--features" not in options:
            options = ["--images", str(self.directory / "images"), "--encoder", "pixels", "--grid", "2", *options]
        self.output_directory = options[options.index("--out") + 1]
        return CliRunner().invoke(cli, ["prepare", str(caption_path), *options], catch_exceptions=False)

    def build_corpus(self, caption_path, *options):
        result = self.invoke_cli(caption_path, *options, "--json")
        assert result.exit_code == 0, result.output
        self.summary = json.loads(result.stdout)
        return Corpus(self.output_directory)

    def get_error(self, caption_path, *options):
        result = self.invoke_cli(caption_path, *options)
        assert result.exit_code != 0, result.output
        return result.stderr

    @property
    def skipped(self):
        return {skip["image"]: skip["reason"] for skip in self.summary["skipped"]}


@pytest.fixture
def prepare_command(tmp_path):
    return PrepareCommand(tmp_path)


@pytest.fixture
def regions_by_id(captions_by_name):
    """{COCO id: (features [N, 8], boxes [N, 4] in a 200 x 100 image)}, with N from 2 to 5."""
    random = np.random.default_rng(0)
    regions = {}
    for index in range(len(captions_by_name)):
        region_count = 2 + index % 4
        corners = random.uniform(0, 50, (region_count, 2))
        boxes = np.hstack([corners, corners + 40]).astype(np.float32)
        boxes[0] = 0, 0, 200, 100
        regions[100 + index] = random.normal(size=(region_count, 8)).astype(np.float32), boxes
    return regions
