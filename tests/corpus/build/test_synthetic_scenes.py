"""The sample scenes: their ground truth, both versions of their encoder, and the files that they write."""

import json
import shutil
from pathlib import Path
from random import Random

import pytest
import torch
from PIL import Image

from duelcap import UserError
from duelcap.corpus.build.scene_facts import count_named_colours, find_caption_errors, get_ground_truth
from duelcap.corpus.build.synthetic import ENCODER_SPEC, SceneObject, prepare_sample_corpus, render_scene
from duelcap.corpus.store import Corpus
from duelcap.corpus.vision.encoders import load_encoder
from duelcap.corpus.vision.image_io import open_image
from duelcap.corpus.vision.pixel_encoder import BACKGROUNDS, COLORS, SHAPES

FORMAT1_CORPUS = Path(__file__).parents[2] / "fixtures" / "format1" / "corpus"
STAR, CIRCLE = SceneObject("star", "red", "large", 0, 3), SceneObject("circle", "blue", "small", 2, 1)


def encode_images(spec, images):
    encoder = load_encoder(spec, ["regions"])
    return encoder.encode_batch([encoder.resize_image(image) for image in images])["regions"]


def test_reference_captions_match_ground_truth(scenes_corpus):
    for corpus in (scenes_corpus, Corpus(FORMAT1_CORPUS)):
        for image in range(len(corpus)):
            for caption in corpus.texts(image):
                assert find_caption_errors(caption, *get_ground_truth(corpus.get_image_id(image))) == [], caption


@pytest.mark.parametrize(
    ("caption", "expected_errors"),
    [
        ("a big red star is to the right of a little blue circle", []),
        ("a circle below a star", []),
        ("a blue star and a red circle", ["colour", "colour"]),
        ("a red star and a red star", ["shape"]),
        ("a red square", ["shape"]),
        ("there is a small star on a grey background", ["size"]),
        ("a white picture with a star at the top right", ["background"]),
        ("a star at the top left of the picture", ["position"]),
        ("a star in the middle", ["position"]),
        ("a star below a circle", ["relation"]),
        ("a star is to the left of a circle", ["relation"]),
        ("three shapes on a grey background", ["count"]),
        ("a red star above a", ["grammar"]),
        ("a red blue star", ["grammar"]),
        ("", ["grammar"]),
    ],
)
def test_find_caption_errors_classifies_false_statements(caption, expected_errors):
    assert find_caption_errors(caption, "grey", [STAR, CIRCLE]) == expected_errors


def test_count_named_colours_ignores_background():
    assert count_named_colours("An orange star, a circle and a big red cross on a white background.") == 2


def test_encoder_version_1_reproduces_format1_features():
    corpus = Corpus(FORMAT1_CORPUS)
    features = encode_images({"name": "pixels", "grid": 4}, map(open_image, map(corpus.picture, range(len(corpus)))))
    torch.testing.assert_close(vars(features), vars(corpus.load_features(range(len(corpus)), "regions")))


def test_encoder_version_2_orders_object_regions_as_in_captions(scenes_corpus):
    for image in range(len(scenes_corpus)):
        background, objects = get_ground_truth(scenes_corpus.get_image_id(image))
        features, decoded_objects = scenes_corpus.load_features([image], "regions"), []
        for region in features.regions[0]:
            indices = [int(block.argmax()) for block in region[:28].split([4, 6, 8, 2, 4, 4])]
            names = [
                list(table)[index] for table, index in zip((BACKGROUNDS, SHAPES, COLORS, ("small", "large")), indices)
            ]
            assert names[0] == background
            decoded_objects.append(SceneObject(*names[1:], *indices[4:]))
        assert decoded_objects == objects


def test_pooled_vector_changes_when_two_objects_swap_colors():
    swapped = [STAR._replace(color=CIRCLE.color), CIRCLE._replace(color=STAR.color)]
    pooled = encode_images(
        ENCODER_SPEC, [render_scene("grey", objects, Random(0)) for objects in ([STAR, CIRCLE], swapped)]
    ).pooled
    assert (pooled[0] - pooled[1]).abs().max() > 0.9


def test_encoder_clamps_region_count():
    four_object_image = render_scene("white", [STAR._replace(row=row) for row in range(4)], Random(0))
    features = encode_images(ENCODER_SPEC, [Image.new("RGB", (9, 9)), four_object_image])
    assert features.counts.tolist() == [1, 3] and features.regions.isfinite().all()


def test_load_encoder_rejects_unknown_version():
    with pytest.raises(UserError, match="version=3"):
        load_encoder(ENCODER_SPEC | {"version": 3}, ["grid"])


@pytest.mark.parametrize("name", ["scene-0003.png", "metadata.jsonl"])
def test_sample_corpus_does_not_overwrite_user_files(tmp_path, name):
    (tmp_path / "scenes").mkdir()
    (path := tmp_path / "scenes" / name).write_text("user data")
    with pytest.raises(UserError, match=name):
        prepare_sample_corpus(tmp_path, image_count=8)
    assert path.read_text() == "user data" and list(path.parent.iterdir()) == [path]


def test_sample_corpus_rejects_directory_with_another_corpus(ragged_corpus):
    for image_count in (8, len(ragged_corpus)):
        with pytest.raises(UserError, match="contains a corpus"):
            prepare_sample_corpus(ragged_corpus.path, image_count=image_count)
    assert Corpus(ragged_corpus.path).fingerprint == ragged_corpus.fingerprint


def test_sample_corpus_completes_partially_written_image(scenes_corpus, tmp_path):
    (tmp_path / "scenes").mkdir()
    expected_bytes = (scenes_corpus.path / "scenes" / "scene-0001.png").read_bytes()
    (path := tmp_path / "scenes" / "scene-0001.png").write_bytes(expected_bytes[:50])
    assert len(prepare_sample_corpus(tmp_path, image_count=8)) == 8 and path.read_bytes() == expected_bytes


def test_sample_corpus_reuses_encoder_version_1_corpus(tmp_path):
    corpus = prepare_sample_corpus(shutil.copytree(FORMAT1_CORPUS, tmp_path / "corpus"), image_count=36)
    assert corpus.fingerprint == json.loads((FORMAT1_CORPUS / "corpus.json").read_text())["fingerprint"]
