"""Retained versions, format 1, damaged files and failed writes."""

import errno
import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from feature_writers import save_npz, save_tsv

from duelcap.corpus.store import Corpus
from duelcap.errors import UserError

FORMAT1_CORPUS = Path(__file__).parents[2] / "fixtures" / "format1" / "corpus"
FORMAT1_FINGERPRINT = "156ab01fbfff0695"


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


def read_content(corpus):
    ids = np.arange(len(corpus))
    features = corpus.load_features(ids, "grid")
    return (
        [corpus.texts(image) for image in ids],
        corpus.load_references(ids, 12).tolist(),
        {name: ids.tolist() for name, ids in corpus.splits.items()},
        [tensor.tolist() for tensor in vars(features).values()],
        corpus.get_content_digests(ids),
    )


def truncate_file(path):
    os.truncate(path, path.stat().st_size * 2 // 3)


@pytest.fixture
def format1_directory(tmp_path):
    return shutil.copytree(FORMAT1_CORPUS, tmp_path / "format1")


def prepare_scenes(prepare_command, corpus_path, output_directory):
    image_directory = corpus_path / "scenes"
    return prepare_command.build_corpus(
        image_directory / "metadata.jsonl", "--images", image_directory, "--grid", 4, "--out", output_directory
    )


def test_format1_opens_without_writing(format1_directory):
    corpus = Corpus(format1_directory, FORMAT1_FINGERPRINT)
    assert (corpus.fingerprint, len(corpus), corpus.missing_counts) == (FORMAT1_FINGERPRINT, 36, {})
    assert corpus.get_content_digests([0]) == ["01f453a3b3c5b8a505d2237f3643d756"]
    assert read_files(format1_directory) == read_files(FORMAT1_CORPUS)
    with pytest.raises(UserError, match=f"no version with fingerprint 0123.*{FORMAT1_FINGERPRINT}"):
        Corpus(format1_directory, "0123")


def test_format1_with_unchanged_input_is_unchanged(format1_directory, prepare_command):
    assert prepare_scenes(prepare_command, format1_directory, format1_directory).fingerprint == FORMAT1_FINGERPRINT
    assert read_files(format1_directory) == read_files(FORMAT1_CORPUS)


def test_format1_fingerprint_opens_a_new_corpus_of_the_same_input(format1_directory, prepare_command, tmp_path):
    path = prepare_scenes(prepare_command, format1_directory, tmp_path / "new").path
    corpus = Corpus(path, FORMAT1_FINGERPRINT)
    assert corpus.fingerprint == FORMAT1_FINGERPRINT
    assert read_content(corpus)[:3] == read_content(Corpus(format1_directory))[:3]


@pytest.mark.parametrize("replacement", ["Three objects", "THREE shapes"])
def test_format1_version_is_retained_after_a_correction(replacement, format1_directory, prepare_command):
    captions = format1_directory / "scenes" / "metadata.jsonl"
    captions.write_text(captions.read_text().replace("Three shapes", replacement))
    corpus = prepare_scenes(prepare_command, format1_directory, format1_directory)
    assert corpus.texts(0)[0].startswith(replacement)
    assert read_content(Corpus(format1_directory, FORMAT1_FINGERPRINT)) == read_content(Corpus(FORMAT1_CORPUS))


def test_format1_splits_are_kept_without_a_split_column(format1_directory, prepare_command):
    captions = format1_directory / "scenes" / "metadata.jsonl"
    records = [json.loads(line) for line in captions.read_text().splitlines()]
    captions.write_text(json.dumps({record["file_name"]: record["captions"] for record in records}))
    assert prepare_scenes(prepare_command, format1_directory, format1_directory).fingerprint == FORMAT1_FINGERPRINT


def test_reverting_a_correction_reuses_the_first_version(captions_by_name, caption_file, prepare_command):
    first = prepare_command.build_corpus(caption_file)
    expected = read_content(first)
    caption_file.write_text(json.dumps(captions_by_name | {next(iter(captions_by_name)): ["A corrected caption"]}))
    second = prepare_command.build_corpus(caption_file, "--out", first.path)
    assert read_content(Corpus(first.path, first.fingerprint)) == expected != read_content(second)
    table_files = read_files(first.path / "tables")
    caption_file.write_text(json.dumps(captions_by_name))
    assert prepare_command.build_corpus(caption_file, "--out", first.path).fingerprint == first.fingerprint
    assert read_files(first.path / "tables") == table_files
    assert read_content(Corpus(first.path, second.fingerprint)) == read_content(second)


def test_moved_images_add_no_tables(caption_file, prepare_command, tmp_path):
    first = prepare_command.build_corpus(caption_file)
    moved = (tmp_path / "images").rename(tmp_path / "moved")
    second = prepare_command.build_corpus(caption_file, "--images", moved, "--out", first.path)
    assert (second.fingerprint, second.picture(0).parent) == (first.fingerprint, moved)
    assert len(list(first.path.rglob("tokens.npy"))) == 1


def test_reimporting_identical_features_adds_no_rows(regions_by_id, caption_file, prepare_command, tmp_path):
    path = save_tsv(tmp_path, regions_by_id)
    corpus = prepare_command.build_corpus(caption_file, "--features", path)
    expected = read_files(corpus.path / "features")
    os.utime(path, (0, 0))
    for source in (path, shutil.copy(path, tmp_path / "copy.tsv")):
        assert (
            prepare_command.build_corpus(caption_file, "--features", source, "--out", corpus.path).fingerprint
            == corpus.fingerprint
        )
        assert read_files(corpus.path / "features") == expected


def test_corrected_boxes_create_new_version(regions_by_id, caption_file, prepare_command, tmp_path):
    source = save_npz(tmp_path, regions_by_id)
    first = prepare_command.build_corpus(caption_file, "--features", source)
    box_file = tmp_path / "cocobu_box" / "100.npy"
    np.save(box_file, np.float32([[0, 0, 200, 100], [50, 25, 100, 50]]))
    os.utime(box_file, (0, 0))
    second = prepare_command.build_corpus(caption_file, "--features", source, "--out", first.path)
    image = next(image for image in range(12) if "100." in second.get_image_id(image))
    assert second.load_features([image], "regions").boxes[0, 1].tolist() == [0.25, 0.25, 0.5, 0.5]
    assert second.fingerprint != first.fingerprint
    assert (first.path / "features" / "pooled.f16").stat().st_size == 13 * 8 * 2


@pytest.mark.parametrize(
    "name", ["pooled.f16", "grid.f16", "grid-boxes.f32", "tokens.npy", "images.json", "vocabulary.json"]
)
def test_prepare_repairs_reported_truncated_file(name, format1_directory, prepare_command):
    truncate_file(next(format1_directory.rglob(name)))
    with pytest.raises(UserError, match=f"{name} is damaged"):
        Corpus(format1_directory)
    corpus = prepare_scenes(prepare_command, format1_directory, format1_directory)
    assert corpus.fingerprint == FORMAT1_FINGERPRINT
    assert read_content(corpus)[:3] == read_content(Corpus(FORMAT1_CORPUS))[:3]
    expected = Corpus(FORMAT1_CORPUS).load_features(np.arange(36), "grid")
    torch.testing.assert_close(vars(corpus.load_features(np.arange(36), "grid")), vars(expected), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("name", ["pooled.f16", "rows.jsonl"])
def test_version_never_reads_rows_that_a_repair_reassigned(name, captions_by_name, caption_file, prepare_command):
    first = prepare_command.build_corpus(caption_file)
    truncate_file(first.path / "features" / name)
    caption_file.write_text(json.dumps({name: ["Reordered"] for name in reversed(captions_by_name)}))
    prepare_command.build_corpus(caption_file, "--out", first.path)
    with pytest.raises(UserError, match="lost features"):
        Corpus(first.path, first.fingerprint)


@pytest.mark.parametrize(
    ("failing_call", "name"), [(0, "pooled.f16"), (3, "rows.jsonl"), (4, "tokens.npy"), (-1, "corpus.json")]
)
def test_disk_full_error_preserves_current_version(
    failing_call, name, captions_by_name, caption_file, prepare_command, monkeypatch
):
    calls = []
    corpus = prepare_command.build_corpus(caption_file)
    expected = read_content(corpus)
    caption_file.write_text(json.dumps(dict.fromkeys(captions_by_name, "Corrected")))

    def raise_disk_full_error(descriptor):
        calls.append(descriptor)
        if len(calls) == failing_call + 1 or (corpus.path / ".corpus.json.partial").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full_error)
        message = prepare_command.get_error(caption_file, "--out", corpus.path)
    assert name in message
    assert "No space left" in message
    assert read_content(Corpus(corpus.path)) == expected
    assert not list(corpus.path.rglob("*.partial"))
    assert prepare_command.build_corpus(caption_file, "--out", corpus.path).texts(0) == ["Corrected"]


def test_corpus_file_modes_follow_umask(caption_file, prepare_command):
    previous_umask = os.umask(0o007)
    try:
        path = prepare_command.build_corpus(caption_file).path
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.rglob("[!.]*")} == {0o660, 0o770}


