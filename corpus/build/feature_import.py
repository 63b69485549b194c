"""Matching the records of a feature file to captioned images, and adding them to the feature store."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from ...errors import UserError
from ..feature_files import FeatureRecord
from ..feature_store import FeatureStore
from ..readers.name_index import index_records
from ..readers.records import ImageRecord, SkipReport
from .progress import track_progress


def import_features(
    images: list[ImageRecord], records: Iterable[FeatureRecord], feature_store: FeatureStore, skip_report: SkipReport
) -> None:
    """Set the `row` of each of `images` that has usable features. Unmatched `records` are not decoded."""
    # Whether the feature file uses ids or file names is known only at its end, so both are tracked.
    name_indexes = index_records(images)
    outcomes: list[dict[int, int | str]] = [{}, {}]  # by image index: its row, or an error message
    matched_ids: list[dict[int, str]] = [{}, {}]  # by image index: the id of the first matching record
    first_id = None
    with track_progress("Importing features", len(images)) as progress_bar:
        for record in records:
            first_id = first_id or record.id[:60]
            matches = [name_index.find_matches(record.id) for name_index in name_indexes]
            if not any(matches):
                continue
            outcome = store_record(record, feature_store, skip_report)
            for image_indices, outcome_by_image, id_by_image in zip(matches, outcomes, matched_ids):
                for index in image_indices:
                    if len(image_indices) > 1 or id_by_image.setdefault(index, record.id) != record.id:
                        outcome_by_image[index] = f"more than one image matches the name {record.id} in the features"
                    elif not isinstance(outcome_by_image.get(index), int):  # the official shards repeat some rows
                        outcome_by_image[index] = outcome
            progress_bar.update()

    by_id, by_name = outcomes
    if len(by_id) == len(by_name) and by_id != by_name:
        skip_report.notes.append("The features match both the image ids and the file names. The ids were used.")
    outcome_by_image, skip_count = max(outcomes, key=len), 0
    for index, image in enumerate(images):
        if isinstance(outcome := outcome_by_image.get(index, "it has no features"), int):
            image.row = outcome
        else:
            skip_report.add_skip(image.id, outcome)
            skip_count += 1
    detail = f"The first feature id is {first_id!r}." if first_id else "No feature rows were found."
    advice = f"{detail} Check that --features is complete, undamaged and for these images."
    skip_report.check_skip_count(skip_count, len(images), "captioned images have no usable features", advice)


def store_record(record: FeatureRecord, feature_store: FeatureStore, skip_report: SkipReport) -> int | str:
    """Return the row of `record`, or an error message. Equal features and boxes are stored once.

    A stored record is decoded again only if the size or modification time of its files has changed.
    """
    key = " ".join([record.id, *map(compute_file_signature, filter(None, (record.file, record.box_file)))])
    if key in feature_store.row_by_key:
        return feature_store.row_by_key[key]
    try:
        features = record.load_features()
    except UserError as error:
        return str(error)
    feature_dim, rows = features.pooled.shape[1], feature_store.rows
    if rows and feature_dim != rows[0].feature_dim:
        return f"its feature dimension is {feature_dim}; that of {feature_store.directory} is {rows[0].feature_dim}"
    if not rows and features.counts > 1 and (features.boxes == features.boxes[0, 0]).all():
        skip_report.notes.append("These features have no boxes, so GLRA's neighbouring regions will be arbitrary.")
    digest = hashlib.sha256(features.regions.numpy().data).hexdigest()[:32]
    if (row := feature_store.find_row(digest, "regions", features.boxes.numpy())) is not None:
        return row
    feature_store.append_row(key, digest, {"regions": features})
    return feature_store.row_by_key[key]


def compute_file_signature(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:  # reported by `FeatureRecord.load_features`
        return path.name
    return f"{path.name} {status.st_size} {status.st_mtime_ns}"
