"""The image features of a corpus: append-only arrays, and a log of their rows.

The store is independent of captions and splits, so an interrupted `prepare` resumes, corrected captions need no
second encoder pass, and the memory maps of a running process stay valid.
"""

import hashlib
import json
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from ..errors import UserError
from ..files import replace_atomically
from ..metrics.ngrams import expand_ranges
from .features import Features

# Rows between two calls of fsync, which bounds the loss on a power failure.
COMMIT_INTERVAL = 256
ROW_LOG, SOURCE_FILE = "rows.jsonl", "source.json"
BOX_BYTES = 4 * 4


class FeatureRow(NamedTuple):
    """The log entry of one image."""

    key: str  # an image file's digest, or the id in a feature file
    digest: str  # of the source image or imported regions; part of the corpus fingerprint
    feature_dim: int
    counts: dict[str, int]  # region count by view


def map_file(path: Path, dtype: type, column_count: int) -> np.ndarray:
    row_count = path.stat().st_size // (np.dtype(dtype).itemsize * column_count)
    return np.asarray(np.memmap(path, dtype, "r", shape=(row_count, column_count)))


@contextmanager
def report_write_error(path: Path) -> Iterator[None]:
    """Convert an OSError, such as ENOSPC, to a UserError that names `path`."""
    try:
        yield
    except OSError as error:
        advice = "Fix the cause and run the same command again to resume."
        raise UserError(f"Could not write {path}: {error.strerror or error}. {advice}") from error


def read_source(directory: Path) -> dict[str, Any] | None:
    """Return the encoder record of the feature store in `directory`, or None if it is missing or malformed."""
    with suppress(OSError, ValueError):
        source = json.loads((directory / SOURCE_FILE).read_bytes())
        if isinstance(source, dict) and source.keys() == {"encoder"}:
            return source
    return None


