"""Reading a caption file or directory, whose format is detected from its content."""

import re
from collections.abc import Iterator
from pathlib import Path

from ...errors import UserError
from ...metrics.scores import MAX_CAPTION_CHARACTERS
from ...metrics.tokenizer import tokenize
from ..file_listing import IMAGE_SUFFIXES, walk_files
from .columns import ReaderOptions, read_text
from .delimited import read_table
from .json_records import read_json
from .path_splits import infer_path_splits
from .records import ImageRecord, SkipReport

ANSI_ESCAPE_OR_NUL = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\x00")
HTML_TAG = re.compile(r"</(?:a|b|i|p|em|div|span|strong)>|<br ?/?>", re.IGNORECASE)
METADATA_FILES = ("metadata.jsonl", "metadata.csv")


def read_captions(path: Path, options: ReaderOptions, report: SkipReport) -> list[ImageRecord]:
    """Return one record for each image that has a caption of at least one word."""
    records_by_id: dict[str, ImageRecord] = {}
    for fragment in (read_directory if path.is_dir() else read_caption_file)(path, options, report):
        record = records_by_id.setdefault(str(fragment.id), ImageRecord(fragment.id, fragment.name, []))
        if record.name != fragment.name:
            raise UserError(
                f"{path} assigns the id {fragment.id} to both {record.name} and {fragment.name}. "
                "In a table, --image-column selects the file name as the id."
            )
        record.assign_split(fragment.split)
        record.texts += map(normalize_caption, fragment.texts)

    unparsed_count, empty_count = len(report.skipped), 0
    for record in records_by_id.values():
        if (length := max(map(len, record.texts), default=0)) > MAX_CAPTION_CHARACTERS:
            raise UserError(
                f"{record.name} has a caption of {length:,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}"
            )
        nonempty_texts = [text for text in record.texts if any(map(str.isalpha, text)) or tokenize(text)]
        empty_count += len(record.texts) - len(nonempty_texts)
        record.texts = nonempty_texts
        if not nonempty_texts:
            report.add_skip(record.name, "it has no caption", record.split)
    if empty_count:
        report.notes.append(f"Skipped {empty_count:,} captions that contain no word.")
    if not records_by_id:
        raise UserError(f"{path} contains no captions")
    advice = "Check that it is complete, or select the columns with --image-column and --caption-column."
    total = len(records_by_id) + unparsed_count
    report.check_skip_count(len(report.skipped), total, f"images or rows of {path} are unusable", advice)
    report.notes += describe_suspect_captions([text for record in records_by_id.values() for text in record.texts])
    return [record for record in records_by_id.values() if record.texts]


def normalize_caption(text: str) -> str:
    """Collapse whitespace, and remove NUL padding and ANSI escape sequences."""
    return " ".join((text if text.isprintable() else ANSI_ESCAPE_OR_NUL.sub("", text)).split())


def describe_suspect_captions(texts: list[str]) -> Iterator[str]:
    """Yield warnings if `texts` are mostly single words, or contain HTML tags."""
    words = [text for text in texts if " " not in text and text.isascii()]
    if 2 * len(words) > len(texts):
        yield (
            f"{len(words):,} of {len(texts):,} captions are a single word, such as {words[0][:60]!r}. "
            "If these are labels or tokens, select another column with --caption-column."
        )
    if html_texts := [text for text in texts if "<" in text and HTML_TAG.search(text)]:
        yield f"{len(html_texts):,} captions have HTML tags, which are read as text, such as {html_texts[0][:60]!r}."


def read_directory(directory: Path, options: ReaderOptions, report: SkipReport) -> Iterator[ImageRecord]:
    """Read a Hugging Face ImageFolder, or images with sidecar text files. Infer missing splits from the paths."""
    files = list(walk_files(directory))
    metadata_files: dict[Path, Path] = {}
    for file in files:
        if file.name.lower() in METADATA_FILES and metadata_files.setdefault(file.parent, file) != file:
            raise UserError(f"{file.parent} has both {metadata_files[file.parent].name} and {file.name}. Remove one.")
    records = [] if metadata_files else list(read_sidecars(directory, files, options))
    for parent, file in metadata_files.items():
        records += [(parent, record) for record in read_caption_file(file, options, report)]
    names = [(parent.relative_to(directory) / record.name).as_posix() for parent, record in records]
    splits = infer_path_splits([name for name, (_, record) in zip(names, records) if not record.split], report)
    for name, (_, record) in zip(names, records):
        image_id = name if record.id == record.name else record.id
        yield ImageRecord(image_id, name, record.texts, record.split or splits.get(name))


def read_sidecars(directory: Path, files: list[Path], options: ReaderOptions) -> Iterator[tuple[Path, ImageRecord]]:
    sidecar_by_stem = {str(file.with_suffix("")): file for file in files if file.suffix.lower() == ".txt"}
    stems = {file: (str(file), str(file.with_suffix(""))) for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    # Case is ignored only if no image matches exactly: A.txt is not the caption of both A.png and a.png.
    image_stems = {stem for pair in stems.values() for stem in pair}
    sidecar_by_casefold = {stem.casefold(): file for stem, file in sidecar_by_stem.items() if stem not in image_stems}

    def find_sidecar(stem: str) -> Path | None:
        return sidecar_by_stem.get(stem) or sidecar_by_casefold.get(stem.casefold())

    sidecar_by_image = {image: find_sidecar(name) or find_sidecar(stem) for image, (name, stem) in stems.items()}
    if not any(sidecar_by_image.values()):
        raise UserError(f"{directory} has neither {' nor '.join(METADATA_FILES)} nor images with .txt sidecar files")
    for image, sidecar in sidecar_by_image.items():
        lines = read_text(sidecar, options.encoding).split("\n") if sidecar else []
        yield image.parent, ImageRecord(image.name, image.name, list(filter(str.strip, lines)))


def read_caption_file(path: Path, options: ReaderOptions, report: SkipReport) -> Iterator[ImageRecord]:
    text = read_text(path, options.encoding)
    return (read_json if re.match(r"\s*(\{|\[\s*[{\]])", text) else read_table)(text, path, options, report)
