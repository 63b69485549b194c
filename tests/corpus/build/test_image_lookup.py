"""Matching image names to files. Every collision of distinct names is reported."""

import pytest

from duelcap.corpus.build.image_lookup import locate_images
from duelcap.corpus.readers.name_index import describe_collisions, match_records
from duelcap.corpus.readers.records import ImageRecord, SkipReport


@pytest.fixture
def locate_names(tmp_path):
    def locate_in_directory(names, files, image_directory, caption_directory="annotations"):
        """Return ({file: matched names}, skipped names, notes). Paths are relative to `tmp_path`."""
        (tmp_path / caption_directory).mkdir(exist_ok=True)
        for file in files:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / file).touch()
        skip_report = SkipReport(allow_missing=True)
        records = [ImageRecord(name, name, [name]) for name in names]
        located = locate_images(records, tmp_path / image_directory, tmp_path / caption_directory, skip_report)
        names_by_file = {record.image_path.relative_to(tmp_path).as_posix(): record.texts for record in located}
        return names_by_file, {skip["image"] for skip in skip_report.skipped}, " ".join(skip_report.notes)

    return locate_in_directory


@pytest.mark.parametrize("prefix", ["", "photos/", "../photos/", "D:\\backup\\photos\\"])
def test_names_in_a_sibling_directory_are_skipped(prefix, locate_names):
    names = [prefix + name for name in ("dogs/8.png", "cats/8.png", "dogs/9.png")]
    names_by_file, skipped, _ = locate_names(names, ["photos/cats/8.png", "photos/cats/9.png"], "photos/cats")
    assert names_by_file == {"photos/cats/8.png": [names[1]]}
    assert skipped == {names[0], names[2]}


def test_names_that_differ_above_a_common_directory_are_distinguished(locate_names):
    names = ["2023/raw/1.png", "2024/raw/1.png", "2023/raw/2.png"]
    names_by_file, _, _ = locate_names(names, ["2024/raw/1.png", "2024/raw/2.png"], "2024/raw")
    assert names_by_file == {"2024/raw/1.png": ["2024/raw/1.png"]}


def test_name_of_an_existing_file_in_the_parent_directory_is_skipped(locate_names):
    files = ["photos/8.png", "photos/cats/8.png"]
    names_by_file, skipped, _ = locate_names(["8.png", "cats/8.png"], files, "photos/cats", "photos")
    assert (names_by_file, skipped) == ({"photos/cats/8.png": ["cats/8.png"]}, {"8.png"})


@pytest.mark.parametrize("inexact_name", ["a/07.PNG", "a/7", "07.png", "other/a/07.png"])
def test_exact_name_takes_precedence_in_collision(inexact_name, locate_names):
    names_by_file, skipped, _ = locate_names([inexact_name, "a/07.png"], ["images/a/07.png"], "images")
    assert (names_by_file, skipped) == ({"images/a/07.png": ["a/07.png"]}, {inexact_name})


def test_collision_without_an_exact_name_skips_both(locate_names):
    names = ["cats/8.png", "dogs/8.png", "dogs/9.png"]
    names_by_file, skipped, _ = locate_names(names, ["flat/8.png", "flat/9.png"], "flat")
    assert (names_by_file, skipped) == ({"flat/9.png": ["dogs/9.png"]}, {"cats/8.png", "dogs/8.png"})


def test_copied_dataset_is_matched_with_warning(locate_names):
    files = ["original/1.png", "resized/1.png", "resized/2.png"]
    names_by_file, skipped, notes = locate_names(["original/1.png", "extra/2.png"], files, "resized", ".")
    assert (names_by_file, skipped) == ({"resized/1.png": ["original/1.png"], "resized/2.png": ["extra/2.png"]}, set())
    assert "2 image names include a directory that is not in --images" in notes


def test_symbolic_link_to_the_image_directory_is_verified(locate_names, tmp_path):
    (tmp_path / "cats").symlink_to("volume")
    names_by_file, skipped, notes = locate_names(["cats/8.png", "dogs/8.png"], ["volume/8.png"], "volume", ".")
    assert (names_by_file, skipped, notes) == ({"volume/8.png": ["cats/8.png"]}, {"dogs/8.png"}, "")


def test_equivalent_paths_are_merged_with_warning(locate_names):
    names = ["8.png", "./8.png", "images\\8.png"]
    names_by_file, skipped, notes = locate_names(names, ["images/8.png"], "images")
    assert (names_by_file, skipped) == ({"images/8.png": names}, set())
    assert "Merged 2 images" in notes


def test_describe_collisions_ignores_equivalent_paths():
    names = ["cats/8.png", "dogs/8.png", "9.png", "./9.png", "10.png"]
    assert describe_collisions(names, [[8], [8], [9], [9], []]) == ["cats/8.png and dogs/8.png both match 8"]


@pytest.mark.parametrize(
    ("keys", "exact_ids", "expected_ids"),
    [
        (["1", "2"], False, [[1], [2]]),
        (["1", "cat.jpg"], False, [[2], [3]]),
        (["1.jpg", "2.jpg"], False, [[1], [2]]),
        (["1.jpg", "2.jpg"], True, [[2], [1]]),
        ([1, 9], True, [[1], []]),
    ],
)
def test_match_records_uses_one_mode_for_all_keys(keys, exact_ids, expected_ids):
    records = [ImageRecord(1, "2.jpg", []), ImageRecord(2, "1.jpg", []), ImageRecord(3, "cat.jpg", [])]
    assert [[record.id for record in matches] for matches in match_records(keys, records, exact_ids)] == expected_ids
