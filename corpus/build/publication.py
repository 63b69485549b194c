"""Adding a version to a corpus. Its files are written first, and the manifest is replaced last."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ...files import STAGING_SUFFIX, replace_atomically
from ..feature_store import FeatureStore, report_write_error
from ..manifest import MANIFEST, SPLIT_NAMES, TABLES, CorpusVersion, DamagedCorpusError, read_versions, write_versions
from ..readers.records import ImageRecord
from ..store import Corpus
from ..vision.encoder_specs import get_encoder_identity
from .tables import build_feature_tables, build_text_tables

STAGING_DIRECTORY = f".version{STAGING_SUFFIX}"


def publish_version(
    root: Path,
    records: Sequence[ImageRecord],
    feature_store: FeatureStore,
    encoder: dict[str, Any] | None,
    origin: str,
    missing_images: dict[str, str],
) -> dict[str, Any]:
    """Make `records` the current version of the corpus in `root`, and return its fingerprint and text counts.

    An intact version with the same content is reused.
    """
    # Sort by content, so that the corpus is independent of the caption file's format and order.
    records = sorted(records, key=lambda record: (record.digest, record.texts))
    splits = {name: np.flatnonzero([record.split == name for record in records]) for name in SPLIT_NAMES}
    rows = np.array([record.row for record in records])
    vocabulary, tables = build_text_tables(records, splits["train"])
    images = [
        {"id": record.id, "picture": to_stored_path(record.image_path, root), "texts": record.texts}
        for record in records
    ]

    def hash_details(images: list[dict[str, Any]], rows: np.ndarray) -> str:
        """Hash what the format-1 fingerprint omits: the captions' spelling, and the boxes of imported features."""
        return hash_content([[image["texts"] for image in images], None if encoder else feature_store.hash_boxes(rows)])

    format1_fingerprint = hash_content(
        [get_encoder_identity(encoder), vocabulary.to_json(), [(record.digest, record.split) for record in records]],
        tables["tokens"].tobytes() + tables["image_offsets"].tobytes(),
    )
    details_hash = hash_details(images, rows)
    fingerprint = hash_content([format1_fingerprint, details_hash])

    def has_same_content(version: CorpusVersion) -> bool:
        if version.fingerprint != format1_fingerprint:
            return version.fingerprint == fingerprint
        try:
            stored_rows = rows if version.features_lost else version.load_table(root, "rows")
            return hash_details(version.read_images(root), stored_rows) == details_hash
        except DamagedCorpusError:
            return True

    versions = read_versions(root)
    version = next(filter(has_same_content, versions), None)
    if version and is_intact(root, version):
        version = replace(version, encoder=encoder, origin=origin, images_file=write_images(root, version, images))
    else:
        fingerprint = version.fingerprint if version else fingerprint
        tables |= build_feature_tables(rows, splits["train"], feature_store)
        tables |= {f"split.{name}": ids for name, ids in splits.items() if len(ids)}
        tables["digests"] = np.array([record.digest for record in records], "S")
        layout = feature_store.rows[rows[0]]
        version = CorpusVersion(
            fingerprint=fingerprint,
            format1_fingerprint=format1_fingerprint,
            tokenizer=vocabulary.tokenizer.name,
            encoder=encoder,
            origin=origin,
            width=layout.feature_dim,
            views=list(layout.counts),
            tables=list(tables),
            directory=f"{TABLES}/{fingerprint}",
            images_file="images.json",
        )
        write_tables(root / version.directory, tables, {"vocabulary": vocabulary.to_json(), "images": images})
    updated_versions = [replace(version, missing_images=missing_images)]
    updated_versions += [other for other in versions if other.fingerprint != version.fingerprint]
    if updated_versions != versions:
        write_versions(root, updated_versions)
    caption_count = len(tables["caption_offsets"]) - 1
    return {
        "fingerprint": version.fingerprint,
        "captions": caption_count,
        "tokens": len(tables["tokens"]) - caption_count,
        "vocabulary": vocabulary.output_vocab_size,
        "words": len(vocabulary),
    }


def remove_staging_directories(root: Path) -> None:
    """Remove the temporary files of a killed `prepare`. The caller holds the corpus's lock."""
    for pattern in (f".{MANIFEST}", f"{TABLES}/.version", f"{TABLES}/**/.images-*.json"):
        for directory in list(root.glob(pattern + STAGING_SUFFIX)):
            shutil.rmtree(directory, ignore_errors=True)


def hash_content(value: Any, data: bytes = b"") -> str:
    return hashlib.sha256(json.dumps(value).encode() + data).hexdigest()[:16]


def to_stored_path(image_path: Path | None, root: Path) -> str | None:
    """Return `image_path`, relative to `root` if it is inside it, so that the corpus can be moved."""
    return str(image_path.relative_to(root) if image_path.is_relative_to(root) else image_path) if image_path else None


def is_intact(root: Path, version: CorpusVersion) -> bool:
    try:
        Corpus(root, version.fingerprint).get_image_id(0)
    except DamagedCorpusError:
        return False
    return True


def write_images(root: Path, version: CorpusVersion, images: list[dict[str, Any]]) -> str:
    """Return the name of a file of `version` that contains `images`. Only new ids or image paths add a file."""
    if version.read_images(root) == images:
        return version.images_file
    name = f"images-{hash_content(images)}.json"
    with replace_atomically(root / version.directory / name) as path:
        path.write_text(json.dumps(images))
    return name


def write_tables(directory: Path, tables: dict[str, np.ndarray], documents: dict[str, Any]) -> None:
    """Write all files to a staging directory, then move them. `directory` exists only if it is being repaired."""
    staging_directory = directory.with_name(STAGING_DIRECTORY)

    @contextmanager
    def create_file(name: str) -> Iterator[BinaryIO]:
        with report_write_error(directory / name), (staging_directory / name).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    try:
        with report_write_error(directory):
            staging_directory.mkdir(parents=True, exist_ok=True)
            for name, table in tables.items():
                with create_file(f"{name}.npy") as file:
                    np.save(file, table)
            for name, document in documents.items():
                with create_file(f"{name}.json") as file:
                    file.write(json.dumps(document).encode())
            directory.mkdir(exist_ok=True)
            for path in list(staging_directory.iterdir()):
                path.replace(directory / path.name)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
