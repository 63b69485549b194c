"""Splits as a data set grows, added and removed images, and the skip limit for each split."""

import json
from base64 import b64encode

import numpy as np
import pytest


@pytest.fixture
def write_input(tmp_path):
    """Return a function that writes captions and features for `ids`, and returns the arguments of `prepare`."""

    def write_input(ids, splits=None, missing=(), uncaptioned=(), seed=0, caption="image"):
        records, lines = [], []
        for image in ids:
            record = {"file_name": f"{image}.jpg", "text": "" if image in uncaptioned else f"{caption} {image}"}
            records.append(record | ({"split": splits(image)} if splits else {}))
            arrays = np.float32([0, 0, 1, 1]), np.random.default_rng([seed, image]).random(4, np.float32)
            if image not in missing:
                lines.append("\t".join([str(image), "1", "1", "1", *(b64encode(array).decode() for array in arrays)]))
        (tmp_path / "captions.json").write_text(json.dumps(records))
        (tmp_path / f"features{seed}.tsv").write_text("\n".join(lines))
        return tmp_path / "captions.json", "--features", tmp_path / f"features{seed}.tsv"

    return write_input


def get_splits(corpus):
    return {int(corpus.get_image_id(image)[:-4]): name for name, ids in corpus.splits.items() for image in ids}


def get_changes(prepare_command):
    return prepare_command.summary["added"], prepare_command.summary["removed"]


def get_split_by_id(image):
    return "val" if image < 8 else "test" if image < 18 else "train"


def test_grown_data_set_keeps_its_splits_in_a_new_corpus(write_input, prepare_command):
    small, medium, large = (
        get_splits(prepare_command.build_corpus(*write_input(range(count)))) for count in (200, 220, 1000)
    )
    assert small.items() < medium.items() < large.items()
    assert all(70 < prepare_command.summary["images"][split] < 130 for split in ("val", "test"))


@pytest.mark.parametrize("seed", range(3))
def test_small_corpus_keeps_its_splits_as_it_grows(seed, write_input, prepare_command, tmp_path):
    splits = {}
    for count in (3, 4, 9, 12, 30):
        earlier, splits = (
            splits,
            get_splits(prepare_command.build_corpus(*write_input(range(count), seed=seed), "--out", tmp_path / "out")),
        )
        assert earlier.items() < splits.items()
        assert get_changes(prepare_command) == (count - len(earlier), 0)
    assert set(splits.values()) == {"train", "val", "test"}


def test_edited_images_keep_their_splits(write_input, prepare_command):
    first = prepare_command.build_corpus(*write_input(range(60)))
    assert get_splits(prepare_command.build_corpus(*write_input(range(60), seed=1), "--out", first.path)) == get_splits(
        first
    )
    assert any("60 images have new content" in note for note in prepare_command.summary["notes"])


def test_renamed_images_keep_their_splits(captions_by_name, caption_file, prepare_command, tmp_path):
    first = prepare_command.build_corpus(caption_file)
    for name in captions_by_name:
        (tmp_path / "images" / name).rename(tmp_path / "images" / f"new-{name}")
    caption_file.write_text(json.dumps({f"new-{name}": texts for name, texts in captions_by_name.items()}))
    second = prepare_command.build_corpus(caption_file, "--out", first.path)
    assert (second.fingerprint, second.get_image_id(0)) == (first.fingerprint, f"new-{first.get_image_id(0)}")
    assert get_changes(prepare_command) == (0, 0)


def test_input_splits_override_stored_splits(write_input, prepare_command):
    path = prepare_command.build_corpus(*write_input(range(60))).path
    expected = {image: get_split_by_id(image) for image in range(60)}
    assert get_splits(prepare_command.build_corpus(*write_input(range(60), get_split_by_id), "--out", path)) == expected
    assert any("to another split" in note for note in prepare_command.summary["notes"])


def test_validation_held_out_from_input_train_split_is_stable(write_input, prepare_command):
    def get_split_without_validation(image):
        return "test" if image < 3 else "train"

    first = prepare_command.build_corpus(*write_input(range(9), get_split_without_validation))
    second = prepare_command.build_corpus(*write_input(range(60), get_split_without_validation), "--out", first.path)
    assert get_splits(first).items() < get_splits(second).items()


