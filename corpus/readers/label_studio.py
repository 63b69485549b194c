"""Label Studio's JSON export, flattened to one record for each annotation, as in its JSON-MIN export."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from ...errors import UserError
from .cells import Fields, is_caption_key, is_image_name, normalize_key, select_flag_keys
from .columns import ID_COLUMNS, NAME_COLUMNS, ReaderOptions
from .records import SkipReport

ANNOTATION_KEYS = ("annotations", "completions")  # "completions" before Label Studio 1.0
REGION_KEYS = ("x", "points", "rle")


def is_label_studio_task(record: Fields) -> bool:
    return isinstance(record.get("data"), dict) and any(key in record for key in (*ANNOTATION_KEYS, "predictions"))


def flatten_tasks(
    tasks: list[tuple[str, Fields]], path: Path, options: ReaderOptions, report: SkipReport
) -> list[tuple[str, Fields]]:
    """Convert (location, task) to (location, record), with a column for each text area and for the task's data."""
    annotations, unread_count = [], 0
    for location, task in tasks:
        try:
            for annotation in [item for key in ANNOTATION_KEYS for item in task.get(key) or ()] or [{}]:
                flags = {key: annotation[key] for key, _ in select_flag_keys(tuple(annotation))}
                annotations.append((location, dict(task["data"]), flags, collect_text_areas(annotation)))
            unread_count += len(task.get("predictions") or ()) + len(task.get("drafts") or ())
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(f"{location} is not a complete Label Studio task: {str(task)[:80]!r}") from error
    text_areas = list({name: None for *_, texts in annotations for name in texts})
    if not options.caption_columns:
        check_text_areas(text_areas, annotations[0][1], path)
    if unread_count:
        report.notes.append(f"Skipped {unread_count:,} Label Studio predictions and drafts.")

    requested_keys = map(normalize_key, [options.image_column or "image", *options.caption_columns])
    data_keys = {*NAME_COLUMNS, *ID_COLUMNS, "split", *requested_keys} - set(map(normalize_key, text_areas))

    def filter_data(data: Fields) -> Fields:
        return {key: item for key, item in data.items() if is_image_name(item) or normalize_key(key) in data_keys}

    return [(location, filter_data(data) | flags | texts) for location, data, flags, texts in annotations]


def check_text_areas(text_areas: list[str], data: Fields, path: Path) -> None:
    """Raise UserError unless the captions are in `text_areas`, as opposed to a task's imported `data`."""
    if not text_areas:
        raise UserError(
            f"no annotation in the Label Studio export {path} has a text area; predictions and drafts are not read. "
            "Submit the annotations, or select a field of the tasks' data with --caption-column."
        )
    imported_keys = [key for key in data if is_caption_key(key) and key not in text_areas]
    if imported_keys and not any("caption" in normalize_key(name) for name in text_areas):
        raise UserError(
            f"the captions of {path} could be in the text areas {', '.join(map(repr, text_areas))} or in the tasks' "
            f"data field {imported_keys[0]!r}. Select them with --caption-column."
        )


def collect_text_areas(annotation: Fields) -> dict[str, list[Any]]:
    """Return the texts of each text area that describes the whole image, not a region."""
    texts = defaultdict(list)
    for result in annotation.get("result") or ():
        if result.get("type") == "textarea" and not any(key in result["value"] for key in REGION_KEYS):
            texts[result["from_name"]].append(result["value"].get("text"))
    return texts
