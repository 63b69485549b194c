"""The record of one input image, and the report of skipped images and rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import UserError

SPLITS = {
    "train": ("train", "training", "restval"),
    "val": ("val", "dev", "valid", "validation", "development"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SPLIT_BY_ALIAS = {alias: split for split, aliases in SPLITS.items() for alias in aliases}
# `prepare` fails if it skips more than both of these, or more than half of the input.
MAX_SKIPPED_FRACTION, MAX_SKIPPED_COUNT = 0.1, 5
ALLOW_MISSING_ADVICE = "To continue without them, add --allow-missing."


@dataclass
class ImageRecord:
    id: str | int  # as in the caption file
    name: str  # of the image file, as in the caption file
    texts: list[str]
    split: str | None = None
    image_path: Path | None = None
    row: int = -1  # in the feature store
    digest: str = ""  # of the image file or imported regions; set after `row`

    def assign_split(self, split: str | None) -> None:
        if split and self.split not in (None, split):
            raise UserError(f"{self.name} is in two splits, {self.split} and {split}. Assign it to only one.")
        self.split = split or self.split


def parse_split_name(name: str) -> str | None:
    return SPLIT_BY_ALIAS.get(name.strip().lower())


@dataclass
class SkipReport:
    """The unusable images and rows of the input (`skipped`), and other warnings for the user (`notes`)."""

    allow_missing: bool = False
    skipped: list[dict[str, str | int]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    uncaptioned_splits: dict[str, str] = field(default_factory=dict)  # by name, for images with a split but no caption

    def add_skip(self, name: str | int, reason: str, split: str | None = None) -> None:
        """Record a skipped image or row. Pass `split` for an image that will have no ImageRecord."""
        self.skipped.append({"image": name, "reason": reason})
        if split:
            self.uncaptioned_splits[str(name)] = split

    def is_over_limit(self, count: int, total: int) -> bool:
        return not self.allow_missing and count > min(max(MAX_SKIPPED_COUNT, MAX_SKIPPED_FRACTION * total), total / 2)

    def check_skip_count(self, count: int, total: int, problem: str, advice: str) -> None:
        """Raise UserError if the last `count` skips exceed the limit for `total` inputs."""
        if count and (count == total or self.is_over_limit(count, total)):
            first = self.skipped[-count]
            advice += f" {ALLOW_MISSING_ADVICE}" if count < total else ""
            raise UserError(
                f"{count:,} of {total:,} {problem}. The first is {first['image']}: {first['reason']}. {advice}"
            )

    def check_splits(self, records: Sequence[ImageRecord]) -> dict[str, str]:
        """Apply the limit to each split of the input `records`. Return the split of each skipped image, by name."""
        reasons = {str(skip["image"]): skip["reason"] for skip in self.skipped}
        totals = Counter([*(record.split for record in records), *self.uncaptioned_splits.values()])
        missing_images = dict(self.uncaptioned_splits)
        for record in records:
            # Image files are skipped by name, and imported features by id.
            name = record.name if record.name in reasons else str(record.id)
            if record.split and record.row < 0 and name in reasons:
                missing_images[name] = record.split
        for split, count in Counter(missing_images.values()).items():
            is_fatal = count == totals[split] and split != "test"
            if is_fatal or self.is_over_limit(count, totals[split]):
                first = next(name for name, other in missing_images.items() if other == split)
                advice = "Supply them, or omit that split from the input." if is_fatal else ALLOW_MISSING_ADVICE
                raise UserError(
                    f"{count:,} of the {totals[split]:,} images of the {split} split are unusable. "
                    f"The first is {first}: {reasons.get(first, 'it has no caption')}. {advice}"
                )
        return missing_images
