"""Split lists, missing images, and repeated runs of `prepare`."""

import json
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image

from duelcap.corpus.store import Corpus
from duelcap.corpus.vision.encoders import Encoder
from duelcap.errors import UserError


def get_split_image_ids(corpus, split):
    return {corpus.get_image_id(image) for image in corpus.splits[split]}


def write_split_list(directory, split, names):
    path = directory / f"{split}.txt"
    path.write_text("\r\n".join(names) + "\r\n\r\n", "utf-8-sig")
    return "--split", f"{split}={path}"


def test_split_lists_determine_membership(captions_by_name, caption_file, prepare_command, tmp_path):
    names = list(captions_by_name)
    options = [
        *write_split_list(tmp_path, "train", ["image", *names[:6]]),
        *write_split_list(tmp_path, "Dev", ["106", "107"]),
    ]
    corpus = prepare_command.build_corpus(caption_file, *options)
    assert (get_split_image_ids(corpus, "train"), get_split_image_ids(corpus, "val")) == (
        set(names[:6]),
        set(names[6:8]),
    )
    assert any("4 images that are in no split" in note for note in prepare_command.summary["notes"])


def test_validation_is_held_out_from_train_when_only_test_is_listed(
    captions_by_name, caption_file, prepare_command, tmp_path
):
    corpus = prepare_command.build_corpus(caption_file, *write_split_list(tmp_path, "test", list(captions_by_name)[:3]))
    assert get_split_image_ids(corpus, "test") == set(list(captions_by_name)[:3])
    assert prepare_command.summary["images"] == {"train": 7, "val": 2, "test": 3}


def test_prepare_rejects_invalid_split_lists(captions_by_name, caption_file, prepare_command, tmp_path):
    names = list(captions_by_name)
    overlapping = [*write_split_list(tmp_path, "train", names[:7]), *write_split_list(tmp_path, "val", names[6:])]
    assert f"{names[6]} is in two splits" in prepare_command.get_error(caption_file, *overlapping)
    assert "lists no captioned image" in prepare_command.get_error(
        caption_file, *write_split_list(tmp_path, "val", ["other.jpg"])
    )
    assert "train, val or test" in prepare_command.get_error(caption_file, *write_split_list(tmp_path, "tran", names))
    assert "at least 2 training images" in prepare_command.get_error(
        caption_file, *write_split_list(tmp_path, "val", names)
    )


def test_duplicate_images_receive_same_split(captions_by_name, caption_file, prepare_command, tmp_path):
    for name in captions_by_name:
        shutil.copy(tmp_path / "images" / name, tmp_path / "images" / f"copy of {name}")
    caption_file.write_text(json.dumps(captions_by_name | {f"copy of {name}": ["A copy"] for name in captions_by_name}))
    corpus = prepare_command.build_corpus(caption_file)
    assert prepare_command.summary["images"] == {"train": 16, "val": 4, "test": 4}
    assert len({name.removeprefix("copy of ") for name in get_split_image_ids(corpus, "val")}) == 2


def test_prepare_reports_skipped_unreadable_images(captions_by_name, caption_file, prepare_command, tmp_path):
    missing_path, truncated_path, html_path = (tmp_path / "images" / name for name in list(captions_by_name)[:3])
    missing_path.rename(missing_path.with_suffix(".jpg"))
    truncated_path.write_bytes(truncated_path.read_bytes()[:100])
    html_path.write_text("<html>")
    assert len(prepare_command.build_corpus(caption_file)) == 9
    assert prepare_command.skipped.keys() == {missing_path.name, truncated_path.name, html_path.name}
    assert f"Skipped {html_path.name}" in prepare_command.invoke_cli(caption_file).stdout


def test_prepare_fails_when_missing_images_exceed_limit(captions_by_name, caption_file, prepare_command, tmp_path):
    for name in list(captions_by_name)[:7]:
        (tmp_path / "images" / name).unlink()
    assert "7 of 12 captioned images were not found" in prepare_command.get_error(caption_file)
    assert len(prepare_command.build_corpus(caption_file, "--allow-missing")) == 5


