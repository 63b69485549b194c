"""Streaming readers for region features: bottom-up TSV, ImageCaptioning.pytorch's .npz and Meshed-Memory's HDF5."""

import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pybase64
import torch

from ..errors import UserError
from .features import Features, compute_grid_boxes
from .file_listing import walk_files

MAX_REGIONS = 1024
MAX_ROW_BYTES = 2**26
SHARD_NAME = re.compile(r".*\.tsv(\.\d+)?", re.IGNORECASE)
ROW_START = re.compile(rb'(?P<id>[^\t]{1,1024}?)(?P<separator>[\t,;])[" ]*[\d.]+[" ]*(?P=separator)')


class FeatureRecord(NamedTuple):
    """One image's features, not yet decoded. `decode` is valid only until the iterator advances."""

    id: str
    file: Path
    decode: Callable[[], Features]
    box_file: Path | None = None  # set if the boxes are not in `file`

    def load_features(self) -> Features:
        try:
            return self.decode()
        except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"its features in {self.file.name} are unusable: {error}") from error


def read_features(path: Path) -> Iterator[tuple[str, Features]]:
    """Yield the id and the features (batch size 1) of each image in `path`."""
    record = None
    for record in find_records(path):
        try:
            yield record.id, record.load_features()
        except UserError as error:
            raise UserError(f"image {record.id}: {error}") from error
    if record is None:
        raise UserError(f"{path} contains no feature rows")


def find_records(path: Path) -> Iterator[FeatureRecord]:
    """Return the records in `path`: a file, a directory, or the prefix of `<name>_att` or `<name>.tsv.0`."""
    if path.is_file():
        files = [path]
    elif path.is_dir():
        files = list(walk_files(path))
    else:
        files = [*walk_files(path.with_name(f"{path.name}_att"))] or sorted(
            file for file in path.parent.glob("*.*") if file.stem == path.name and SHARD_NAME.fullmatch(file.name)
        )
    if not files and not path.exists():
        raise UserError(f"{path} does not exist")
    npz_files = [file for file in files if file.suffix.lower() == ".npz"]
    hdf5_files = [file for file in files if file.suffix.lower() in (".h5", ".hdf5")]
    tsv_files = [file for file in files if SHARD_NAME.fullmatch(file.name)]
    if path.is_file() and h5py.is_hdf5(path):
        hdf5_files = files
    elif path.is_file() and not (npz_files or hdf5_files):
        tsv_files = files
    sources = [*{file.parent: file for file in npz_files}.values(), *hdf5_files, *tsv_files[:1]]
    if not sources:
        raise UserError(f"{path} contains no features: no .tsv, .npz or .hdf5 files")
    if len(sources) > 1:
        raise UserError(f"{path} contains several feature sets, such as {sources[0]} and {sources[1]}. Specify one.")
    if npz_files:
        return map(build_npz_record, npz_files)
    return read_hdf5(hdf5_files[0]) if hdf5_files else chain.from_iterable(map(read_tsv, tsv_files))


def read_tsv(path: Path) -> Iterator[FeatureRecord]:
    with path.open("rb", buffering=2**22) as file:
        while line := file.readline(MAX_ROW_BYTES):
            if len(line) == MAX_ROW_BYTES:
                raise UserError(f"{path} has a line that exceeds the limit of 64 MiB for a bottom-up feature row.")
            if start := ROW_START.match(line):  # any other line is a title, a header or an empty line
                name = start["id"].decode("utf-8-sig", "replace").strip(' "')
                yield FeatureRecord(name, path, partial(decode_tsv_row, line, start["separator"]))


