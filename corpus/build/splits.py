"""Assignment of images to the train, val and test splits."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from ...errors import UserError
from ..readers.columns import read_text
from ..readers.name_index import describe_collisions, match_records
from ..readers.records import ImageRecord, SkipReport, parse_split_name

HELD_OUT_FRACTION = 0.1
MIN_HELD_OUT, MAX_HELD_OUT = 2, 5000
MIN_IMAGES_FOR_TEST = 10


def apply_split_lists(
    records: list[ImageRecord], split_lists: Sequence[tuple[str, Path]], encoding: str, skip_report: SkipReport
) -> list[ImageRecord]:
    """Replace the splits of `records` by those of `split_lists`. Drop unlisted records if there is a train list."""
    for record in records:
        record.split = None
    skip_report.uncaptioned_splits.clear()
    for split_name, path in split_lists:
        if not (split := parse_split_name(split_name)):
            raise UserError(f"--split {split_name}={path}: the split name must be train, val or test")
        names = [name for line in read_text(path, encoding).split("\n") if (name := line.strip(' \t,;"'))]
        matches = match_records(names, records)
        if not any(matches):
            detail = f"its first line is {names[0][:80]!r}" if names else "it is empty"
            raise UserError(f"{path} lists no captioned image, such as {records[0].name!r}, one per line: {detail}")
        if unmatched := [name for name, candidates in zip(names, matches) if not candidates]:
            skip_report.notes.append(
                f"{len(unmatched):,} lines of {path} name no captioned image, such as {unmatched[0]!r}."
            )
        has_header = not matches[0] and not any(character.isdigit() or character == "." for character in names[0])
        skip_report.uncaptioned_splits |= dict.fromkeys(unmatched[has_header:], split)
        if collisions := describe_collisions(names, ([record.name for record in group] for group in matches)):
            skip_report.notes.append(f"{len(collisions):,} images match several lines of {path}: {collisions[0]}.")
        for name, candidates in zip(names, matches):
            if len(candidates) > 1:
                raise UserError(f"{path} lists {name}, which could be {candidates[0].name} or {candidates[1].name}")
            if candidates:
                candidates[0].assign_split(split)
    has_train_list = any(parse_split_name(split_name) == "train" for split_name, _ in split_lists)
    return drop_unassigned_records(records, skip_report) if has_train_list else records


def drop_unassigned_records(records: list[ImageRecord], skip_report: SkipReport) -> list[ImageRecord]:
    """Return the `records` that have a split, or all of them if none has."""
    assigned_records = [record for record in records if record.split]
    if assigned_records and (names := [record.name for record in records if not record.split]):
        skip_report.notes.append(f"Skipped {len(names):,} images that are in no split, such as {names[0]}.")
    return assigned_records or records


def group_by_digest(records: Sequence[ImageRecord]) -> dict[str, list[ImageRecord]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.digest].append(record)
    return groups


def assign_splits(
    records: list[ImageRecord],
    retained_records: Sequence[ImageRecord],
    input_splits: set[str],
    find_stored_split: Callable[[ImageRecord], str | None],
    skip_report: SkipReport,
) -> None:
    """Set the split of each of `records`: from the input, else from the stored corpus, else from its content hash.

    `input_splits` are the splits that the input defines. `retained_records` are the other images of the corpus.
    """
    is_complete = not retained_records  # the input describes the whole corpus, so its splits have no other members
    hashed_splits = ["val"] if input_splits else ["val", "test"]
    if "val" in input_splits or (input_splits and any(record.split == "val" for record in retained_records)):
        hashed_splits = []
    stored_digests = set()
    for record in records:
        if stored_split := find_stored_split(record):
            stored_digests.add(record.digest)
            was_held_out = record.split == "train" and stored_split == "val" and "val" in hashed_splits
            if was_held_out or not (record.split or (is_complete and stored_split in input_splits)):
                record.split = stored_split
        record.split = record.split or "train"

    candidates = [
        group
        for digest, group in group_by_digest(records).items()
        if digest not in stored_digests and all(record.split == "train" for record in group)
    ]
    sizes = Counter(split for _, split in {(record.digest, record.split) for record in (*records, *retained_records)})
    if {"train", "test"} == input_splits and not sizes["val"] and sizes["train"] < MIN_IMAGES_FOR_TEST:
        skip_report.notes.append(f"The {sizes['train']} training images are too few to hold any out for validation.")
    elif moved_counts := assign_splits_by_hash(candidates, hashed_splits, sizes):
        counts = " and ".join(f"{count:,} {split}" for split, count in moved_counts.items())
        skip_report.notes.append(f"The input has no validation split, so {counts} images were chosen by content hash.")


def assign_splits_by_hash(groups: list[list[ImageRecord]], splits: list[str], sizes: Counter) -> dict[str, int]:
    """Move `groups` of identical training images to `splits`, and return the image count that each split received.

    A group's content hash is a number in [0, 1), of which each split has an interval. Other images matter only where a
    split would be too small or too large. `sizes` counts the distinct images of each split, `groups` included.
    """
    queue = sorted(((hash_to_unit_interval(group[0].digest), group) for group in groups), key=lambda pair: pair[0])
    total = sizes["train"] + sum(sizes[split] for split in splits)
    moved_counts = {}
    for index, split in enumerate(splits if total >= MIN_IMAGES_FOR_TEST else splits[:1]):
        queue = [pair for pair in queue if pair[0] >= index * HELD_OUT_FRACTION]
        size = sizes[split] + sum(value < (index + 1) * HELD_OUT_FRACTION for value, _ in queue)
        group_count = max(0, min(max(size, MIN_HELD_OUT), MAX_HELD_OUT, total // 3) - sizes[split])
        moved_records, queue = [record for _, group in queue[:group_count] for record in group], queue[group_count:]
        for record in moved_records:
            record.split = split
        if moved_records:
            moved_counts[split] = len(moved_records)
    return moved_counts


def hash_to_unit_interval(digest: str) -> float:
    return int.from_bytes(hashlib.sha256(digest.encode()).digest()[:6]) / 2**48


def check_splits(records: Sequence[ImageRecord], skip_report: SkipReport) -> None:
    """Report identical images in different splits, and raise UserError if training or validation is impossible."""
    if leaks := [group for group in group_by_digest(records).values() if len({record.split for record in group}) > 1]:
        example = " and ".join(f"{record.name} ({record.split})" for record in leaks[0][:3])
        skip_report.notes.append(f"{len(leaks):,} images have identical copies in another split, such as {example}.")
    train_count, val_count = (sum(record.split == split for record in records) for split in ("train", "val"))
    if train_count < 2 or (val_count < 1 and (train_count == len(records) or train_count >= MIN_IMAGES_FOR_TEST)):
        raise UserError(
            f"a corpus needs at least 2 training images and 1 held-out image; the input has {train_count} and "
            f"{val_count}. Add images, or assign them with --split."
        )