def test_validation_list_preserves_stored_test_split(write_input, prepare_command, tmp_path):
    first = prepare_command.build_corpus(*write_input(range(60)))
    expected = {image: "test" if split == "test" else "train" for image, split in get_splits(first).items()}
    (tmp_path / "val.txt").write_text("0.jpg\n1.jpg")
    second = prepare_command.build_corpus(
        *write_input(range(60)), "--split", f"val={tmp_path / 'val.txt'}", "--out", first.path
    )
    assert get_splits(second) == expected | {0: "val", 1: "val"}


def test_removing_images_requires_remove_missing(write_input, prepare_command):
    first = prepare_command.build_corpus(*write_input(range(60), get_split_by_id))
    message = prepare_command.get_error(*write_input(range(30, 80)), "--out", first.path)
    assert "30 of the 60 images" in message
    assert "--remove-missing" in message
    assert "no features" in prepare_command.get_error(*write_input(range(60), missing=[7]), "--out", first.path)
    assert len(prepare_command.build_corpus(*write_input(range(30, 80)), "--out", first.path, "--remove-missing")) == 50
    assert get_changes(prepare_command) == (20, 30)
    restored = prepare_command.build_corpus(*write_input(range(80)), "--out", first.path)
    assert get_splits(first).items() < get_splits(restored).items()


def test_append_merges_input_idempotently(write_input, prepare_command):
    first = prepare_command.build_corpus(*write_input(range(60), get_split_by_id, missing=[0, 8]))
    arguments = *write_input([8, 9, 60], get_split_by_id, caption="another"), "--out", first.path, "--append"
    second = prepare_command.build_corpus(*arguments)
    assert get_splits(second) == {image: get_split_by_id(image) for image in range(1, 61)}
    assert (get_changes(prepare_command), second.missing_counts) == ((2, 0), {"val": 1})
    assert ["image 9", "another 9"] in map(second.texts, range(60))
    assert prepare_command.build_corpus(*arguments).fingerprint == second.fingerprint
    assert "different image with the id 9" in prepare_command.get_error(
        *write_input([9], seed=1), "--out", first.path, "--append"
    )


@pytest.mark.parametrize("cause", ["missing", "uncaptioned"])
def test_skip_limit_applies_to_each_split(cause, write_input, prepare_command):
    arguments = write_input(range(200), get_split_by_id, **{cause: [0, *range(8, 17)]})
    assert "9 of the 10 images of the test split" in prepare_command.get_error(*arguments)
    corpus = prepare_command.build_corpus(*arguments, "--allow-missing")
    assert corpus.missing_counts == prepare_command.summary["missing"] == {"val": 1, "test": 9}


@pytest.mark.parametrize("cause", ["missing", "uncaptioned"])
def test_prepare_rejects_fully_skipped_validation_split(cause, write_input, prepare_command):
    arguments = write_input(range(200), get_split_by_id, **{cause: range(8)})
    assert "8 of the 8 images of the val split" in prepare_command.get_error(*arguments, "--allow-missing")


def test_skip_limit_counts_all_unusable_split_list_lines(captions_by_name, caption_file, prepare_command, tmp_path):
    names = list(captions_by_name)
    (tmp_path / "images" / names[0]).unlink()
    (tmp_path / "images" / names[1]).write_text("not an image")
    (tmp_path / "val.txt").write_text("\n".join(["image", *names[:4], "unknown.png"]))
    arguments = caption_file, "--split", f"val={tmp_path / 'val.txt'}"
    assert "3 of the 5 images of the val split" in prepare_command.get_error(*arguments)
    assert prepare_command.build_corpus(*arguments, "--allow-missing").missing_counts == {"val": 3}


@pytest.mark.parametrize(("training_count", "expected"), [(4, {"train", "test"}), (12, {"train", "val", "test"})])
def test_validation_is_not_held_out_from_fewer_than_ten_training_images(
    prepare_command, write_input, train_run, tmp_path, training_count, expected
):
    corpus = prepare_command.build_corpus(
        *write_input(range(training_count + 2), lambda image: "test" if image < 2 else "train")
    )
    assert corpus.splits.keys() == expected and len(corpus.splits["test"]) == 2
    assert train_run(tmp_path / "run", "scst", corpus).get_model_path("best").exists()
