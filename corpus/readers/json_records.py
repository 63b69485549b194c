"""Parsing JSON and JSON Lines: COCO, Karpathy, Label Studio, lists of records and name-to-caption mappings."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UserError
from ..file_listing import IMAGE_SUFFIXES
from .cells import Fields, find_exclusion_flag, is_caption_key, is_image_name, normalize_key
from .columns import ID_COLUMNS, NAME_COLUMNS, Columns, ReaderOptions, convert_rows, parse_image_name, select_columns
from .label_studio import flatten_tasks, is_label_studio_task
from .records import ImageRecord, SkipReport, parse_split_name


def read_json(text: str, path: Path, options: ReaderOptions, report: SkipReport) -> Iterator[ImageRecord]:
    values = list(parse_values(text, path))
    document = values[0] if len(values) == 1 else values
    if isinstance(document, dict):
        if is_label_studio_task(document) or is_single_record(document, options):
            document = [document]
        elif "annotations" in document:
            return read_coco(document, path, options, report)
        else:  # Karpathy's {"images": [...]}, or {"dog.jpg": ["a dog", ...], ...}
            document = document.get("images") or convert_mapping(text, path)
    records = require_objects(document, path)
    located_records = [(f"{path.name} record {number}", record) for number, record in enumerate(records, 1)]
    if is_label_studio_task(records[0]):
        located_records = flatten_tasks(located_records, path, options, report)
    for _, record in located_records:
        directory = record.get("filepath")
        if directory and "filename" in record and not str(directory).lower().endswith(IMAGE_SUFFIXES):
            record["filename"] = f"{record.pop('filepath')}/{record['filename']}"
    columns = select_columns((record for _, record in located_records), options, path, report)
    return convert_rows(located_records, columns, report)


def parse_values(text: str, path: Path, object_pairs_hook: Any = None) -> Iterator[Any]:
    """Yield each top-level value of a JSON or JSON Lines file."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=object_pairs_hook)
    position, non_space = 0, re.compile(r"\S")
    while next_match := non_space.search(text, position):
        try:
            value, position = decoder.raw_decode(text, next_match.start())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}") from error
        yield value


def require_objects(value: Any, path: Path) -> list[Fields]:
    if not value:
        raise UserError(f"{path} contains no captions")
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"{path} must have a list of objects, one per image or caption, at {str(value)[:60]!r}")
    return value


def is_single_record(document: Fields, options: ReaderOptions) -> bool:
    """Return whether the keys of `document` are column names, as in JSON Lines with one line."""
    if isinstance(document.get("images"), list) or any(map(is_image_name, document)):
        return False
    if any(map(is_image_name, document.values())):
        return True
    scalar_keys = {normalize_key(key) for key, value in document.items() if isinstance(value, str | int)}
    if options.image_column:
        return normalize_key(options.image_column) in scalar_keys
    has_captions = options.caption_columns or any(map(is_caption_key, document))
    return bool(has_captions and scalar_keys & {*NAME_COLUMNS, *ID_COLUMNS})


def convert_mapping(text: str, path: Path) -> list[Fields]:
    """Return one record for each pair of the top-level object in `text`, including pairs that repeat a key."""
    last_pairs: list[tuple[str, Any]] = []

    def build_object(pairs: list[tuple[str, Any]]) -> Fields:
        last_pairs[:] = pairs  # the top-level object is completed last
        return dict(pairs)

    next(parse_values(text, path, build_object))
    if all(isinstance(value, dict) and "tokens" not in value for _, value in last_pairs):
        return [{"image": key} | value for key, value in last_pairs]
    return [{"image": key, "caption": value} for key, value in last_pairs]


def read_coco(document: Fields, path: Path, options: ReaderOptions, report: SkipReport) -> Iterator[ImageRecord]:
    annotations = require_objects(document["annotations"], path)
    caption_paths = [["caption"]]
    if options.caption_columns:
        caption_paths = select_columns(annotations, options._replace(image_column=None), path, report).captions
    elif not any("caption" in annotation for annotation in annotations):
        raise UserError(
            f'the annotations in {path} have no "caption". COCO stores captions in captions_*.json. '
            "To read another key, specify --caption-column."
        )
    image_fields: dict[str, Fields] = {}  # by image id; merged into each annotation of the image
    for image in require_objects(document["images"], path) if document.get("images") else ():
        image_id = parse_image_name(image.get("id"))
        name = str(parse_image_name(image.get("file_name")) or image_id)
        image_fields[str(image_id)] = {"file_name": name}
        if find_exclusion_flag(image):
            image_fields[str(image_id)]["is_excluded"] = True
        yield ImageRecord(image_id, name, [], parse_split_name(str(image.get("split"))))

    def join_annotations() -> Iterator[tuple[str, Fields]]:
        file_name = path.name
        for number, annotation in enumerate(annotations, 1):
            image_id = parse_image_name(annotation.get("image_id"))
            record = annotation | (image_fields.get(str(image_id)) or {"file_name": image_id})
            if "is_valid" in record:  # in an annotation, this key is a flag, not fastai's split column
                record["valid"] = record["is_valid"]
            yield f"{file_name} annotation {number}", record

    yield from convert_rows(join_annotations(), Columns("image_id", "file_name", caption_paths, None), report)
