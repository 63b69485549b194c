"""The images of a corpus's stored versions, and how a new input differs from them."""

from collections.abc import Sequence
from pathlib import Path

from ...errors import UserError
from ..manifest import CorpusVersion, DamagedCorpusError
from ..readers.records import ImageRecord, SkipReport


def read_stored_records(root: Path, version: CorpusVersion) -> list[ImageRecord]:
    splits = {image: name for name, ids in version.load_splits(root).items() for image in ids.tolist()}
    columns = zip(version.read_images(root), version.load_table(root, "rows").tolist(), version.read_digests(root))
    records = []
    for index, (image, row, digest) in enumerate(columns):
        image_id, image_path = image["id"], image["picture"] and root / image["picture"]
        records.append(ImageRecord(image_id, str(image_id), image["texts"], splits[index], image_path, row, digest))
    return records


class CorpusHistory:
    """The current version's records, and the split of each image in the newest version that contains it."""

    def __init__(self, root: Path, versions: Sequence[CorpusVersion], notes: list[str]) -> None:
        self.root, self._notes = root, notes
        self._missing_images = versions[0].missing_images if versions else {}
        self._records: list[ImageRecord] = []
        self._splits: dict[tuple[str | None, str | None], str | None] = {}  # by id and digest, or by one of them
        for version in versions:
            try:
                records = read_stored_records(root, version)
            except DamagedCorpusError:
                notes.append(f"Ignored the splits of version {version.fingerprint}, whose tables are damaged.")
                continue
            self._records = self._records or records
            for record in records:
                for key in self._list_keys(record):
                    self._splits.setdefault(key, record.split)

    @staticmethod
    def _list_keys(record: ImageRecord) -> list[tuple[str | None, str | None]]:
        return [(str(record.id), record.digest), (None, record.digest), (str(record.id), None)]

    def find_split(self, record: ImageRecord) -> str | None:
        """Return the stored split of the image with this content or, if it was edited, with this id."""
        return next(filter(None, map(self._splits.get, self._list_keys(record))), None)

    def merge_records(self, records: list[ImageRecord]) -> list[ImageRecord]:
        """Add the stored captions to `records`, and return the stored records whose ids are not in `records`."""
        stored_by_id = {str(record.id): record for record in self._records}
        for record in records:
            if stored := stored_by_id.pop(str(record.id), None):
                if stored.digest != record.digest:
                    raise UserError(
                        f"{self.root} already has a different image with the id {record.id}. "
                        "Rename one of them, or prepare the complete data set without --append."
                    )
                stored_texts = set(stored.texts)
                record.texts = stored.texts + [text for text in record.texts if text not in stored_texts]
        return list(stored_by_id.values())

    def select_missing_images(self, records: Sequence[ImageRecord]) -> dict[str, str]:
        """Return the images that the current version records as skipped and that `records` do not supply."""
        names = {name for record in records for name in (record.name, str(record.id))}
        return {name: split for name, split in self._missing_images.items() if name not in names}

    def check_removals(self, records: Sequence[ImageRecord], skip_report: SkipReport) -> None:
        """Raise UserError if `records` lack an image of the current version."""
        if removed := subtract_records(self._records, records):
            reasons = {str(skip["image"]): f" ({skip['reason']})" for skip in skip_report.skipped}
            raise UserError(
                f"{len(removed):,} of the {len(self._records):,} images in {self.root} are not in this input, "
                f"such as {removed[0].name}{reasons.get(removed[0].name, '')}. The corpus is unchanged. "
                "Add --append to keep them or --remove-missing to remove them, or choose another --out."
            )

    def summarize_changes(self, records: Sequence[ImageRecord]) -> dict[str, int]:
        """Return the counts of added and removed images, and report those whose split or content changed."""
        digests = {str(record.id): record.digest for record in self._records}
        if edited := [record for record in records if digests.get(str(record.id)) not in (None, "", record.digest)]:
            self._notes.append(f"{len(edited):,} images have new content, such as {edited[0].name}.")
        if moved := [record for record in records if self.find_split(record) not in (None, record.split)]:
            self._notes.append(
                f"The input moved {len(moved):,} images to another split, such as {moved[0].name} "
                f"({self.find_split(moved[0])} to {moved[0].split})."
            )
        added, removed = subtract_records(records, self._records), subtract_records(self._records, records)
        return {"added": len(added), "removed": len(removed)}


def subtract_records(records: Sequence[ImageRecord], others: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return the `records` that `others` have neither under the same id nor, renamed, with the same content."""
    ids, other_ids = ({str(record.id) for record in group} for group in (records, others))
    renamed_digests = {record.digest for record in others if str(record.id) not in ids}
    return [record for record in records if str(record.id) not in other_ids and record.digest not in renamed_digests]
