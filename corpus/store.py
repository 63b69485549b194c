"""A prepared corpus, read through memory maps. Processes on one machine share its pages."""

import copy
import json
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import UserError
from ..metrics.cider import CiderD
from ..metrics.ngrams import expand_ranges
from .feature_store import map_file
from .features import Features, resolve_view
from .manifest import FEATURES, CorpusVersion, DamagedCorpusError, read_versions, report_damage
from .vocabulary import PAD, SPECIAL_TOKENS, Vocabulary


def pad_captions(tokens: np.ndarray, offsets: np.ndarray, caption_indices: np.ndarray, length: int) -> np.ndarray:
    """Return int64 [*caption_indices.shape, length] from the ragged `tokens`, truncated or padded with PAD."""
    positions = offsets[caption_indices][..., None] + np.arange(length)
    is_token = positions < offsets[caption_indices + 1][..., None]
    return np.where(is_token, tokens.take(positions, mode="clip"), PAD).astype(np.int64)


def select_version(path: Path, fingerprint: str | None) -> CorpusVersion:
    """Return the version of the corpus in `path` that has `fingerprint`, or the current one."""
    versions = read_versions(path)
    if not versions:
        advice = "Its preparation did not finish: run the same" if (path / FEATURES).is_dir() else "Create one with a"
        raise UserError(f"{path} is not a corpus. {advice} `duelcap prepare` command.")
    matches = [version for version in versions if fingerprint in (None, version.fingerprint)]
    matches += [version for version in versions if fingerprint == version.format1_fingerprint]
    if matches:
        return matches[0]
    available = ", ".join(version.fingerprint for version in versions)
    raise UserError(f"The corpus {path} has no version with fingerprint {fingerprint}. It has: {available}.")


