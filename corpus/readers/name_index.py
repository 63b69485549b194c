"""Matching the names of an image across caption files, split lists, directories and feature files."""

import operator
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from ..file_listing import IMAGE_SUFFIXES
from .records import ImageRecord

NUMERIC_STEM = re.compile(r"(?:coco_(?:train|val|test)20\d\d_)?0*(\d+)")


class ParsedName(NamedTuple):
    text: str
    parts: list[str]  # case-folded path components
    stem: str  # COCO_val2014_000000000042.jpg, 000000000042.jpg and 42 have the same stem
    has_suffix: bool


def split_path(name: str) -> tuple[str, ...]:
    """Return the components of a POSIX or Windows path in NFC. Equal results mean the same path."""
    normalized = posixpath.normpath(unicodedata.normalize("NFC", name).strip().replace("\\", "/"))
    return tuple(part for part in normalized.split("/") if part)


def group_names[Key](pairs: Iterable[tuple[str, Key]]) -> dict[Key, dict[tuple[str, ...], str]]:
    """Return the distinct names of each key in the (name, key) `pairs`, by their path components."""
    names_by_key: dict[Key, dict[tuple[str, ...], str]] = defaultdict(dict)
    for name, key in pairs:
        names_by_key[key][split_path(name)] = name
    return names_by_key


def describe_collisions[Key](names: Iterable[str], matches: Iterable[Iterable[Key]]) -> list[str]:
    """Describe each key that distinct `names` match. `matches` has the keys of each name."""
    groups = group_names((name, key) for name, keys in zip(names, matches) for key in keys).items()
    return [f"{' and '.join(islice(group.values(), 2))} both match {key}" for key, group in groups if len(group) > 1]


def parse_name(name: str | int) -> ParsedName:
    text = unicodedata.normalize("NFC", str(name)).strip().replace("\\", "/")
    parts = [part for part in text.casefold().split("/") if part not in ("", ".", "..")] or [""]
    has_suffix = parts[-1].endswith(IMAGE_SUFFIXES)
    stem = parts[-1].rpartition(".")[0] if has_suffix else parts[-1]
    number = NUMERIC_STEM.fullmatch(stem)
    return ParsedName(text, parts, number[1] if number else stem, has_suffix)


def is_compatible(first: ParsedName, second: ParsedName) -> bool:
    """Return whether the directories and suffixes that both names specify are equal."""
    if first.has_suffix and second.has_suffix and first.parts[-1] != second.parts[-1]:
        return False
    return all(map(operator.eq, first.parts[-2::-1], second.parts[-2::-1]))


class NameIndex[Value]:
    def __init__(self, items: Iterable[tuple[str, Value]]) -> None:
        self._by_text: dict[str, list[Value]] = defaultdict(list)
        self._by_stem: dict[str, list[tuple[ParsedName, Value]]] = defaultdict(list)
        # By stem and parent directory, which avoids a linear scan when many directories contain a 1.jpg.
        self._by_parent: dict[tuple[str, ...], list[tuple[ParsedName, Value]]] = defaultdict(list)
        for text, value in items:
            name = parse_name(text)
            self._by_text[name.text].append(value)
            self._by_stem[name.stem].append((name, value))
            self._by_parent[name.stem, *name.parts[-2:-1]].append((name, value))

    def find_matches(self, text: str | int) -> list[Value]:
        """Return the closest matches. More than one means that the name `text` is ambiguous."""
        query = parse_name(text)
        if query.text in self._by_text:
            return self._by_text[query.text]
        if len(query.parts) > 1:
            keys = (query.stem, query.parts[-2]), (query.stem,)
            candidates = [pair for key in keys for pair in self._by_parent.get(key, [])]
        else:
            candidates = self._by_stem.get(query.stem, [])
        matches = [(name, value) for name, value in candidates if is_compatible(name, query)]
        return [value for name, value in matches if name.parts == query.parts] or [value for _, value in matches]


def index_records(records: Sequence[ImageRecord]) -> tuple[NameIndex[int], NameIndex[int]]:
    """Return two indexes into `records`: by id and by name."""
    by_id = NameIndex((str(record.id), index) for index, record in enumerate(records))
    return by_id, NameIndex((record.name, index) for index, record in enumerate(records))


def match_records(
    keys: Sequence[str | int], records: Sequence[ImageRecord], exact_ids: bool = False
) -> list[list[ImageRecord]]:
    """Return the matches of each key: all by id, or all by name if that matches more keys.

    One mode applies to all keys, because the id 7 and the name 7.jpg may be different images.
    With `exact_ids`, a key matches an id only if their strings are equal.
    """
    record_by_id = {str(record.id): [record] for record in records}
    exact_matches = [record_by_id.get(str(key), []) for key in keys]
    if exact_ids and all(exact_matches):  # avoids building the indexes
        return exact_matches
    by_id, by_name = (
        [[records[index] for index in lookup.find_matches(key)] for key in keys] for lookup in index_records(records)
    )
    return max(exact_matches if exact_ids else by_id, by_name, key=lambda matches: sum(map(bool, matches)))