def test_prepare_removes_stale_staging_directories(caption_file, prepare_command):
    path = prepare_command.build_corpus(caption_file).path
    for name in ("tables/.version.partial", ".corpus.json.partial"):
        (path / name).mkdir()
        (path / name / "tokens.npy").touch()
    prepare_command.build_corpus(caption_file, "--out", path)
    assert not list(path.rglob("*.partial"))


@pytest.mark.parametrize("name", ["features/rows.jsonl", "features/source.json", "corpus.json", "tables/a", ".lock"])
def test_prepare_rejects_directory_with_conflicting_user_files(name, caption_file, prepare_command, tmp_path):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text('{"owner": "user"}')
    assert "would be lost" in prepare_command.get_error(caption_file, "--out", tmp_path / "out")
    assert path.read_text() == '{"owner": "user"}'


def test_prepare_preserves_user_files_inside_corpus(captions_by_name, caption_file, prepare_command):
    path = prepare_command.build_corpus(caption_file).path
    files = [path / "tables" / "notes.txt", path / ".draft.partial"]
    for file in files:
        file.write_text("user data")
    caption_file.write_text(json.dumps(dict.fromkeys(captions_by_name, "Corrected")))
    prepare_command.build_corpus(caption_file, "--out", path)
    assert [file.read_text() for file in files] == ["user data"] * 2