class Corpus:
    """One version of a corpus. `image` and `ids` are image indices from 0; `get_image_id` returns the input's id.

    `fingerprint` selects a version that an earlier `prepare` wrote. The default is the current version.
    """

    def __init__(self, path: Path | str, fingerprint: str | None = None) -> None:
        self.path = Path(path).resolve()
        self._version = version = select_version(self.path, fingerprint)
        if version.features_lost:
            raise DamagedCorpusError(
                f"{self.path / FEATURES} was damaged and has lost features of version {version.fingerprint}. "
                "Run the `duelcap prepare` command of that version again."
            )
        self.fingerprint = fingerprint or version.fingerprint
        self.tokenizer, self.encoder = version.tokenizer, version.encoder
        self.origin, self.feature_dim, self.views = version.origin, version.width, tuple(version.views)
        # By split: the number of images that the input assigned to it and that `prepare` skipped.
        self.missing_counts = dict(Counter(version.missing_images.values()))
        with report_damage(self.path / version.directory / "vocabulary.json") as file:
            self.vocabulary = Vocabulary.from_json(json.loads(file.read_bytes()), version.tokenizer)
        with report_damage(self.path / version.directory / version.images_file) as file:
            self._images_json = np.memmap(file, np.uint8, "r")  # parsed on first use
            if self._images_json[-3:].tobytes() != b"]}]":
                raise ValueError("the JSON array is truncated")
        self._tables = {name: version.load_table(self.path, name) for name in version.tables}
        self.splits = version.load_splits(self.path)
        self.neighbours: np.ndarray = self._tables["neighbours"]
        self._pooled = self._map_features("pooled.f16", np.float16, self.feature_dim, self._tables["rows"].max() + 1)
        self._regions, self._boxes = {}, {}
        for view in self.views:
            row_count = (self._tables[f"starts.{view}"] + self._tables[f"counts.{view}"]).max()
            self._regions[view] = self._map_features(f"{view}.f16", np.float16, self.feature_dim, row_count)
            self._boxes[view] = self._map_features(f"{view}-boxes.f32", np.float32, 4, row_count)

    def _map_features(self, name: str, dtype: type, column_count: int, row_count: int) -> np.ndarray:
        with report_damage(self.path / FEATURES / name) as file:
            array = map_file(file, dtype, column_count)
            if len(array) < row_count:
                raise ValueError(f"it is truncated to {len(array):,} of {row_count:,} rows")
            return array

    @cached_property
    def _images(self) -> list[dict[str, Any]]:
        with report_damage(self.path / self._version.directory / self._version.images_file):
            return json.loads(self._images_json.tobytes())

    @cached_property
    def _digests(self) -> list[str]:
        return self._version.read_digests(self.path)

    @cached_property
    def cider(self) -> CiderD:
        """The scorer over untruncated references with END, with the training split's document frequencies."""
        tables = self._tables
        if arrays := {name.removeprefix("cider."): tables[name] for name in tables if name.startswith("cider.")}:
            return CiderD(arrays)
        return CiderD.build(tables["tokens"], tables["caption_offsets"], tables["image_offsets"], self.splits["train"])

    def with_vocabulary(self, vocabulary: Vocabulary) -> Self:
        """Return a copy, in memory, with the word ids of `vocabulary`, which has every word of this corpus."""
        words = self.vocabulary.words[len(SPECIAL_TOKENS) :]
        new_ids = np.array([*range(len(SPECIAL_TOKENS)), *(vocabulary.ids[word] for word in words)], np.int32)
        corpus = copy.copy(self)
        vars(corpus).pop("cider", None)
        corpus.vocabulary = vocabulary
        corpus._tables = {name: table for name, table in self._tables.items() if not name.startswith("cider.")}
        corpus._tables["tokens"] = new_ids[self._tables["tokens"]]
        return corpus

    def __len__(self) -> int:
        return len(self.neighbours)

    def get_image_id(self, image: int) -> str | int:
        return self._images[image]["id"]

    def picture(self, image: int) -> Path | None:
        name = self._images[image]["picture"]
        return name and self.path / name

    def texts(self, image: int) -> list[str]:
        return self._images[image]["texts"]

    def get_content_digests(self, ids: ArrayLike) -> list[str]:
        """Return digests of the image files or imported regions, which are equal across corpora."""
        return [self._digests[image] for image in np.asarray(ids)]

    def load_features(self, ids: ArrayLike, view: str) -> Features:
        """Return the features of `ids`, padded to their largest region count."""
        ids, view = np.asarray(ids), resolve_view(view, self.views)
        counts = self._tables[f"counts.{view}"][ids]
        positions = np.arange(counts.max(initial=0))
        region_indices = (self._tables[f"starts.{view}"][ids][:, None] + positions) * (positions < counts[:, None])
        return Features(
            self.pooled(ids),
            torch.from_numpy(self._regions[view].take(region_indices, axis=0)),
            torch.from_numpy(counts),
            torch.from_numpy(self._boxes[view].take(region_indices, axis=0)),
        )

    def pooled(self, ids: ArrayLike) -> Tensor:
        return torch.from_numpy(self._pooled.take(self._tables["rows"][np.asarray(ids)], axis=0))

    def load_statistics(self, view: str) -> tuple[Tensor, Tensor]:
        """Return the mean and nonzero standard deviation [D] of the training split's regions or "pooled" vectors."""
        name = view if view == "pooled" else resolve_view(view, self.views)
        mean, std = torch.tensor(self._tables[f"statistics.{name}"])
        return mean, std

    def load_references(
        self, ids: ArrayLike, length: int, limit: int | None = None, seed: int | None = None
    ) -> np.ndarray:
        """Return int64 [B, R, length]: word ids, END unless truncated, then PAD. An absent caption is all PAD.

        R is the largest caption count among `ids`, at most `limit`. An image with more captions gives its first
        `limit`, or with a `seed` a random sample that depends only on the seed and the image.
        """
        ids = np.asarray(ids)
        first_captions, counts = self._locate_captions(ids)
        positions = np.tile(np.arange(counts.max(initial=0))[:limit], (len(ids), 1))
        is_present = positions < counts[:, None]
        if seed is not None:
            for index in np.flatnonzero(counts > positions.shape[1]):
                positions[index] = np.random.default_rng([seed, ids[index]]).permutation(counts[index])[:limit]
        return self._pad_captions(first_captions[:, None] + positions * is_present, length) * is_present[..., None]

    def gather_references(self, ids: ArrayLike, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return all C captions of `ids`: each one's index into `ids` [C], ascending, and its tokens [C, length]."""
        image_indices, caption_indices = expand_ranges(*self._locate_captions(ids))
        return image_indices, self._pad_captions(caption_indices, length)

    def gather_reference_tokens(self, ids: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return all N tokens of the captions of `ids`, with END: each one's index into `ids` [N], and its id [N]."""
        first_captions, counts = self._locate_captions(ids)
        starts, ends = self._tables["caption_offsets"][np.stack([first_captions, first_captions + counts])]
        image_indices, positions = expand_ranges(starts, ends - starts)
        return image_indices, self._tables["tokens"][positions].astype(np.int64)

    def _locate_captions(self, ids: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of each image's first caption, and its caption count."""
        ids, offsets = np.asarray(ids), self._tables["image_offsets"]
        return offsets[ids], offsets[ids + 1] - offsets[ids]

    def load_consensus_captions(self, ids: ArrayLike, length: int) -> np.ndarray:
        """Return int64 [*ids.shape, length]: each image's caption with the highest CIDEr-D against its references."""
        return self._pad_captions(self._tables["consensus"][np.asarray(ids)], length)

    def _pad_captions(self, caption_indices: np.ndarray, length: int) -> np.ndarray:
        return pad_captions(self._tables["tokens"], self._tables["caption_offsets"], caption_indices, length)
