"""Selecting the id, name, caption and split columns of JSON or table rows, and converting rows to records."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import unquote

from ...errors import UserError
from .cells import (
    CAPTION_NUMBER,
    MIN_SENTENCE_WORDS,
    Fields,
    classify_cell,
    count_words,
    extract_captions,
    find_exclusion_flag,
    is_caption_key,
    is_image_name,
    normalize_key,
    strip_column_number,
)
from .literals import CellError
from .records import ImageRecord, SkipReport, parse_split_name

MAX_FILE_BYTES = 2**30
SAMPLE_SIZE = 100  # values of each column from which its role is inferred
MAX_LISTED_COLUMNS = 30
# Column names without case, spaces or underscores. Earlier ones are preferred.
ID_COLUMNS = ("cocoid", "imageid", "imgid", "id")
NAME_COLUMNS = (
    *("filename", "imagename", "imagefile", "imagefilename", "imagepath", "image", "img", "imgpath"),
    *("file", "filepath", "path", "picture", "photo"),
)
LABEL_STUDIO_LOCAL_PREFIX = "/data/local-files/?d="


class ReaderOptions(NamedTuple):
    """The values of --encoding, --image-column and --caption-column."""

    encoding: str = "utf-8-sig"
    image_column: str | None = None
    caption_columns: Sequence[str] = ()


class Columns(NamedTuple):
    id: str
    name: str
    captions: list[list[str]]  # each a column, followed by keys of the objects in it
    split: str | None


def read_text(path: Path, encoding: str) -> str:
    if not path.is_file():
        raise UserError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds the limit of 1 GiB for a caption or split file")
    try:
        return path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(f"cannot decode {path} ({error}). Specify its --encoding, such as cp1252 or utf-16.") from error


def select_columns(rows: Iterable[Fields], options: ReaderOptions, path: Path, report: SkipReport) -> Columns:
    """Select columns by `options`, else by their names, else by their values."""
    samples: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for column, value in row.items():
            if len(values := samples[column]) < SAMPLE_SIZE and value:
                values.append(value)
    column_by_key = {normalize_key(column): column for column in reversed(samples)}
    column_list = ", ".join(map(repr, list(samples)[:MAX_LISTED_COLUMNS]))

    def resolve_column(option: str) -> str:
        if normalize_key(option) not in column_by_key:
            raise UserError(f"{path} has no column {option!r}. Its columns are {column_list}.")
        return option if option in samples else column_by_key[normalize_key(option)]

    def filter_columns(predicate: Callable[[Any], bool]) -> Iterator[str]:
        return (column for column, values in samples.items() if 2 * sum(map(predicate, values)) > len(values))

    id_columns = [column_by_key[column] for column in ID_COLUMNS if column in column_by_key]
    name_columns = [column_by_key[column] for column in NAME_COLUMNS if column in column_by_key]
    image_columns = list(filter_columns(is_image_name))
    preferred = [column for column in name_columns if column in image_columns]
    candidates = [*preferred, *image_columns, *name_columns, *id_columns]
    if not (options.image_column or candidates):
        raise UserError(f"cannot infer the image column of {path} from {column_list}. Specify --image-column.")
    name = resolve_column(options.image_column) if options.image_column else candidates[0]
    split = column_by_key.get("split") or next(filter_columns(lambda value: bool(parse_split_name(str(value)))), None)

    key_paths = ([key] if normalize_key(key) in column_by_key else key.split(".") for key in options.caption_columns)
    captions = [[resolve_column(column), *keys] for column, *keys in key_paths]
    if not captions:
        reserved = {name, split, *id_columns, *name_columns, *image_columns}
        remaining = {column: values for column, values in samples.items() if column not in reserved}
        captions = [[column] for column in infer_caption_columns(remaining, column_list, path, report)]
    if "is_valid" in samples:
        report.notes.append(f"Ignored the column 'is_valid' of {path}, which can mean a split or a review result.")
    # In a file with an image name column, a column named "id" is usually a row number.
    image_ids = [column for column in id_columns if normalize_key(column) != "id" and not options.image_column]
    return Columns(image_ids[0] if image_ids else name, name, captions, split)


def infer_caption_columns(samples: dict[str, list[Any]], column_list: str, path: Path, report: SkipReport) -> list[str]:
    """Return the caption columns among `samples`. Raise UserError if the selection is ambiguous."""
    texts = {column: strings for column, values in samples.items() if (strings := sample_texts(column, values))}
    named_columns = [column for column in samples if is_caption_key(column)]
    lengths = {column: median(map(count_words, values)) for column, values in texts.items()}
    selected = [column for column in named_columns if column in texts] or list(texts)
    if any(lengths.get(column, 0) >= MIN_SENTENCE_WORDS for column in named_columns):
        # If a named column has sentences, a `text` or `comment` column with shorter values contains labels.
        selected = [key for key in selected if lengths[key] >= MIN_SENTENCE_WORDS or "caption" in normalize_key(key)]

    def build_error(columns: list[str], detail: str = "") -> UserError:
        detail += "".join(f" {column!r} has {texts[column][0][:60]!r}." for column in columns[:3])
        return UserError(f"cannot infer the caption column of {path} from {column_list}.{detail} Use --caption-column.")

    # caption_1, caption_2, ... form one group. Several groups require --caption-column.
    groups = {strip_column_number(column) or column for column in selected}
    if len(groups) != 1:
        raise build_error(selected)
    length = max(lengths[column] for column in selected)
    is_fallback = named_columns and selected[0] not in named_columns
    if is_fallback and (length < MIN_SENTENCE_WORDS or "caption" in map(normalize_key, named_columns)):
        raise build_error(selected, f" {named_columns[0]!r} has no text.")
    distinct_count = len({text for column in selected for text in texts[column]})
    for column, values in texts.items():
        if column in selected or lengths[column] < MIN_SENTENCE_WORDS or 2 * len(set(values)) < min(len(values), 4):
            continue
        is_shorter = length <= MIN_SENTENCE_WORDS and 2 * length <= lengths[column]
        is_repetitive = 3 * distinct_count <= 2 * len(set(values))
        if is_shorter or is_repetitive:  # class labels, or a prompt
            raise build_error([selected[0], column])
        report.notes.append(
            f"Read the captions of {path} from {selected[0]!r}, not from {column!r}, which also has sentences. "
            "--caption-column selects either or both."
        )
    selected += [column for column in named_columns if strip_column_number(column) in groups]
    return [column for column in samples if column in selected]


def sample_texts(column: str, values: list[Any]) -> list[str]:
    """Return the natural-language strings in `values`, or [] if most values have none."""
    texts_by_value = []
    for value in values:
        try:
            texts = extract_captions(value, column, Counter())
        except (CellError, RecursionError):  # reported with its line if the column is read
            is_candidate = isinstance(value, str) or is_caption_key(column)
            texts = [str(value) if is_candidate else ""]
        if texts:
            texts_by_value.append([text for text in texts if is_natural_language(text)])
    if 2 * sum(map(bool, texts_by_value)) <= len(texts_by_value):
        return []
    return [text for texts in texts_by_value for text in texts]


def is_natural_language(text: str) -> bool:
    return any(map(str.isalpha, text)) and classify_cell(text) not in ("number", "metadata")


def convert_rows(rows: Iterable[tuple[str, Fields]], columns: Columns, report: SkipReport) -> Iterator[ImageRecord]:
    """Yield one record for each (location in the file, row). Skip and report flagged captions."""
    flag_counts: Counter[str] = Counter()
    for location, row in rows:
        name, image_id = parse_image_name(row.get(columns.name)), parse_image_name(row.get(columns.id))
        if name == "":
            report.add_skip(location, "it has no image name")
            continue
        label = str(row.get(columns.split or "") or "").strip()
        split = parse_split_name(label) if label else None
        if label and not split:
            raise UserError(f"{location}: the split {label!r} is not train, val, test or restval")
        texts = []
        row.pop("is_valid", None)  # fastai marks the validation split with it
        if flag := find_exclusion_flag(row):
            flag_counts[flag] += 1
        else:
            for column, *key_path in columns.captions:
                texts += read_cell(row.get(column), location, column, flag_counts, key_path)
            texts = texts or [""]  # counted as an empty caption
        yield ImageRecord(name if image_id == "" else image_id, str(name), texts, split)
    if flag_counts:
        counts = ", ".join(f"{count:,} with {flag}" for flag, count in flag_counts.items())
        report.notes.append(f"Skipped {flag_counts.total():,} flagged annotations: {counts}.")


def read_cell(
    value: Any, location: str, column: str, flag_counts: Counter[str], key_path: Sequence[str] = ()
) -> list[str]:
    """Call `extract_captions`, and raise its errors as a UserError that includes `location` and `value`."""
    try:
        return extract_captions(value, column, flag_counts, key_path)
    except CellError as error:
        raise UserError(f"{location}: {str(value)[:80]!r} {error}") from error
    except RecursionError:
        raise UserError(f"{location}: the value of {column!r} is nested too deeply") from None


def parse_image_name(value: Any) -> str | int:
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    if not isinstance(value, str):
        return ""
    if value.startswith(LABEL_STUDIO_LOCAL_PREFIX):
        return unquote(value.removeprefix(LABEL_STUDIO_LOCAL_PREFIX))
    return CAPTION_NUMBER.sub("", value.strip()) if "#" in value else value.strip()
