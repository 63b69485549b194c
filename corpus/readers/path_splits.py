"""Inferring splits from directory and file names, by the conventions of Hugging Face datasets."""

import os
import re
from collections.abc import Callable, Sequence

from .name_index import split_path
from .records import SkipReport, parse_split_name

KEYWORD_SEPARATOR = re.compile(r"[-._ 0-9]+")


def infer_path_splits(names: Sequence[str], report: SkipReport) -> dict[str, str | None]:
    """Return the split of each relative path in `names`, or {} if the paths specify no splits.

    A keyword can be a coincidence (`train station/`), so keywords apply only if every path has one and they differ.
    """
    paths = {name: split_path(name) for name in names}
    common_depth = len(os.path.commonprefix([parts[:-1] for parts in paths.values()]))  # noqa: RUF071 (tuples)

    def assign_splits(components: slice, parse_split: Callable[[str], str | None]) -> dict[str, str | None]:
        return {name: next(filter(None, map(parse_split, parts[components])), None) for name, parts in paths.items()}

    def count_splits(splits: dict[str, str | None]) -> int:
        return len(set(splits.values()) - {None})

    by_directory = assign_splits(slice(common_depth, -1), find_split_keyword)
    if count_splits(by_directory) > 1 and all(by_directory.values()):
        return by_directory
    if count_splits(by_exact_directory := assign_splits(slice(common_depth, -1), parse_split_name)) > 1:
        return by_exact_directory
    if count_splits(by_top_directory := assign_splits(slice(1), parse_split_name)):
        return by_top_directory
    by_file = assign_splits(slice(-1, None), find_split_keyword)
    if count_splits(by_file) > 1 and all(by_file.values()):
        report.notes.append(f"Inferred the splits from the image file names, such as {names[0]} ({by_file[names[0]]}).")
        return by_file
    partial = by_file if count_splits(by_file) > 1 else by_directory
    if example := next((name for name, split in partial.items() if split), None):
        report.notes.append(
            f"Ignored the split keyword in paths such as {example}: not every path has one, or all have the same. "
            "To set splits, use --split or a split column."
        )
    return {}


def find_split_keyword(component: str) -> str | None:
    """Return the split keyword of a path component such as `val2017`, or None unless it has exactly one."""
    splits = set(map(parse_split_name, KEYWORD_SEPARATOR.split(component))) - {None}
    return splits.pop() if len(splits) == 1 else None
