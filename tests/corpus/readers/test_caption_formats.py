"""Every supported caption format of one dataset produces the same corpus."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duelcap.corpus.readers.columns import ReaderOptions
from duelcap.corpus.readers.delimited import read_table
from duelcap.corpus.readers.records import SkipReport


def list_captions(captions_by_name):
    return [(name, number, text) for name, texts in captions_by_name.items() for number, text in enumerate(texts)]


def format_table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def format_kaggle(captions_by_name, header=("image", "caption"), **dialect):
    return format_table([header, *((name, text) for name, _, text in list_captions(captions_by_name))], **dialect)


def format_token_file(captions_by_name, separator="\t"):
    return "".join(f"{name}#{number}{separator}{text}\n" for name, number, text in list_captions(captions_by_name))


def format_flickr30k(captions_by_name):
    lines = [f"{name}| {number}| {text}" for name, number, text in list_captions(captions_by_name)]
    lines[0] = lines[0].replace("| 0| ", "| 0   ")
    return "\n".join(["image_name| comment_number| comment", *lines])


def format_coco(captions_by_name):
    ids = {name: int(name[-7:-4]) for name in captions_by_name}
    annotations = [
        {"image_id": ids[name], "id": number, "caption": text.replace(" ", "\n", 1)}
        for name, number, text in sorted(list_captions(captions_by_name), key=lambda pair: pair[1])
    ]
    images = [{"id": ids[name], "file_name": name} for name in reversed(captions_by_name)]
    return json.dumps({"info": {}, "images": images, "annotations": annotations})


def format_karpathy(captions_by_name, splits=None):
    images = [
        {
            "filepath": "val2014",
            "sentids": [1, 2],
            "filename": name,
            "imgid": number,
            "cocoid": int(name[-7:-4]),
            "sentences": [{"tokens": ["unused"], "raw": text, "imgid": number} for text in texts],
            **({"split": splits[number]} if splits else {}),
        }
        for number, (name, texts) in enumerate(captions_by_name.items())
    ]
    return json.dumps({"images": images, "dataset": "coco"})


def format_jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


FORMATS = {
    "karpathy": format_karpathy,
    "coco": format_coco,
    "coco results": lambda data: json.dumps(
        [{"image_id": int(n[-7:-4]), "caption": t} for n, _, t in list_captions(data)]
    ),
    "jsonl of lists": lambda data: format_jsonl({"file_name": name, "text": texts} for name, texts in data.items()),
    "jsonl with any column": lambda data: format_jsonl(
        {"file_name": n, "Legende": t} for n, _, t in list_captions(data)
    ),
    "token": format_token_file,
    "token with spaces": lambda data: format_token_file(data, " "),
    "flickr30k": format_flickr30k,
    "kaggle": format_kaggle,
    "semicolons": lambda data: format_kaggle(data, delimiter=";"),
    "tabs": lambda data: format_kaggle(data, delimiter="\t"),
    "all quoted": lambda data: format_kaggle(data, quoting=csv.QUOTE_ALL),
    "never quoted": lambda data: "image,caption\n" + "".join(f"{n},{t}\n" for n, _, t in list_captions(data)),
    "no header": lambda data: format_kaggle(data, header=()),
    "header case": lambda data: format_kaggle(data, header=("File Name ", " CAPTION")),
    "german header": lambda data: format_kaggle(data, header=("Bild", "Beschreibung"), delimiter=";"),
    "title": lambda data: "Holiday captions, final\n,\n" + format_kaggle(data),
    "caption first": lambda data: format_table([("text", "image"), *((t, n) for n, _, t in list_captions(data))]),
    "pandas index": lambda data: format_table(
        [("", "image", "caption"), *((k, n, t) for n, k, t in list_captions(data))]
    ),
    "numbered columns": lambda data: format_table(
        [("image", "caption_1", "caption_2", "caption_3"), *((n, *t) for n, t in data.items())]
    ),
    "list in a cell": lambda data: format_table([("file_name", "raw"), *((n, repr(t)) for n, t in data.items())]),
    "line breaks": lambda data: format_kaggle({n: [t.replace(" ", "\n", 1) for t in data[n]] for n in data}),
    "other line separators": lambda data: format_token_file(
        {n: [t.replace(" ", "\u2028", 1) for t in data[n]] for n in data}
    ),
    "windows paths": lambda data: format_kaggle({f"C:\\Data\\{name.upper()}": texts for name, texts in data.items()}),
}
TEXT_VARIANTS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n\n"),
}


@pytest.fixture(scope="module")
def reference_fingerprints():
    """A cache by caption file content, so that the reference corpus is prepared once for all formats."""
    return {}


@pytest.fixture
def reference_fingerprint(reference_fingerprints, caption_file, prepare_command):
    if (content := caption_file.read_bytes()) not in reference_fingerprints:
        reference_fingerprints[content] = prepare_command.build_corpus(caption_file).fingerprint
    return reference_fingerprints[content]


@pytest.mark.parametrize("name", FORMATS)
def test_formats_produce_identical_fingerprint(
    name, captions_by_name, reference_fingerprint, prepare_command, tmp_path
):
    for variant, transform in TEXT_VARIANTS.items():
        path = tmp_path / "captions.txt"
        path.write_bytes(transform(FORMATS[name](captions_by_name)).encode())
        fingerprint = prepare_command.build_corpus(path).fingerprint
        assert (fingerprint, prepare_command.skipped) == (reference_fingerprint, {}), variant


def test_corpus_maps_images_to_captions(captions_by_name, caption_file, prepare_command):
    corpus = prepare_command.build_corpus(caption_file)
    assert {corpus.picture(image).name: corpus.texts(image) for image in range(len(corpus))} == captions_by_name
    assert prepare_command.summary["captions"] == len(list_captions(captions_by_name))
    assert prepare_command.summary["tokens"] == sum(
        len(corpus.vocabulary.encode(text)) for *_, text in list_captions(captions_by_name)
    )


def test_fingerprint_depends_on_caption_text(captions_by_name, caption_file, prepare_command):
    original = prepare_command.build_corpus(caption_file).fingerprint
    caption_file.write_text(json.dumps(captions_by_name).replace("size 3", "size 4"))
    assert prepare_command.build_corpus(caption_file).fingerprint != original


def test_reader_finds_sidecar_files_in_nested_directories(captions_by_name, caption_file, prepare_command, tmp_path):
    expected = prepare_command.build_corpus(caption_file).fingerprint
    for number, (name, texts) in enumerate(captions_by_name.items()):
        directory = tmp_path / "images" / f"day {number // 2}"
        directory.mkdir(exist_ok=True)
        (tmp_path / "images" / name).rename(directory / f"photo {number % 2}.PNG")
        (directory / f"photo {number % 2}.txt").write_text("\r\n".join(texts) + "\n\n", "utf-8-sig")
    assert prepare_command.build_corpus(tmp_path / "images").fingerprint == expected


def test_reader_infers_splits_from_imagefolder_directories(captions_by_name, prepare_command, tmp_path):
    names = list(captions_by_name)
    for split, members in {"train": names[:9], "validation": names[9:]}.items():
        directory = tmp_path / "images" / split
        directory.mkdir()
        for number, name in enumerate(members):
            shutil.move(tmp_path / "images" / name, directory / f"{number}.png")
        records = (
            {"file_name": f"{number}.png", "text": captions_by_name[name]} for number, name in enumerate(members)
        )
        (directory / "metadata.jsonl").write_text(format_jsonl(records), "utf-8")
    corpus = prepare_command.build_corpus(tmp_path / "images")
    assert {corpus.get_image_id(image): corpus.texts(image) for image in corpus.splits["val"]} == {
        f"validation/{number}.png": captions_by_name[name] for number, name in enumerate(names[9:])
    }


def test_karpathy_reader_preserves_split_membership(captions_by_name, prepare_command, tmp_path):
    path = tmp_path / "dataset_coco.json"
    path.write_text(format_karpathy(captions_by_name, ["train"] * 4 + ["restval"] * 3 + ["val"] * 3 + ["test"] * 2))
    corpus = prepare_command.build_corpus(path)
    assert prepare_command.summary["images"] == {"train": 7, "val": 3, "test": 2}
    assert {corpus.get_image_id(image) for image in corpus.splits["test"]} == {110, 111}


def test_utf16_file_requires_encoding_option(captions_by_name, caption_file, prepare_command, tmp_path):
    path = tmp_path / "captions.csv"
    path.write_text(format_kaggle(captions_by_name), "utf-16")
    assert "--encoding" in prepare_command.get_error(path)
    assert (
        prepare_command.build_corpus(path, "--encoding", "utf-16").fingerprint
        == prepare_command.build_corpus(caption_file).fingerprint
    )


def test_two_text_columns_require_caption_column_option(captions_by_name, caption_file, prepare_command, tmp_path):
    path = tmp_path / "captions.csv"
    path.write_text(
        format_table(
            [("image", "german", "english"), *((n, "Punkt", t) for n, _, t in list_captions(captions_by_name))]
        ),
        "utf-8",
    )
    assert "--caption-column" in prepare_command.get_error(path)
    assert "'german'" in prepare_command.get_error(path, "--caption-column", "french")
    assert (
        prepare_command.build_corpus(path, "--caption-column", "English").fingerprint
        == prepare_command.build_corpus(caption_file).fingerprint
    )


def test_read_table_parses_numeric_ids_as_integers():
    records = read_table("image_id,caption\n42,A\n43.0,B\n007,C", Path("t.csv"), ReaderOptions(), SkipReport())
    assert [record.id for record in records] == [42, 43, "007"]


def test_unmatched_quote_does_not_merge_rows():
    text = 'image,caption\na.jpg,"An open quote\nb.jpg,A cat\nc.jpg,A closing quote"\n'
    assert parse_table(text) == [("a.jpg", '"An open quote'), ("b.jpg", "A cat"), ("c.jpg", 'A closing quote"')]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("Dear diary\n", "neither JSON nor a table"),
        ("image,caption\n", "contains no captions"),
        ("[]", "contains no captions"),
        ('{"images": [{"filename": "a.jpg"', "not valid JSON"),
        ('{"images": [1, 2]}', "list of objects"),
        ('{"images": [], "annotations": [{"bbox": []}]}', 'have no "caption"'),
        ("image,caption,split\na.jpg,A dog,trian\n", "line 2: the split 'trian'"),
        ("image,caption,split\na.jpg,A dog,train\na.jpg,A dog,val\n", "a.jpg is in two splits"),
        ("caption,image\nA dog,a.jpg\nA dog, a cat,b.jpg\n", "line 3 has 3 cells"),
        ("image_id,image,caption\n1,a.jpg,A dog\n1,b.jpg,A cat\n", "both a.jpg and b.jpg"),
        pytest.param("image,caption\na.jpg," + "dog " * 3000, "the limit is 10,000", id="long"),
    ],
)
def test_prepare_reports_cause_of_invalid_caption_file(text, message, captions_by_name, prepare_command, tmp_path):
    (tmp_path / "bad.txt").write_text(text)
    assert message in prepare_command.get_error(tmp_path / "bad.txt")


def parse_table(text):
    records = read_table(text, Path("table.csv"), ReaderOptions(), SkipReport())
    return [(record.name, text) for record in records for text in record.texts]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text('ab é狗,;|\t"\n#', max_size=12), min_size=1, max_size=5), st.sampled_from(",;|\t"))
def test_read_table_round_trips_csv_writer_output(texts, separator):
    rows = [(f"{number}.jpg", f"x{text}x") for number, text in enumerate(texts)]
    actual = parse_table(format_table([("image", "caption"), *rows], delimiter=separator))
    assert [(name, text.split()) for name, text in actual] == [(name, text.split()) for name, text in rows]
