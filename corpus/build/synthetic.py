"""The sample scenes: a synthetic image captioning corpus that needs no download.

The five captions of a scene differ in facts and wording, but mention its objects in one order. Maximum likelihood
selects the most common wording, so reinforcement learning can still raise CIDEr-D.
"""

import json
from io import BytesIO
from pathlib import Path
from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw

from ...errors import UserError
from ..manifest import MANIFEST
from ..store import Corpus
from ..vision.pixel_encoder import BACKGROUNDS, CELL_SIZE, COLORS, PIXEL_ENCODER_NAME, SHAPES
from .pipeline import prepare_corpus

GRID_SIZE = 4
CAPTIONS_PER_IMAGE = 5
ENCODER_SPEC = {"name": PIXEL_ENCODER_NAME, "grid": GRID_SIZE, "version": 2, "detector": PIXEL_ENCODER_NAME, "boxes": 3}
IMAGE_FILE_TEMPLATE, CAPTION_FILE = "scene-{:04}.png", "metadata.jsonl"
CONFLICT_ADVICE = "Move it, or specify another directory with --run."
RADII = {"small": (7, 9), "large": (12, 14)}
SIZE_WORDS = {"small": ["small", "small", "little"], "large": ["large", "large", "big"]}
RARE_WORDS = ["bold", "crisp", "flat", "glossy", "lonely", "neat", "painted", "plain", "shiny", "solid", "vivid"]


class SceneObject(NamedTuple):
    shape: str
    color: str
    size: str
    row: int
    column: int


def sample_scene(random: Random) -> tuple[str, list[SceneObject]]:
    """Return a background and one to three objects of distinct shapes, sorted large first, then by column."""
    object_count = random.choice([1, 2, 2, 2, 3])
    shapes, cells = random.sample(list(SHAPES), object_count), random.sample(range(GRID_SIZE**2), object_count)
    objects = [
        SceneObject(shape, random.choice(list(COLORS)), random.choice(list(RADII)), *divmod(cell, GRID_SIZE))
        for shape, cell in zip(shapes, cells)
    ]
    return random.choice(list(BACKGROUNDS)), sorted(objects, key=lambda item: (item.size, item.column, item.row))


def render_scene(background: str, objects: list[SceneObject], random: Random) -> Image.Image:
    image = Image.new("RGB", (GRID_SIZE * CELL_SIZE, GRID_SIZE * CELL_SIZE), BACKGROUNDS[background])
    for item in objects:
        radius = random.uniform(*RADII[item.size])
        jitter = CELL_SIZE / 2 - 2 - radius
        x, y = ((index + 0.5) * CELL_SIZE + random.uniform(-jitter, jitter) for index in (item.column, item.row))
        vertices = [(x + radius * dx, y + radius * dy) for dx, dy in SHAPES[item.shape]]
        ImageDraw.Draw(image).polygon(vertices, fill=COLORS[item.color])
    return image


def sample_noun_phrase(item: SceneObject, random: Random) -> str:
    words = [
        *random.choices(RARE_WORDS, k=random.random() < 0.003),
        *random.choices(SIZE_WORDS[item.size], k=random.random() < 0.4),
        *[item.color] * (random.random() < 0.8),
        item.shape,
    ]
    return " ".join(["an" if words[0][0] in "aeiou" else "a", *words])


def describe_position(item: SceneObject) -> str:
    if 0 < item.row < GRID_SIZE - 1 and 0 < item.column < GRID_SIZE - 1:
        return "in the middle"
    return f"at the {'top' if item.row < 2 else 'bottom'} {'left' if item.column < 2 else 'right'}"


def describe_relation(first: SceneObject, second: SceneObject) -> str:
    if abs(first.row - second.row) >= abs(first.column - second.column):
        return "above" if first.row < second.row else "below"
    return "to the left of" if first.column < second.column else "to the right of"


def sample_captions(background: str, objects: list[SceneObject], random: Random) -> list[str]:
    captions: list[str] = []
    on_background, position = f"on a {background} background", describe_position(objects[0])
    while len(captions) < CAPTIONS_PER_IMAGE:
        first, *others = (sample_noun_phrase(item, random) for item in objects)
        candidates = [f"{first} {position} of the picture", f"there is {first} {on_background}"]
        if not others:
            candidates += [f"{first} {position} {on_background}", f"a {background} picture with {first} {position}"]
        else:
            candidates += [
                f"{first} {describe_relation(*objects[:2])} {others[0]}",
                f"{first} is {describe_relation(*objects[:2])} {others[0]}",
                f"{first} and {others[0]} {on_background}",
                f"a picture of {', '.join([first, *others[:-1]])} and {others[-1]}",
                f"{('two', 'three')[len(others) - 1]} shapes {on_background}",
            ]
        if (caption := random.choice(candidates).capitalize() + ".") not in captions:
            captions.append(caption)
    return captions


def prepare_sample_corpus(output_directory: Path, image_count: int = 1800) -> Corpus:
    """Return a corpus of `image_count` scenes, whose images are written to `output_directory/scenes`.

    A sample corpus that exists in `output_directory` is reused, regardless of its encoder version.
    """
    if not (output_directory / MANIFEST).exists():
        image_directory = output_directory / "scenes"
        _write_without_overwriting(image_directory, _render_files(image_count))
        prepare_corpus(image_directory / CAPTION_FILE, output_directory, image_directory, dict(ENCODER_SPEC))
    corpus = Corpus(output_directory)
    image_ids = set(map(corpus.get_image_id, range(len(corpus))))
    if corpus.origin != PIXEL_ENCODER_NAME or image_ids != set(map(IMAGE_FILE_TEMPLATE.format, range(image_count))):
        raise UserError(
            f"{output_directory} contains a corpus that is not the {image_count} sample scenes. {CONFLICT_ADVICE}"
        )
    return corpus


def _render_files(image_count: int) -> dict[str, bytes]:
    """Return the content of each image file and of the caption file, by file name."""
    held_out_splits = ["val"] * max(2, image_count // 9) + ["test"] * max(1, image_count // 18)
    files, records = {}, []
    for seed, split in enumerate(["train"] * (image_count - len(held_out_splits)) + held_out_splits):
        random, name, buffer = Random(seed), IMAGE_FILE_TEMPLATE.format(seed), BytesIO()
        background, objects = sample_scene(random)
        render_scene(background, objects, random).save(buffer, "PNG", compress_level=1)
        files[name] = buffer.getvalue()
        records.append({"file_name": name, "split": split, "captions": sample_captions(background, objects, random)})
    return files | {CAPTION_FILE: "".join(json.dumps(record) + "\n" for record in records).encode()}


def _write_without_overwriting(directory: Path, files: dict[str, bytes]) -> None:
    """Write `files`, or none of them if one exists with other content. A prefix results from an interrupted write."""
    try:
        for name, content in files.items():
            if (path := directory / name).exists() and not content.startswith(path.read_bytes()):
                raise UserError(f"{path} is not a sample scene file and would be overwritten. {CONFLICT_ADVICE}")
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (directory / name).write_bytes(content)
    except OSError as error:
        raise UserError(f"Could not write the sample scenes to {directory}: {error}.") from error
