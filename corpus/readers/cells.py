"""Parsing one value of a caption file: its type, its captions and its exclusion flags."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from ..file_listing import IMAGE_SUFFIXES
from .literals import CellError, parse_container
from .records import parse_split_name

type Fields = dict[str, Any]  # a table row or a JSON object
type CellType = Literal["number", "image", "split", "metadata", "word", "sentence"]

# Patterns for keys and column names apply to the result of `normalize_key`.
CAPTION_COLUMN = re.compile(r"(caption|text|comment|raw|sentence|description)s?\d*")
# Keys under which captioning services return their result. Each applies if no earlier one matches.
OBJECT_KEYS = (re.compile(r"captions?\d*"), CAPTION_COLUMN, re.compile(r"generatedtext|alttext|captionresult|\d+"))
EXCLUDE_IF_TRUE = re.compile(
    r"(is|was)?(rejected|precanned|spam|cancell?ed|deleted|removed|discarded|invalid|flagged|skipped|ignored?|excluded?)"
)
# Each pattern of a flag's key, with the predicate for its excluding values.
FLAG_TESTS = (
    (EXCLUDE_IF_TRUE, {"true", "yes", "y", "1", "1.0", "x"}.__contains__),
    (re.compile(r"(is|was)?(approved|accepted|valid)|keep"), {"false", "no", "n", "0", "0.0"}.__contains__),
    (re.compile(r"(review|annotation|caption|moderation)?(status|state)|review|lastaction"), EXCLUDE_IF_TRUE.fullmatch),
)
# Missing-value markers of pandas, spreadsheets and databases.
MISSING_VALUES = frozenset({"nan", "NaN", "None", "null", "NULL", "NA", "N/A", "n/a", "#N/A", "<NA>", "\\N"})

CAPTION_NUMBER = re.compile(r"(?<=\S)(#\w+)?#\d+$")  # Flickr8k's `name#0`; translations have `name#zhc#0`
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|\.\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
# Timestamps, URLs, e-mail addresses, hashes and booleans.
METADATA = re.compile(r"\d{4}-\d\d-\d\d[T\d :.+Z-]*|\w+://\S+|[^\s@]+@\S+|[\da-f-]{16,}|true|false", re.IGNORECASE)
# In Thai, Lao, Burmese, Khmer, Japanese and Chinese, which have no spaces, two characters count as a word.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{UNSPACED_SCRIPTS}]{{1,2}}|[^\s{UNSPACED_SCRIPTS}]+")
MIN_SENTENCE_WORDS = 3


def normalize_key(column: str) -> str:
    return re.sub(r"[\W_]", "", column.casefold())


def strip_column_number(column: str) -> str:
    """Return the normalized name without its numeric suffix: `caption` for `Caption_2`."""
    return normalize_key(column).rstrip("0123456789")


def is_image_name(value: Any) -> bool:
    text = value if isinstance(value, str) else ""
    return text.strip().lower().endswith(IMAGE_SUFFIXES) or bool(CAPTION_NUMBER.search(text))


def count_words(text: str) -> int:
    return len(WORD.findall(text))


def classify_cell(text: str) -> CellType:
    if NUMBER.fullmatch(text):
        return "number"
    if is_image_name(text):
        return "image"
    if parse_split_name(text):
        return "split"
    if METADATA.fullmatch(text):
        return "metadata"
    return "sentence" if count_words(text) >= MIN_SENTENCE_WORDS else "word"


def is_caption_key(key: str) -> bool:
    return bool(CAPTION_COLUMN.fullmatch(normalize_key(key)))


def find_exclusion_flag(record: Fields) -> str | None:
    """Return "key=value" for the first field that marks `record` as rejected, or None."""
    for key, is_excluding in select_flag_keys(tuple(record)):
        if is_excluding(value := str(record[key]).strip().lower()):
            return f"{key}={value}"
    return None


@lru_cache(maxsize=256)
def select_flag_keys(keys: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Return each flag among `keys` with the predicate for its excluding values."""
    return [(key, test) for key in keys for pattern, test in FLAG_TESTS if pattern.fullmatch(normalize_key(key))]


@lru_cache(maxsize=256)
def select_caption_keys(keys: tuple[str, ...]) -> list[str]:
    """Return the caption keys of an object, or [] if none match or the matches are ambiguous."""
    for pattern in OBJECT_KEYS:
        if selected := [key for key in keys if pattern.fullmatch(normalize_key(key))]:
            return selected if len(set(map(strip_column_number, selected))) == 1 else []
    return []


def extract_captions(value: Any, column: str, flag_counts: Counter[str], key_path: Sequence[str] = ()) -> list[str]:
    """Return the captions in `value`: a string, or lists and objects of them, which may be serialized as a string.

    `key_path` selects keys of nested objects. Flagged objects are counted in `flag_counts` and skipped.
    `column` is the path of `value`, for the message of a CellError.
    """
    if isinstance(value, str):
        value = parse_container(value)
    if isinstance(value, str):
        return [] if value in MISSING_VALUES else [value]
    if isinstance(value, list):
        items = (item for item in value if not isinstance(item, int | float))  # numbers are scores
        return [text for item in items for text in extract_captions(item, column, flag_counts, key_path)]
    if not isinstance(value, dict):
        return [] if value is None or isinstance(value, bool) or value != value else [str(value)]  # NaN != NaN
    if flag := find_exclusion_flag(value):
        flag_counts[flag] += 1
        return []
    if key_path:
        keys = [key for key in value if normalize_key(key) == normalize_key(key_path[0])]
    elif not (keys := select_caption_keys(tuple(value))):
        if isinstance(value.get("tokens"), list):  # Karpathy's format without "raw"
            return [" ".join(map(str, value["tokens"]))]
        if value:
            raise CellError(
                f"is an object without a unique caption key. Remove it, or select one of the keys "
                f"{', '.join(map(repr, value))} with --caption-column {column}.KEY."
            )
    return [text for key in keys for text in extract_captions(value[key], f"{column}.{key}", flag_counts, key_path[1:])]
