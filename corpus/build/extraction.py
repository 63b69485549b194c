"""Encoding a dataset's images into the feature store, while worker threads decode the next images."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch

from ...allocator import configure_allocator
from ...errors import UserError
from ..feature_store import FeatureStore
from ..manifest import DamagedCorpusError, read_versions
from ..readers.records import ImageRecord, SkipReport
from ..vision.encoder_specs import EncoderSpec, uses_format1_preprocessing
from ..vision.encoder_verification import verify_stored_features
from ..vision.encoders import Encoder, load_encoder
from ..vision.image_io import hash_image, open_image
from .history import read_stored_records
from .progress import track_progress


def prefetch_results[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int
) -> Iterator[tuple[Item, Future[Result]]]:
    """Yield (item, future) in order, with at most `buffer_size` further items submitted to a thread pool.

    Executor.map(buffersize=) requires Python 3.14, and stops at the first exception.
    """
    pending: deque[tuple[Item, Future[Result]]] = deque()
    with ThreadPoolExecutor(min(16, torch.get_num_threads())) as executor:
        for item in items:
            pending.append((item, executor.submit(function, item)))
            if len(pending) > buffer_size:
                yield pending.popleft()
        yield from pending


def extract_features(
    records: Sequence[ImageRecord], spec: EncoderSpec, store: FeatureStore, report: SkipReport
) -> None:
    """Append the features of new images to `store`, and set the `row` of each readable record.

    Images are keyed by content hash, so a moved image is not encoded again and an edited image is.
    """
    initial_skip_count = len(report.skipped)

    def skip_record(record: ImageRecord, reason: str) -> None:
        report.add_skip(record.name, reason)
        advice = "Check for failed downloads or Git LFS pointers. The features encoded so far are kept."
        report.check_skip_count(len(report.skipped) - initial_skip_count, len(records), "images cannot be read", advice)

    duplicates: dict[str, list[ImageRecord]] = defaultdict(list)
    new_paths: dict[str, Path] = {}
    inputs = [(record, record.image_path) for record in records if record.image_path]
    digests = prefetch_results(lambda pair: hash_image(pair[1]), inputs, 64)
    for (record, path), future in track_progress("Hashing images", len(inputs), digests):
        try:
            key = future.result()
        except OSError as error:
            skip_record(record, f"cannot read {path}: {error.strerror}")
            continue
        duplicates[key].append(record)
        if key not in store.row_by_key:
            new_paths[key] = path
    # Verify the encoder before recording its hash for format-1 features, even if there are no new images.
    must_verify = uses_format1_preprocessing(spec) and bool(store.rows)
    if new_paths or (must_verify and spec.keys() & {"sha256", "detector_sha256"}):
        configure_allocator()
        encoder = load_encoder(spec, ("grid", "regions") if "detector" in spec else ("grid",))
        if must_verify:
            stored_paths = (group[0].image_path for key, group in duplicates.items() if key not in new_paths)
            paths = filter(None, chain(stored_paths, list_corpus_images(store.directory.parent)))
            name = " with ".join(filter(None, (spec["name"], spec.get("detector"))))
            verify_stored_features(encoder, store, paths, name)
            report.notes += encoder.list_format1_defects()
        for key, reason in encode_images(store, new_paths, encoder, spec["name"]) if new_paths else ():
            for record in duplicates[key]:
                skip_record(record, reason)
    for key, group in duplicates.items():
        for record in group:
            record.row = store.row_by_key.get(key, -1)


def list_corpus_images(corpus_directory: Path) -> Iterator[Path | None]:
    """Yield the image paths of the current version of the corpus, if it has one."""
    with suppress(DamagedCorpusError):
        for version in read_versions(corpus_directory)[:1]:
            yield from (record.image_path for record in read_stored_records(corpus_directory, version))


def encode_images(
    store: FeatureStore, paths: dict[str, Path], encoder: Encoder, encoder_name: str
) -> Iterator[tuple[str, str]]:
    """Append the features of `paths` to `store`. Yield (key, reason) for each unreadable image."""
    resized = prefetch_results(lambda key: encoder.resize_image(open_image(paths[key])), paths, 3 * encoder.batch_size)
    batch = {}
    for processed_count, (key, future) in enumerate(track_progress("Encoding", len(paths), resized), 1):
        try:
            batch[key] = future.result()
        except UserError as error:
            yield key, str(error)
        if batch and (len(batch) == encoder.batch_size or processed_count == len(paths)):
            views = encoder.encode_batch(list(batch.values()))
            if not all(view.regions.isfinite().all() and view.pooled.isfinite().all() for view in views.values()):
                raise UserError(f"{encoder_name} outputs non-finite float16 values. Use another --encoder.")
            for image_index, digest in enumerate(batch):
                store.append_row(digest, digest, views, image_index)
            batch = {}
