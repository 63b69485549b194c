"""The `prepare` pipeline: read captions, store features, assign splits and publish a corpus version."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...errors import UserError
from ..feature_store import FeatureStore, read_source, report_write_error
from ..manifest import FEATURES, MANIFEST, SPLIT_NAMES, TABLES, DamagedCorpusError, read_versions, write_versions
from ..readers.captions import read_captions
from ..readers.columns import ReaderOptions
from ..readers.records import ImageRecord, SkipReport
from ..store import Corpus
from ..vision.encoder_specs import get_encoder_identity, resolve_encoder_spec
from .extraction import extract_features
from .history import CorpusHistory
from .image_lookup import locate_images
from .publication import publish_version, remove_staging_directories
from .splits import apply_split_lists, assign_splits, check_splits, drop_unassigned_records

LOCK_FILE = ".lock"


def prepare_corpus(
    captions: Path,
    output_directory: Path,
    source: Path,
    encoder: dict[str, Any] | None,
    *,
    split_lists: Sequence[tuple[str, Path]] = (),
    reader_options: ReaderOptions = ReaderOptions(),  # noqa: B008 (immutable)
    allow_missing: bool = False,
    append: bool = False,
    remove_missing: bool = False,
) -> dict[str, Any]:
    """Build a corpus and return its summary. `source` contains images or, if `encoder` is None, features.

    Stored images that the input lacks are retained with `append`, removed with `remove_missing`, or else an error.
    """
    root, source, skip_report = output_directory.resolve(), source.resolve(), SkipReport(allow_missing)
    records = read_captions(captions, reader_options, skip_report)
    if split_lists:
        records = apply_split_lists(records, split_lists, reader_options.encoding, skip_report)
    else:
        records = drop_unassigned_records(records, skip_report)
    input_records = records
    if encoder:
        caption_directory = captions.resolve() if captions.is_dir() else captions.resolve().parent
        records = locate_images(records, source, caption_directory, skip_report)
    else:
        from ..feature_files import find_records  # deferred: only feature files need h5py and pybase64
        from .feature_import import import_features

        feature_records = find_records(source)
    skip_report.check_splits(input_records)  # fail before feature extraction, which is slow

    with lock_corpus(root):
        if append and read_versions(root):
            Corpus(root)  # raises if the images to retain are damaged
        feature_store, encoder = open_feature_store(root, encoder)
        history = CorpusHistory(root, read_versions(root), skip_report.notes)
        with feature_store:
            if encoder:
                extract_features(records, encoder, feature_store, skip_report)
            else:
                import_features(records, feature_records, feature_store, skip_report)
        missing_images = skip_report.check_splits(input_records)
        input_splits = {record.split for record in input_records if record.split} | {*missing_images.values()}
        rows = feature_store.rows
        records = [replace(record, digest=rows[record.row].digest) for record in records if record.row >= 0]
        retained_records: list[ImageRecord] = []
        if append:
            retained_records = history.merge_records(records)
            missing_images |= history.select_missing_images(records)
        elif not remove_missing:
            history.check_removals(records, skip_report)
        assign_splits(records, retained_records, input_splits, history.find_split, skip_report)
        records += retained_records
        check_splits(records, skip_report)
        origin = encoder["name"] if encoder else source.name
        counts = publish_version(root, records, feature_store, encoder, origin, missing_images)
    split_sizes = Counter(record.split for record in records)
    return {
        "images": {split: split_sizes[split] for split in SPLIT_NAMES if split_sizes[split]},
        **history.summarize_changes(records),
        **counts,
        "missing": dict(Counter(missing_images.values())),
        "skipped": skip_report.skipped,
        "notes": skip_report.notes,
    }


def open_feature_store(root: Path, encoder: dict[str, Any] | None) -> tuple[FeatureStore, dict[str, Any] | None]:
    """Return the feature store of `root`, which must come from `encoder`, and the resolved spec of `encoder`.

    Entering the store's context discards the rows of truncated files, so versions that use such rows are marked first.
    """
    feature_store, versions = FeatureStore(root / FEATURES), read_versions(root)
    stored_source = feature_store.source if feature_store.rows else None
    if not stored_source and versions:
        stored_source = {"encoder": versions[0].encoder}
    if encoder:
        encoder = resolve_encoder_spec(encoder, stored_source and stored_source["encoder"])
    if stored_source and get_encoder_identity(stored_source["encoder"]) != get_encoder_identity(encoder):
        stored, requested = (spec or "a feature file" for spec in (stored_source["encoder"], encoder))
        raise UserError(f"{root} contains features from {stored}, not from {requested}. Choose another --out.")
    feature_store.write_source(stored_source or {"encoder": encoder})

    marked_versions = []
    for version in versions:
        with suppress(DamagedCorpusError):  # a version without its `rows` table cannot be opened
            if version.load_table(root, "rows").max() >= len(feature_store.rows):
                version = replace(version, features_lost=True)
        marked_versions.append(version)
    if marked_versions != versions:
        write_versions(root, marked_versions)
    return feature_store, encoder


@contextmanager
def lock_corpus(root: Path) -> Iterator[None]:
    """Exclude other `prepare` processes from `root`, and remove the temporary files of killed ones."""
    check_ownership(root)
    with report_write_error(root):
        root.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(root / LOCK_FILE, timeout=0).acquire()
        except Timeout:
            raise UserError(f"another `prepare` process is writing {root}") from None
    with lock:
        remove_staging_directories(root)
        yield


def check_ownership(root: Path) -> None:
    """Raise UserError if `root` is not a complete or partial corpus, but contains a path that `prepare` would write."""
    with suppress(UserError):
        if read_source(root / FEATURES) or read_versions(root):
            return
    features, lock = root / FEATURES, root / LOCK_FILE
    is_occupied = {
        FEATURES: features.is_file() or any(features.glob("[!.]*")),
        TABLES: (root / TABLES).exists(),
        MANIFEST: (root / MANIFEST).exists(),
        LOCK_FILE: lock.is_file() and lock.stat().st_size > 0,
    }
    if name := next(filter(is_occupied.get, is_occupied), None):
        raise UserError(f"{root} is not a corpus but contains {name!r}, which would be lost. Choose another --out.")
