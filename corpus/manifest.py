"""`corpus.json`: the current version of a corpus's tables, and the earlier versions that runs may still use."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UserError
from ..files import replace_atomically
from ..formats import Header, StoredFormat
from .feature_store import ROW_LOG, FeatureRow

MANIFEST, FEATURES, TABLES = "corpus.json", "features", "tables"
SPLIT_NAMES = ("train", "val", "test")


def _migrate_format1(header: Header) -> Header:
    """Convert a format-1 `header`, which describes one version with its files directly in `tables/`."""
    paths = {"directory": TABLES, "images_file": "images.json"}
    return header | paths | {"format1_fingerprint": header["fingerprint"], "earlier_versions": []}


CORPUS_FORMAT = StoredFormat("corpus", (_migrate_format1,))


class DamagedCorpusError(UserError):
    """A file of a corpus is missing, truncated or malformed."""


@contextmanager
def report_damage(path: Path) -> Iterator[Path]:
    """Convert an error in reading `path` to a UserError that names it."""
    try:
        yield path
    except PermissionError as error:
        raise UserError(f"Could not read {path}: {error.strerror}.") from error
    except (OSError, ValueError, KeyError, TypeError, IndexError, EOFError) as error:
        raise DamagedCorpusError(
            f"{path} is damaged ({error}). Restore it, or run the same `duelcap prepare` command again."
        ) from error


@dataclass(frozen=True)
class CorpusVersion:
    """One immutable set of tables. Methods take the corpus's directory as `root`."""

    fingerprint: str
    format1_fingerprint: str  # the fingerprint that format-1 runs recorded for this content
    tokenizer: str
    encoder: dict[str, Any] | None
    origin: str
    width: int  # the feature dimension
    views: list[str]
    tables: list[str]
    directory: str  # relative to the corpus
    images_file: str  # in `directory`: ids, image paths and caption texts
    missing_images: dict[str, str] = field(default_factory=dict)  # skipped by `prepare`: name to assigned split
    features_lost: bool = False  # its rows were truncated from a damaged feature file, so their indices are invalid

    def load_table(self, root: Path, name: str) -> np.ndarray:
        with report_damage(root / self.directory / f"{name}.npy") as path:
            return np.asarray(np.load(path, "r"))

    def load_splits(self, root: Path) -> dict[str, np.ndarray]:
        names = [name for name in SPLIT_NAMES if f"split.{name}" in self.tables]
        return {name: np.array(self.load_table(root, f"split.{name}")) for name in names}

    def read_images(self, root: Path) -> list[dict[str, Any]]:
        with report_damage(root / self.directory / self.images_file) as path:
            return json.loads(path.read_bytes())

    def read_digests(self, root: Path) -> list[str]:
        """Return each image's content digest. Format 1 has them only in the feature store's row log."""
        if "digests" in self.tables:
            return self.load_table(root, "digests").astype(str).tolist()
        if self.features_lost:
            return [""] * len(self.load_table(root, "rows"))
        with report_damage(root / FEATURES / ROW_LOG) as path:
            lines = path.read_bytes().splitlines()
            return [FeatureRow(*json.loads(lines[row])).digest for row in self.load_table(root, "rows")]


def read_versions(root: Path) -> list[CorpusVersion]:
    """Return the versions of the corpus in `root`, newest first, or none if it has no manifest."""
    path = root / MANIFEST
    if not path.exists():
        return []
    try:
        header = CORPUS_FORMAT.migrate_header(json.loads(path.read_bytes()), path)
        del header["format"]
        earlier_versions = header.pop("earlier_versions")
        return [CorpusVersion(**fields) for fields in (header, *earlier_versions)]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged or is not a corpus manifest ({error}). "
            "Restore it, or move it and run `duelcap prepare` again."
        ) from error


def write_versions(root: Path, versions: list[CorpusVersion]) -> None:
    current_version, *earlier_versions = map(asdict, versions)
    header = {"format": CORPUS_FORMAT.version, **current_version, "earlier_versions": earlier_versions}
    with replace_atomically(root / MANIFEST) as path:
        path.write_text(json.dumps(header, indent=2))