def decode_tsv_row(line: bytes, separator: bytes) -> Features:
    cells = [cell.strip(b'" ') for cell in line.rstrip(b"\r\n " + separator).split(separator)]
    if len(cells) not in (6, 10):
        raise ValueError(f"the row has {len(cells)} columns, not 6 or 10")
    width, height = map(float, cells[1:3] if len(cells) == 6 else cells[2:0:-1])
    region_count = int(cells[-3])
    # Python 3 ports of the extractor wrap the base64 text in b'...'.
    boxes, regions = (
        np.frombuffer(pybase64.b64decode(cell.removeprefix(b"b'").rstrip(b"'"), validate=True), "<f4")
        for cell in cells[-2:]
    )
    if region_count < 1 or len(boxes) != 4 * region_count or len(regions) % region_count:
        raise ValueError(f"{len(boxes)} coordinates and {len(regions)} values do not form {region_count} regions")
    return build_features(regions.reshape(region_count, -1), boxes.reshape(region_count, 4), (width, height))


def build_npz_record(path: Path) -> FeatureRecord:
    box_directory = path.parent.with_name(f"{path.parent.name.removesuffix('_att')}_box")
    box_file = box_directory / f"{path.stem}.npy" if box_directory.is_dir() else None
    return FeatureRecord(path.stem, path, partial(decode_npz, path, box_file), box_file)


def decode_npz(path: Path, box_file: Path | None) -> Features:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        if "feat" not in archive and "z" not in archive:
            raise ValueError("the archive has no array named 'feat' or 'z'")
        regions = archive["feat" if "feat" in archive else "z"]
    return build_features(regions, np.load(box_file) if box_file else None)


def read_hdf5(path: Path) -> Iterator[FeatureRecord]:
    def decode_datasets(name: str) -> Features:
        boxes = hdf5_file.get(f"{name}_boxes")
        return build_features(np.asarray(hdf5_file[f"{name}_features"]), None if boxes is None else np.asarray(boxes))

    try:
        hdf5_file = h5py.File(path, "r")
    except OSError as error:
        raise UserError(f"cannot read {path} as HDF5: {error}") from error
    with hdf5_file:
        names = [key.removesuffix("_features") for key in hdf5_file if key.endswith("_features")]
        if not names:
            raise UserError(f"{path} has no datasets named <id>_features")
        yield from (FeatureRecord(name, path, partial(decode_datasets, name)) for name in names)


def build_features(regions: np.ndarray, boxes: np.ndarray | None, image_size: tuple[float, ...] = ()) -> Features:
    """Validate and convert `regions`, [N, D] or a square map [H, H, D], and `boxes` in pixels.

    `image_size` defaults to the extent of `boxes`, and each box to the whole image.
    """
    if regions.ndim == 3 and regions.shape[0] == regions.shape[1] and boxes is None:
        regions, boxes = regions.reshape(-1, regions.shape[2]), compute_grid_boxes(len(regions)).numpy()
    if regions.ndim != 2 or not regions.size or len(regions) > MAX_REGIONS:
        raise ValueError(f"the shape is {regions.shape}; expected [N, D] with 1 to {MAX_REGIONS} regions")
    if boxes is None:
        boxes = np.tile([0.0, 0.0, 1.0, 1.0], (len(regions), 1))
    if boxes.shape != (len(regions), 4):
        raise ValueError(f"the boxes have shape {boxes.shape}; expected ({len(regions)}, 4)")
    values = torch.from_numpy(regions.astype(np.float32)).half()
    pooled = values.mean(0, dtype=torch.float32)
    if not (np.isfinite(pooled.numpy()).all() and np.isfinite(boxes).all()):
        raise ValueError("some values are NaN, infinite or outside the range of 16-bit floats")
    extent = np.array(image_size) if image_size else np.maximum(boxes[:, 2:].max(0), 1)
    if not (extent > 0).all():
        raise ValueError(f"the image size {image_size} is not positive")
    normalized_boxes = torch.from_numpy((boxes / np.tile(extent, 2)).clip(0, 1).astype(np.float32))
    return Features(pooled.half()[None], values[None], torch.tensor([len(values)]), normalized_boxes[None])
