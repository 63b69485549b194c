"""Import of region features from TSV, .npz and HDF5 files."""

import json
import os
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
from feature_writers import (
    format_six_column_rows,
    save_hdf5,
    save_npz,
    save_ten_column_tsv,
    save_tsv,
    save_tsv_shards,
    save_windows_tsv,
)

from duelcap.corpus.feature_files import read_features
from duelcap.errors import UserError


@pytest.mark.parametrize("save_features", [save_windows_tsv, save_ten_column_tsv, save_tsv_shards, save_npz, save_hdf5])
def test_feature_formats_produce_identical_corpus(
    save_features, regions_by_id, caption_file, prepare_command, tmp_path
):
    expected = prepare_command.build_corpus(caption_file, "--features", save_tsv(tmp_path, regions_by_id)).fingerprint
    (tmp_path / "other").mkdir()
    corpus = prepare_command.build_corpus(caption_file, "--features", save_features(tmp_path / "other", regions_by_id))
    assert (corpus.fingerprint, corpus.encoder, prepare_command.skipped) == (expected, None, {})

    batch = corpus.load_features(np.arange(len(corpus)), "grid")
    for image in range(len(corpus)):
        vectors, boxes = regions_by_id[int(corpus.get_image_id(image)[-7:-4])]
        assert batch.counts[image] == len(vectors)
        np.testing.assert_array_equal(
            batch.regions[image], np.pad(vectors.astype("f2"), ((0, 5 - len(vectors)), (0, 0)))
        )
        np.testing.assert_allclose(batch.boxes[image, : len(vectors)], boxes / [200, 100, 200, 100], rtol=1e-6)
        np.testing.assert_allclose(batch.pooled[image], vectors.mean(0), atol=2e-3)


def test_import_matches_all_rows_by_one_key_type(regions_by_id, prepare_command, tmp_path):
    """Image id 100 has the file name 101.jpg, and so on. All ids have features, but not all names."""
    records = [{"imgid": key, "filename": f"{key + 1}.jpg", "caption": f"number {key}"} for key in regions_by_id]
    (tmp_path / "captions.json").write_text(json.dumps(records))
    corpus = prepare_command.build_corpus(tmp_path / "captions.json", "--features", save_tsv(tmp_path, regions_by_id))
    for image in range(len(regions_by_id)):
        stored = corpus.load_features([image], "regions").regions[0]
        np.testing.assert_array_equal(stored, regions_by_id[corpus.get_image_id(image)][0].astype("f2"))


def test_import_reports_skipped_malformed_rows(
    regions_by_id, captions_by_name, caption_file, prepare_command, tmp_path
):
    regions_by_id[101][0][0, 0] = np.nan
    regions_by_id[102][0][1, 1] = 1e6
    regions_by_id[103] = np.ones((5, 4)), regions_by_id[103][1]
    lines = format_six_column_rows(regions_by_id)
    lines[4] = lines[4][:-9]
    del lines[5]
    corpus = prepare_command.build_corpus(caption_file, "--features", save_tsv(tmp_path, regions_by_id, lines))
    assert len(corpus) == 7
    reasons = ["NaN", "16-bit", "dimension is 4", "unusable", "no features"]
    assert all(reason in prepare_command.skipped[name] for name, reason in zip(list(captions_by_name)[1:], reasons))
    with pytest.raises(UserError, match="image 101"):
        list(read_features(tmp_path / "features.tsv"))


def test_import_rereads_modified_feature_file(regions_by_id, caption_file, prepare_command, tmp_path):
    options = [
        "--features",
        save_tsv(tmp_path, regions_by_id, format_six_column_rows(regions_by_id)[1:]),
        "--out",
        tmp_path / "out",
    ]
    assert len(prepare_command.build_corpus(caption_file, *options)) == 11
    regions_by_id[105][0][:] = 7
    save_tsv(tmp_path, regions_by_id)
    corpus = prepare_command.build_corpus(caption_file, *options)
    assert len(corpus) == 12
    assert corpus.pooled(np.arange(12)).max() == 7


def test_import_rejects_features_without_matching_ids(regions_by_id, caption_file, prepare_command, tmp_path):
    path = save_tsv(tmp_path, {key + 900: value for key, value in regions_by_id.items()})
    message = prepare_command.get_error(caption_file, "--features", path)
    assert "12 of 12" in message
    assert "'1000'" in message


def test_read_features_assigns_grid_boxes_to_feature_map(tmp_path):
    np.savez(tmp_path / "7.npz", feat=np.arange(12.0).reshape(2, 2, 3))
    [(name, features)] = read_features(tmp_path)
    assert (name, features.regions[0, 1].tolist()) == ("7", [3, 4, 5])
    assert features.boxes[0, 1].tolist() == [0.5, 0, 1, 0.5]


def test_read_features_rejects_pickled_arrays(tmp_path):
    np.savez(tmp_path / "7.npz", feat=np.array([{}], dtype=object))
    with pytest.raises(UserError, match="unusable"):
        list(read_features(tmp_path))


@pytest.mark.skipif("DUELCAP_DATA" not in os.environ, reason="requires real data in DUELCAP_DATA")
def test_import_preserves_real_bottom_up_rows(prepare_command, tmp_path):
    path = Path(os.environ["DUELCAP_DATA"]) / "bottom-up" / "train2014_obj36.tsv"
    rows = {int(cells[0][-12:]): cells for cells in map(str.split, path.read_text().splitlines())}
    (tmp_path / "captions.json").write_text(json.dumps([{"cocoid": key, "caption": "A thing"} for key in rows]))
    corpus = prepare_command.build_corpus(tmp_path / "captions.json", "--features", path)
    assert len(corpus) == len(rows)
    for image in range(len(corpus)):
        cells, features = rows[corpus.get_image_id(image)], corpus.load_features([image], "regions")
        boxes, vectors = (np.frombuffer(b64decode(cell), "<f4").reshape(36, -1) for cell in cells[-2:])
        np.testing.assert_array_equal(features.regions[0], vectors.astype("f2"))
        np.testing.assert_allclose(
            features.boxes[0].numpy() * np.tile([int(cells[2]), int(cells[1])], 2), boxes, atol=0.01
        )