class FeatureStore:
    """Appends to `pooled.f16`, `<view>.f16` and `<view>-boxes.f32`. Region 0 of a view is padding.

    `rows` are the logged rows that every file has in full. Entering the context truncates the files to them.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._log_path = directory / ROW_LOG
        self.source = read_source(directory)
        self.rows: list[FeatureRow] = []
        self.row_by_key: dict[str, int] = {}
        self.offsets: dict[str, list[int]] = defaultdict(lambda: [1])  # by view: each row's first region, and the end
        self._rows_by_digest: dict[str, list[int]] = defaultdict(list)
        self._files: dict[str, BinaryIO] = {}
        lines = self._log_path.read_bytes().split(b"\n")[:-1] if self._log_path.exists() else []
        logged_rows: list[FeatureRow] = []
        with suppress(ValueError, TypeError):  # the log is valid up to its first malformed line
            for line in lines:
                logged_rows.append(FeatureRow(*json.loads(line)))
        for row in logged_rows[: self._count_complete_rows(logged_rows)]:
            self._index_row(row)
        self._committed_count = len(self.rows)
        self._log_size = sum(len(line) + 1 for line in lines[: len(self.rows)])

    def __enter__(self) -> Self:
        with report_write_error(self._log_path), self._log_path.open("ab") as log:
            log.truncate(self._log_size)
        if self.rows:
            self._open_files(self.rows[0])
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._commit_rows()
        finally:
            for file in self._files.values():
                with suppress(OSError):  # `_commit_rows` has flushed it, or has reported why it could not
                    file.close()

    def write_source(self, source: dict[str, Any]) -> None:
        if source != self.source:
            with replace_atomically(self.directory / SOURCE_FILE) as path:
                path.write_text(json.dumps(source))
            self.source = source

    def append_row(self, key: str, digest: str, views: dict[str, Features], image_index: int = 0) -> None:
        """Append the image at `image_index` of the batches in `views`."""
        pooled = next(iter(views.values())).pooled[image_index]
        counts = {view: int(features.counts[image_index]) for view, features in views.items()}
        row = FeatureRow(key, digest, len(pooled), counts)
        if not self._files:
            self._open_files(row)
        tensors = {"pooled.f16": pooled}
        for view, count in counts.items():
            tensors[f"{view}.f16"] = views[view].regions[image_index, :count]
            tensors[f"{view}-boxes.f32"] = views[view].boxes[image_index, :count]
        for name, tensor in tensors.items():
            with report_write_error(self.directory / name):
                self._files[name].write(tensor.contiguous().numpy().data)
        self._index_row(row)
        if len(self.rows) - self._committed_count >= COMMIT_INTERVAL:
            self._commit_rows()

    def find_row(self, digest: str, view: str, boxes: np.ndarray) -> int | None:
        """Return the index of a row that has this `digest` and, in `view`, these fp32 `boxes`."""
        name = f"{view}-boxes.f32"
        for index in self._rows_by_digest.get(digest, ()):
            with report_write_error(self.directory / name):
                self._files[name].flush()
            start, end = (BOX_BYTES * offset for offset in self.offsets[view][index : index + 2])
            if os.pread(self._files[name].fileno(), end - start, start) == boxes.tobytes():
                return index
        return None

    def hash_boxes(self, rows: np.ndarray) -> str:
        """Hash the boxes of `rows` as 16-bit floats, to ignore the rounding differences between file formats."""
        digest = hashlib.sha256()
        for view, offsets in self.offsets.items():
            boxes = map_file(self.directory / f"{view}-boxes.f32", np.float32, 4)
            _, region_indices = expand_ranges(np.array(offsets)[rows], np.diff(offsets)[rows])
            digest.update(boxes[region_indices].astype(np.float16).data)
        return digest.hexdigest()

    def _index_row(self, row: FeatureRow) -> None:
        self.row_by_key[row.key] = len(self.rows)
        self._rows_by_digest[row.digest].append(len(self.rows))
        for view, count in row.counts.items():
            self.offsets[view].append(self.offsets[view][-1] + count)
        self.rows.append(row)

    def _count_complete_rows(self, rows: list[FeatureRow]) -> int:
        if not rows:
            return 0
        row_count = len(rows)
        for name, sizes in compute_file_sizes(rows, rows[0]).items():
            path = self.directory / name
            row_count = min(row_count, bisect_right(sizes, path.stat().st_size if path.exists() else 0) - 1)
        return max(row_count, 0)

    def _open_files(self, layout: FeatureRow) -> None:
        """Open each array file and truncate it to `self.rows`. An empty store gets a zeroed padding region."""
        for name, sizes in compute_file_sizes(self.rows, layout).items():
            with report_write_error(self.directory / name):
                file = self._files[name] = (self.directory / name).open("a+b")
                file.truncate(sizes[-1] if self.rows else 0)
                file.truncate(sizes[-1])

    def _commit_rows(self) -> None:
        for name, file in self._files.items():
            with report_write_error(self.directory / name):
                file.flush()
                os.fsync(file.fileno())
        new_rows, self._committed_count = self.rows[self._committed_count :], len(self.rows)
        with report_write_error(self._log_path), self._log_path.open("a") as log:
            log.writelines(json.dumps(row) + "\n" for row in new_rows)
            log.flush()
            os.fsync(log.fileno())


def compute_file_sizes(rows: list[FeatureRow], layout: FeatureRow) -> dict[str, list[int]]:
    """Return, for each file, its size in bytes with 0, 1, ... and all of `rows`."""
    vector_bytes = 2 * layout.feature_dim
    sizes = {"pooled.f16": [count * vector_bytes for count in range(len(rows) + 1)]}
    for view in layout.counts:
        region_counts = list(accumulate((row.counts[view] for row in rows), initial=1))
        sizes[f"{view}.f16"] = [count * vector_bytes for count in region_counts]
        sizes[f"{view}-boxes.f32"] = [count * BOX_BYTES for count in region_counts]
    return sizes
