"""COCO results files: a JSON list of {"image_id", "caption"}, one for each image."""

import json
from collections.abc import Mapping
from pathlib import Path

from ..errors import UserError

ImageId = int | str
_FORMAT_HINT = 'A results file is a JSON list of {"image_id": ..., "caption": "..."}.'


def write_results[Id: ImageId](path: Path, captions: Mapping[Id, str]) -> None:
    """Write `captions` as ASCII JSON, because pycocotools opens the file in the locale's encoding."""
    path.write_text(json.dumps([{"image_id": image_id, "caption": text} for image_id, text in captions.items()]))


def read_results(path: Path) -> dict[ImageId, str]:
    try:
        rows = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON in UTF-8 ({error}). {_FORMAT_HINT}") from error
    if not isinstance(rows, list) or not rows:
        raise UserError(f"{path} contains no results. {_FORMAT_HINT}")
    captions: dict[ImageId, str] = {}
    for row_number, row in enumerate(rows, 1):
        match row:
            case {"image_id": int() | float() | str() as image_id, "caption": str(caption)}:
                if isinstance(image_id, float):  # pandas writes 42 as 42.0
                    image_id = int(image_id) if image_id.is_integer() else str(image_id)
                if image_id in captions:
                    raise UserError(f"{path} has two captions for image {image_id!r}. Keep one for each image.")
                captions[image_id] = caption
            case _:
                raise UserError(f"Entry {row_number} of {path} is {row!r:.100}. {_FORMAT_HINT}")
    return captions
