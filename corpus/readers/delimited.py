"""Parsing delimited text: CSV, TSV, Flickr8k's token file and Flickr30k's results.csv."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from ...errors import UserError
from .cells import Fields, classify_cell, is_caption_key, is_image_name, normalize_key
from .columns import ID_COLUMNS, NAME_COLUMNS, ReaderOptions, convert_rows, select_columns
from .ragged_rows import Row, TableLayout, infer_column_count, repair_rows
from .records import ImageRecord, SkipReport

SEPARATORS = "\t|;,"
SAMPLE_LINE_COUNT = 100  # for inferring the layout
MAX_CELL_LINES = 1000  # NumPy prints up to 1,000 items of an array, one per line
# `name.jpg#0 A dog runs`, with only spaces after the name.
SPACE_SEPARATED = re.compile(r"^(\S+(?:#\d+|\.(?:jpe?g|png|webp))) +(?=[^\s|;,])", re.IGNORECASE)
# Table cells are strings, but the COCO tools require numeric ids to be integers.
INTEGER_ID = re.compile(r"(0|[1-9][0-9]{0,17})(\.0+)?")


def read_table(text: str, path: Path, options: ReaderOptions, report: SkipReport) -> Iterator[ImageRecord]:
    lines = text.split("\n")
    sample = list(filter(None, lines[:SAMPLE_LINE_COUNT]))
    if 2 * sum(bool(SPACE_SEPARATED.match(line)) for line in sample) > len(sample):
        lines = [SPACE_SEPARATED.sub("\\1\t", line) for line in lines]
    separator, start, header = infer_layout(lines, path, options)
    table = [row for row in parse_rows(lines, start, separator) if row.cells != header]
    if not table:
        raise UserError(f"{path} contains no captions")
    column_count = len(header) or infer_column_count(table, separator)
    names = [title or str(number) for number, title in enumerate(header or [""] * column_count, 1)]
    names = [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]
    padded_rows = (dict(zip_longest(names, row.cells[:column_count])) for row in table)
    columns = select_columns(padded_rows, options, path, report)
    layout = TableLayout(path.name, separator, column_count, {names.index(column) for column, *_ in columns.captions})
    report.notes += repair_rows(table, layout)

    def build_rows() -> Iterator[tuple[str, Fields]]:
        for row in table:
            location = layout.format_location(row)
            if len(row.cells) == 1 and not is_image_name(row.cells[0]):
                report.add_skip(location, "it is not a row of the table")
                continue
            values: Fields = dict(zip(names, row.cells))
            if integer_match := INTEGER_ID.fullmatch(values.get(columns.id, "")):
                values[columns.id] = int(integer_match[1])
            yield location, values

    return convert_rows(build_rows(), columns, report)


def infer_layout(lines: list[str], path: Path, options: ReaderOptions) -> tuple[str, int, list[str]]:
    """Return the separator, the index of the first data line and the header, which may be []. Skip title lines."""
    known_keys = {*NAME_COLUMNS, *ID_COLUMNS, normalize_key(options.image_column or "image")}
    header, header_score = None, 0
    for line_index, line in enumerate(lines[:SAMPLE_LINE_COUNT]):
        candidates = {key: cells for key in SEPARATORS if len(cells := split_row([line], 0, key)[0]) > 1}
        # The correct separator yields the shortest cell that is an image name.
        names = [(len(cell), key) for key, cells in candidates.items() for cell in cells if is_image_name(cell)]
        if names and not header:
            separator = min(names)[1]
            return separator, *infer_header(list(parse_rows(lines[: line_index + 1], 0, separator)), options)
        if names:
            break
        for separator, cells in candidates.items():
            has_known_key = any(normalize_key(cell) in known_keys and not cell.isdigit() for cell in cells)
            if has_known_key and not line.startswith("#"):
                # A later line replaces a title, but a data row with the value "photo" does not replace the header.
                score = sum(normalize_key(cell) in known_keys or is_caption_key(cell) for cell in cells)
                if score > header_score or (score == header_score and set(map(classify_cell, cells)) == {"word"}):
                    header, header_score = (separator, line_index + 1, cells), score
    if header:
        return header
    first = next((line for line in lines if line.strip()), "")
    if options.image_column and (separator := next((key for key in SEPARATORS if key in first), "")):
        return separator, 0, []
    raise UserError(
        f"{path} is neither JSON nor a table of images and captions"
        + (f": it begins {first[:60]!r}. If it is a table, use --image-column." if first else ": it is empty")
    )


def infer_header(leading_rows: list[Row], options: ReaderOptions) -> tuple[int, list[str]]:
    """Return the index of the first data line and the header. `leading_rows` ends at the first image name."""
    *preceding, first = leading_rows
    name_index = next((index for index, cell in enumerate(first.cells) if is_image_name(cell)), 0)
    caption_keys = set(map(normalize_key, options.caption_columns))

    def is_damaged_data(cells: list[str]) -> bool:
        if len(cells) == 1:  # a missing separator or caption
            return is_image_name(cells[0].split()[0])
        has_name = name_index < len(cells) and " " not in cells[name_index]  # without a suffix, or empty
        is_header = caption_keys & set(map(normalize_key, cells))
        return has_name and not is_header and "sentence" in map(classify_cell, cells)

    while preceding and not preceding[-1].source.startswith("#") and is_damaged_data(preceding[-1].cells):
        first = preceding.pop()
    return first.line_index, next((row.cells for row in reversed(preceding) if len(row.cells) > 1), [])


def parse_rows(lines: list[str], start: int, separator: str) -> Iterator[Row]:
    """Yield the non-empty rows from line index `start`."""
    while start < len(lines):
        cells, line_count = split_row(lines, start, separator)
        if cells:
            yield Row(start, lines[start], cells)
        start += line_count


def split_row(lines: list[str], start: int, separator: str) -> tuple[list[str], int]:
    """Return the cells and line count of the row at `start`. Quotes that are invalid CSV are kept as text."""
    cells, line_count = lines[start].split(separator), 1
    if '"' in lines[start]:
        following = (lines[index].rstrip() + "\n" for index in range(start, min(start + MAX_CELL_LINES, len(lines))))
        reader = csv.reader(following, delimiter=separator, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            quoted = next(reader)
            continuation_lines = lines[start + 1 : start + reader.line_num]
            if not any(is_row_start(line.split(separator)) for line in continuation_lines):
                cells, line_count = quoted, reader.line_num
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells, line_count


def is_row_start(cells: list[str]) -> bool:
    return len(cells) > 1 and (cells[0].strip().isdigit() or is_image_name(cells[0]))
