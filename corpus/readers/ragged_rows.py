"""Repairing table rows with too few or too many cells. Ambiguous rows raise UserError."""

import re
from collections.abc import Iterator, Sequence, Set
from statistics import median_high
from typing import NamedTuple

from ...errors import UserError
from .cells import classify_cell

THOUSANDS_GROUP = re.compile(r"(?<=\d),(?=\d{3}\b)")
# A row of Flickr30k's results.csv lacks the pipe after its caption number.
NUMBER_AND_CAPTION = re.compile(r"(\d+)(?:\s{2,}|\s(?=[A-Z]))(.+)")
TEXT_TYPES = {"word", "sentence"}


class Row(NamedTuple):
    line_index: int
    source: str  # the first line of the row
    cells: list[str]  # without trailing empty cells


def is_punctuation(row: Row, index: int, separator: str) -> bool:
    """Return whether the separator before cell `index` has a space after it, although the row's first has none."""
    has_spaced_delimiters = row.source.partition(separator)[2].startswith(" ")
    return separator != "\t" and not has_spaced_delimiters and f"{separator} {row.cells[index]}" in row.source


def infer_column_count(rows: Sequence[Row], separator: str) -> int:
    """Return the column count of a headerless table: the median cell count, excluding caption punctuation."""
    lengths = [len(row.cells) for row in rows if len(row.cells) > 1] or [1]
    column_count, min_count = median_high(lengths), min(lengths)
    while column_count > min_count:
        votes = [is_punctuation(row, column_count - 1, separator) for row in rows if len(row.cells) >= column_count]
        if 2 * sum(votes) < len(votes):
            break
        column_count -= 1
    return column_count


class TableLayout(NamedTuple):
    file_name: str
    separator: str
    column_count: int
    caption_indices: set[int]

    def format_location(self, row: Row) -> str:
        return f"{self.file_name} line {row.line_index + 1}"


def repair_rows(rows: Sequence[Row], layout: TableLayout) -> Iterator[str]:
    """Fit each row to `layout`, in place. Yield notes that describe the repairs."""
    column_count, caption_indices = layout.column_count, layout.caption_indices
    if long_rows := [row for row in rows if len(row.cells) > column_count]:
        join_surplus_cells(long_rows, layout)
        yield (
            f"{len(long_rows):,} rows, such as {layout.format_location(long_rows[0])}, have more than {column_count} "
            "cells. The extra cells were read as part of the caption."
        )
    for index in caption_indices:
        if index + 1 < column_count and index + 1 not in caption_indices:
            check_caption_overflow(rows, index + 1, layout)
    if short_rows := [row for row in rows if 1 < len(row.cells) < column_count]:
        full_rows = [row.cells for row in rows if len(row.cells) == column_count]
        column_types = [
            TEXT_TYPES if index in caption_indices else {classify_cell(row[index]) for row in full_rows if row[index]}
            for index in range(column_count)
        ]
        if realigned := [row for row in short_rows if align_row(row, column_types, layout)]:
            yield (
                f"{len(realigned):,} rows, such as {layout.format_location(realigned[0])}, lack a cell. "
                "The other cells were assigned to columns by their content."
            )


def join_surplus_cells(rows: list[Row], layout: TableLayout) -> None:
    """Read surplus cells as the rest of an unquoted caption, if they continue its text."""
    separator, last_index = layout.separator, layout.column_count - 1
    captions = [row.source.split(separator, last_index)[-1].strip(f" {separator}") for row in rows]
    # In prose, a space follows punctuation. If most rows lack that space, the cells are another column.
    unspaced = re.compile(rf"{re.escape(separator)}(?! )")
    is_spaced = [separator != "\t" and not unspaced.search(THOUSANDS_GROUP.sub("", text)) for text in captions]
    is_mostly_spaced = 2 * sum(is_spaced) > len(rows)
    for row, caption, spaced in zip(rows, captions, is_spaced):
        leading_cells = [cell.strip(' "') for cell in row.source.split(separator)[:last_index]]
        last_cell, ends_in_number = row.cells[-1], THOUSANDS_GROUP.search(caption[-5:])
        is_text = classify_cell(last_cell) in TEXT_TYPES or is_punctuation(row, -1, separator) or ends_in_number
        is_complete = leading_cells == row.cells[:last_index] and last_cell.replace('"', "") in caption.replace('"', "")
        is_caption = last_index in layout.caption_indices and "image" not in map(classify_cell, row.cells[last_index:])
        if not (is_caption and (spaced or is_mostly_spaced) and is_text and is_complete):
            raise UserError(
                f"{layout.format_location(row)} has {len(row.cells)} cells, not {layout.column_count}; the last is "
                f"{last_cell[:60]!r}. Quote captions that contain {separator!r}, or add a header for every column."
            )
        row.cells[last_index:] = [caption]


def check_caption_overflow(rows: Sequence[Row], index: int, layout: TableLayout) -> None:
    """Raise UserError if an unquoted caption continues into column `index`, which follows it."""
    rows = [row for row in rows if len(row.cells) > index and row.cells[index]]
    spaced = [row for row in rows if '"' not in row.source and is_punctuation(row, index, layout.separator)]
    is_text_column = spaced and 2 * sum(classify_cell(row.cells[index]) in TEXT_TYPES for row in rows) > len(rows)
    for row in spaced:
        is_regular = is_text_column and row.source.count(layout.separator) == layout.column_count - 1
        if not is_regular and classify_cell(row.cells[index]) in TEXT_TYPES:
            raise UserError(
                f"{layout.format_location(row)}: {row.cells[index][:60]!r} could be the end of the caption or "
                f"the next cell. Enclose the caption in quotes, or remove the space after {layout.separator!r}."
            )


def align_row(row: Row, column_types: Sequence[Set[str]], layout: TableLayout) -> bool:
    """Insert the missing cell of a short row, and return True, unless only trailing cells are missing."""

    def has_expected_types(cells: list[str]) -> bool:
        return all(not cell or not types or classify_cell(cell) in types for cell, types in zip(cells, column_types))

    cells, caption_indices = row.cells, layout.caption_indices
    if has_expected_types(cells):
        return False
    if (numbered := NUMBER_AND_CAPTION.fullmatch(cells[-1])) and has_expected_types([*cells[:-1], *numbered.groups()]):
        cells[-1:] = numbered.groups()
        return True
    # A sentence in another text column may be valid, so it is never shifted into the caption column.
    gaps = [index for index in range(len(cells)) if index in caption_indices or not column_types[index] & TEXT_TYPES]
    alignments = [aligned for index in gaps if has_expected_types(aligned := [*cells[:index], "", *cells[index:]])]
    if len({tuple(aligned[index] for index in caption_indices if index < len(aligned)) for aligned in alignments}) == 1:
        cells[:] = alignments[0]
        return True
    if row.source.rstrip(" ").endswith(layout.separator):  # its empty cells are explicit
        return False
    raise UserError(
        f"{layout.format_location(row)} has {len(cells)} cells, not {len(column_types)}, and they do not match "
        f"the columns: {row.source[:80]!r}. Add a {layout.separator!r} for each missing cell."
    )