def test_prepare_skips_ambiguous_image_name(captions_by_name, caption_file, prepare_command, tmp_path):
    name = next(iter(captions_by_name))
    for directory in ("a", "b"):
        (tmp_path / "images" / directory).mkdir()
        shutil.copy(tmp_path / "images" / name, tmp_path / "images" / directory)
    (tmp_path / "images" / name).unlink()
    prepare_command.build_corpus(caption_file)
    assert "could be" in prepare_command.skipped[name]


@pytest.fixture
def encoded_batch_sizes(monkeypatch):
    """The size of each encoded batch. If the first item is None, the second batch raises KeyboardInterrupt."""
    batch_sizes, original_encode_batch = [], Encoder.encode_batch

    def record_batch_size(self, resized):
        if batch_sizes[:1] == [None] and len(batch_sizes) == 2:
            raise KeyboardInterrupt
        batch_sizes.append(len(resized))
        return original_encode_batch(self, resized)

    monkeypatch.setattr(Encoder, "encode_batch", record_batch_size)
    monkeypatch.setattr("duelcap.corpus.vision.encoders.BATCH_SIZES", {"cpu": 8, "cuda": 8})
    return batch_sizes


def test_prepare_resumes_after_interruption(caption_file, prepare_command, encoded_batch_sizes, tmp_path):
    uninterrupted, output_directory = prepare_command.build_corpus(caption_file), tmp_path / "out"
    encoded_batch_sizes[:] = [None]
    prepare_command.get_error(caption_file, "--out", output_directory)
    with pytest.raises(UserError, match="did not finish"):
        Corpus(output_directory)
    for file in (output_directory / "features").glob("*"):  # simulate partial writes by a killed process
        if file.name != "source.json":
            file.write_bytes(file.read_bytes() + b'["torn')
    encoded_batch_sizes.clear()
    resumed = prepare_command.build_corpus(caption_file, "--out", output_directory)
    assert encoded_batch_sizes == [4]
    assert resumed.fingerprint == uninterrupted.fingerprint
    for field_name in ("pooled", "regions", "boxes"):
        assert torch.equal(
            *(getattr(corpus.load_features(np.arange(12), "grid"), field_name) for corpus in (resumed, uninterrupted))
        )


def test_prepare_reencodes_only_modified_images(
    captions_by_name, caption_file, prepare_command, encoded_batch_sizes, tmp_path
):
    before = prepare_command.build_corpus(caption_file, "--out", tmp_path / "out")
    references = before.load_references(np.arange(12), 8)
    Image.new("RGB", (9, 9), "red").save(tmp_path / "images" / next(iter(captions_by_name)))
    caption_file.write_text(json.dumps({name: ["Corrected"] for name in captions_by_name}))
    encoded_batch_sizes.clear()
    after = prepare_command.build_corpus(caption_file, "--out", tmp_path / "out")
    assert (encoded_batch_sizes, after.texts(0)) == ([1], ["Corrected"])
    # An open Corpus still reads its original version.
    assert before.texts(0) != ["Corrected"]
    np.testing.assert_array_equal(before.load_references(np.arange(12), 8), references)


def test_prepare_rejects_conflicting_output_directory(caption_file, prepare_command, tmp_path):
    corpus = prepare_command.build_corpus(caption_file)
    assert "Choose another --out" in prepare_command.get_error(caption_file, "--out", corpus.path, "--grid", "3")
    with FileLock(corpus.path / ".lock"):
        assert "another `prepare`" in prepare_command.get_error(caption_file, "--out", corpus.path)
    assert Corpus(corpus.path).fingerprint == corpus.fingerprint
    (tmp_path / "tables").mkdir()
    assert "would be lost" in prepare_command.get_error(caption_file, "--out", tmp_path)


def test_corpus_rejects_truncated_features(caption_file, prepare_command):
    path = prepare_command.build_corpus(caption_file).path
    with (path / "features" / "grid.f16").open("r+b") as file:
        file.truncate(1000)
    with pytest.raises(UserError, match="damaged"):
        Corpus(path)


def test_corpus_rejects_newer_format(caption_file, prepare_command):
    path = prepare_command.build_corpus(caption_file).path
    (path / "corpus.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="format 99"):
        Corpus(path)
