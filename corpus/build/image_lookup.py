"""Matching the image names of a caption file to the files below `--images`."""

from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ...errors import UserError
from ..readers.name_index import NameIndex, group_names, split_path
from ..readers.records import ImageRecord, SkipReport
from ..vision.image_io import find_images


class Match(NamedTuple):
    """A record and its only matching file. The prefix is the part of the name before the file's relative path."""

    record: ImageRecord
    file: Path
    verified_depth: int  # trailing components of the prefix that equal those of the image directory
    has_unverified_prefix: bool
    is_exact: bool  # the name is a complete path of `file`
    resolves_to_file: bool | None  # as a path relative to the caption file; None if that path does not exist


def locate_images(
    records: list[ImageRecord], image_directory: Path, caption_directory: Path, report: SkipReport
) -> list[ImageRecord]:
    """Return one record, with `image_path` set, for each file below `image_directory` that `records` match.

    Skipped and merged records are reported in `report`.
    """
    if not image_directory.is_dir():
        raise UserError(f"--images {image_directory} is not a directory")
    files = find_images([image_directory])
    index = NameIndex((file.relative_to(image_directory).as_posix(), file) for file in files)
    initial_skip_count = len(report.skipped)
    matches = []
    for record in records:
        candidates = index.find_matches(record.name)
        if len(candidates) > 1 and caption_directory / record.name in candidates:
            candidates = [caption_directory / record.name]
        if len(candidates) == 1:
            matches.append(build_match(record, candidates[0], image_directory, caption_directory))
        elif candidates:
            report.add_skip(record.name, f"it could be {candidates[0]} or {candidates[1]}")
        else:
            report.add_skip(record.name, "no such image")

    matches = resolve_collisions(drop_other_directories(matches, image_directory, report), report)
    advice = f"Check --images: the first of its {len(files):,} images is {files[0].name}."
    skip_count = len(report.skipped) - initial_skip_count
    report.check_skip_count(skip_count, len(records), f"captioned images were not found in {image_directory}", advice)
    if unverified := [match for match in matches if match.has_unverified_prefix and not match.verified_depth]:
        report.notes.append(
            f"{len(unverified):,} image names include a directory that is not in --images and were matched without it, "
            f"such as {unverified[0].record.name} to {unverified[0].file}."
        )
    return merge_records(matches, report)


def build_match(record: ImageRecord, file: Path, image_directory: Path, caption_directory: Path) -> Match:
    name_parts, file_parts = split_path(record.name), split_path(str(file))
    relative_length = len(file.parts) - len(image_directory.parts)
    prefix = name_parts[:-relative_length]
    try:
        resolves_to_file = file.samefile(caption_directory / record.name.replace("\\", "/"))
    except (OSError, ValueError):
        resolves_to_file = None
    if resolves_to_file:
        return Match(record, file, len(prefix), False, True, True)
    pairs = zip(reversed(prefix), reversed(file_parts[:-relative_length]))
    depth = len(list(takewhile(lambda pair: pair[0].casefold() == pair[1].casefold(), pairs)))
    is_exact = len(name_parts) >= relative_length and name_parts == file_parts[-len(name_parts) :]
    return Match(record, file, depth, depth < len(prefix), is_exact, resolves_to_file)


def drop_other_directories(matches: list[Match], image_directory: Path, report: SkipReport) -> list[Match]:
    """Drop `dogs/8.png` if other names, such as `cats/7.png`, have a prefix that matches `image_directory`.

    Without such names, an unverified prefix is assumed to be the previous path of a moved or copied dataset.
    """
    max_depth = max((match.verified_depth for match in matches), default=0)
    names_are_paths = any(match.resolves_to_file for match in matches)
    kept_matches = []
    for match in matches:
        is_other_file = names_are_paths and match.resolves_to_file is False
        if is_other_file or (match.has_unverified_prefix and match.verified_depth < max_depth):
            report.add_skip(match.record.name, f"it is outside --images {image_directory}")
        else:
            kept_matches.append(match)
    return kept_matches


def resolve_collisions(matches: list[Match], report: SkipReport) -> list[Match]:
    """Where distinct names match one file, keep only those that are a complete path of it."""
    names_by_file = group_names((match.record.name, match.file) for match in matches)
    kept_matches = []
    for match in matches:
        names = names_by_file[match.file]
        if match.is_exact or len(names) == 1:
            kept_matches.append(match)
        else:
            other_name = next(name for parts, name in names.items() if parts != split_path(match.record.name))
            report.add_skip(match.record.name, f"its only match, {match.file}, also matches the name {other_name}")
    return kept_matches


def merge_records(matches: list[Match], report: SkipReport) -> list[ImageRecord]:
    """Return one record per file, with the captions of all records that matched it."""
    record_by_file: dict[Path, ImageRecord] = {}
    merged = []
    for record, file, *_ in matches:
        record.image_path = file
        if (first := record_by_file.setdefault(file, record)) is not record:
            first.texts += record.texts
            first.assign_split(record.split)
            merged.append(f"{first.id} and {record.id} ({file})")
    if merged:
        report.notes.append(f"Merged {len(merged):,} images into another with the same file, such as {merged[0]}.")
    return list(record_by_file.values())
