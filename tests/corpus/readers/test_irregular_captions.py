"""Irregular caption files are read correctly, or rejected with the line, the value and the fix."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duelcap.corpus.readers.captions import read_captions
from duelcap.corpus.readers.columns import ReaderOptions
from duelcap.corpus.readers.records import SkipReport
from duelcap.errors import UserError

CAPTIONS = {
    "owl.jpg": ["An owl sits on the barn's roof", "A grey owl turns its head"],
    "van.jpg": ["A white van is parked uphill", 'A van with "Fresh fish" on its door'],
    "elm.jpg": ["An old elm shades the lane", "A tall tree stands in fog"],
}
PAIRS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]


def format_table(rows, delimiter=","):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return output.getvalue()


class CaptionReader:
    def __init__(self, directory):
        self.directory = directory

    def __call__(self, content, **options):
        """Return {image name: captions} for a string or a JSON value."""
        path = self.directory / "captions.txt"
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        return {record.name: record.texts for record in self.read_records(path, **options)}

    def read_records(self, path, **options):
        skip_report = SkipReport()
        records = read_captions(path, ReaderOptions(**options), skip_report)
        self.notes, self.skipped = " ".join(skip_report.notes), [skip["image"] for skip in skip_report.skipped]
        return records


@pytest.fixture
def read_content(tmp_path):
    return CaptionReader(tmp_path)


@pytest.mark.parametrize("delimiter", ["\t", ",", "|"])
@pytest.mark.parametrize("header", [(), ("image", "number", "caption", "score")], ids=["no header", "header"])
@pytest.mark.parametrize("row_index", [0, 3, 5])
@pytest.mark.parametrize("missing_index", [1, 3])
def test_row_missing_numeric_cell_keeps_caption(delimiter, header, row_index, missing_index, read_content):
    rows = [[name, index % 2, text, f"0.{index}5"] for index, (name, text) in enumerate(PAIRS)]
    del rows[row_index][missing_index]
    assert read_content(format_table([header, *rows], delimiter)) == CAPTIONS


def test_row_without_a_caption_does_not_use_its_score(read_content):
    rows = [("owl.jpg", 0.5), *((name, text, 0.9) for name, text in PAIRS)]
    assert read_content(format_table(rows, "\t")) == CAPTIONS
    assert "Skipped 1 captions" in read_content.notes


def test_leading_number_of_a_caption_is_not_a_caption_number(read_content):
    assert read_content("a.jpg|0|A dog runs\nb.jpg|2 dogs run\nc.jpg|0|A cat sits\n")["b.jpg"] == ["2 dogs run"]


def test_note_column_does_not_replace_empty_caption(read_content):
    rows = [
        ("image", "note", "caption"),
        *((name, "ok", text) for name, text in PAIRS),
        ("owl.jpg", "far too dark", ""),
    ]
    assert read_content(format_table(rows)) == CAPTIONS


def test_first_row_without_a_suffix_is_not_a_header(read_content):
    assert read_content(format_table([("fox", "A fox crosses the road"), *PAIRS])) == {
        "fox": ["A fox crosses the road"],
        **CAPTIONS,
    }


def test_row_with_a_column_name_as_its_value_is_not_a_header(read_content):
    assert read_content("image_id,medium,caption\n1,photo,A dog runs\n2,ink,A cat sits\n") == {
        "1": ["A dog runs"],
        "2": ["A cat sits"],
    }


def test_unquoted_commas_in_most_rows_are_punctuation(read_content):
    expected = {"a.jpg": ["A dog, running"], "b.jpg": ["Berlin, 1989"], "c.jpg": ["A cat"], "d.jpg": ["Row 1,200"]}
    assert read_content("".join(f"{name},{text}\n" for name, (text,) in expected.items())) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image\tcaption\na.jpg\tA dog\nb.jpg\tA cat\t0.8\n", r"line 3 has 3 cells, not 2; the last is '0.8'"),
        ("a.jpg,A dog,alice\nb.jpg,A cat\nc.jpg,A cow\n", r"line 1 has 3 cells, not 2; the last is 'alice'"),
        ("image,caption\na.jpg,A dog, b.jpg, A cat\n", r"line 2 has 4 cells"),
        ('image,caption\na.jpg,"A dog\nruns", a cat\n', r"line 2 has 3 cells"),
        (
            "image,author,caption\na.jpg,Ann,A dog runs\nb.jpg,A cat sits\n",
            r"line 3 has 2 cells.*A cat sits.*Add a ','",
        ),
        ("image,caption,note\na.jpg,A dog,\nb.jpg,A cat, asleep,\n", r"line 3: 'asleep'.*quotes"),
        ("image,caption,score\na.jpg,A dog,1\nb.jpg,A cat, asleep\nc.jpg,A cow,2\n", r"line 3: 'asleep'.*quotes"),
    ],
)
def test_ambiguous_row_is_rejected(text, message, read_content):
    with pytest.raises(UserError, match=message):
        read_content(text)


def test_caption_column_that_is_empty_in_the_first_rows_is_read(read_content):
    rows = [("image", "caption_1", "caption_2"), *((f"{index}.jpg", "A dog") for index in range(150))]
    assert read_content(format_table([*rows, ("last.jpg", "A cat", "A kitten")]))["last.jpg"] == ["A cat", "A kitten"]


SERIALIZERS = {
    "json": json.dumps,
    "indented json": lambda texts: json.dumps(texts, indent=1),
    "fenced json": lambda texts: f"```json\n{json.dumps({'captions': texts})}\n```",
    "list": repr,
    "tuple": lambda texts: repr(tuple(texts)),
    "bytes": lambda texts: repr([text.encode() for text in texts]),
    "missing values": lambda texts: repr([None, *texts, float("nan")]),
    "scored": lambda texts: repr([(text, -0.5) for text in texts]),
    "numpy str": lambda texts: str(np.array(texts, object)),
    "numpy repr": lambda texts: repr(np.array(texts)),
    "numpy column": lambda texts: str(np.array(texts)[:, None]),
    "numpy scalars": lambda texts: repr(list(np.array(texts))),
    "numpy objects": lambda texts: str(np.array([{"raw": text, "tokens": np.array(["x"], object)} for text in texts])),
    "dict": lambda texts: repr({"text": "EXIT", "captions": texts, "ok": True}),
    "numbered keys": lambda texts: json.dumps({f"caption_{index}": text for index, text in enumerate(texts)}),
    "pipeline output": lambda texts: repr([{"generated_text": text} for text in texts]),
    "nested": lambda texts: json.dumps({"description": {"tags": ["x"], "captions": [{"text": t} for t in texts]}}),
}


@pytest.mark.parametrize("serializer", SERIALIZERS)
def test_container_in_a_cell_is_parsed(serializer, read_content):
    rows = [(name, SERIALIZERS[serializer](texts)) for name, texts in CAPTIONS.items()]
    assert read_content(format_table([("image", "caption"), *rows])) == CAPTIONS


def test_serialized_containers_round_trip(read_content):
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(st.text("ab '\"\\,.[]{}:é狗😀", max_size=40), min_size=1, max_size=6),
        st.sampled_from(list(SERIALIZERS)),
    )
    def check_round_trip(fragments, serializer):
        texts = [" ".join(f"x{fragment}x".split()) for fragment in fragments]
        assert read_content(format_table([("image", "caption"), ("a.jpg", SERIALIZERS[serializer](texts))])) == {
            "a.jpg": texts
        }

    check_round_trip()


@pytest.mark.parametrize(
    "text", ["[sic] A dog", '["Stop"] on a sign', '("Stop" in red) on a sign', "[Mill, Kent]", "{a dog}", "[1] 'A dog'"]
)
def test_bracketed_text_is_not_parsed_as_container(text, read_content):
    assert read_content(format_table([("image", "caption"), ("a.jpg", text)])) == {"a.jpg": [text]}


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (np.array2string(np.array(["A dog"] * 9), threshold=4), r"A dog.*'\.\.\.'.*tolist"),
        ("['A dog runs', 'A brown d...", "A brown d.*incomplete"),
        ("['The farmer's dog']", "farmer.*malformed"),
        ("['A dog''A cat']", "malformed"),
        ('{"error": "rate limit exceeded"}', "rate limit.*--caption-column caption.KEY"),
        ("[" * 2000 + "'A dog'" + "]" * 2000, "malformed"),
    ],
    ids=["elided", "truncated", "unescaped", "adjacent", "unknown key", "deep"],
)
def test_unreadable_container_is_rejected(cell, message, read_content):
    with pytest.raises(UserError, match=f"line 3: .*{message}"):
        read_content(format_table([("image", "caption"), ("a.jpg", "A dog"), ("b.jpg", cell)]))


def test_caption_column_selects_a_nested_key(read_content):
    rows = [(name, json.dumps({"en": text, "de": "Ein Bild"})) for name, text in PAIRS]
    assert read_content(format_table([("image", "answer"), *rows]), caption_columns=["answer.en"]) == CAPTIONS


def test_missing_value_markers_are_not_captions(read_content):
    assert read_content(format_table([*PAIRS, ("owl.jpg", "nan"), ("van.jpg", "#N/A")])) == CAPTIONS
    assert "Skipped 2 captions" in read_content.notes


def test_ansi_escape_sequences_are_removed(read_content):
    assert read_content({"a.jpg": ["\x1b[1;32mA dog\x1b[0m\x00"]}) == {"a.jpg": ["A dog"]}


def test_html_tags_are_reported(read_content):
    assert read_content({"a.jpg": ["A dog", "A <b>cat</b>"]}) == {"a.jpg": ["A dog", "A <b>cat</b>"]}
    assert "1 captions have HTML tags" in read_content.notes


def test_coco_file_name_is_stripped(read_content):
    document = {"images": [{"id": 1, "file_name": " a.jpg "}], "annotations": [{"image_id": 1, "caption": "A dog"}]}
    assert read_content(document) == {"a.jpg": ["A dog"]}


def group_annotations(records):
    return {name: [record for record in records if record["image_id"] == name] for name in CAPTIONS}


CONTAINERS = {
    "coco": lambda records: {"images": [{"id": name, "file_name": name} for name in CAPTIONS], "annotations": records},
    "list": lambda records: records,
    "table": lambda records: format_table([records[0], *(record.values() for record in records)]),
    "mapping": group_annotations,
    "karpathy": lambda records: {
        "images": [{"filename": name, "sentences": group} for name, group in group_annotations(records).items()]
    },
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("key", "included", "excluded"),
    [("is_rejected", False, True), ("isPrecanned", 0, 1), ("approved", "yes", "no"), ("status", "done", "Spam")],
)
def test_flagged_annotations_are_skipped_with_count(container, key, included, excluded, read_content):
    records = [{"image_id": name, "caption": text, key: included, "text_detected": True} for name, text in PAIRS]
    records.insert(1, {"image_id": "owl.jpg", "caption": "buy cheap shoes", key: excluded, "text_detected": False})
    assert read_content(CONTAINERS[container](records)) == CAPTIONS
    assert f"1 with {key}={str(excluded).lower()}" in read_content.notes


def test_is_valid_column_excludes_nothing(read_content):
    rows = [(name, text, name == "elm.jpg") for name, text in PAIRS]
    assert read_content(format_table([("image", "caption", "is_valid"), *rows])) == CAPTIONS
    assert "'is_valid'" in read_content.notes


def test_caption_column_applies_to_coco_annotations(read_content):
    records = [{"image_id": name, "caption": "Ein Bild", "english": text} for name, text in PAIRS]
    assert read_content(CONTAINERS["coco"](records), caption_columns=["english"]) == CAPTIONS


def build_annotation(texts, from_name="caption", was_cancelled=False, **value):
    result = {"from_name": from_name, "to_name": "image", "type": "textarea", "value": {"text": texts, **value}}
    choice = {"from_name": "quality", "type": "choices", "value": {"choices": ["Good"]}}
    return {"result": [choice, result], "was_cancelled": was_cancelled, "created_at": "2025-05-01T08:00:00Z"}


def build_task(name, annotations):
    return {
        "id": 1,
        "data": {"photo_url": f"/data/local-files/?d={name.replace('l', '%6C')}", "caption": "An imported draft"},
        "annotations": annotations,
        "predictions": [build_annotation(["A model wrote this"])],
        "created_at": "2025-05-01T08:00:00Z",
    }


def test_label_studio_export_reads_only_submitted_whole_image_text(read_content):
    unread = [build_annotation(["Skipped"], was_cancelled=True), build_annotation(["A region"], x=1, y=2)]
    tasks = [
        build_task(name, [*(build_annotation([text]) for text in texts), *unread]) for name, texts in CAPTIONS.items()
    ]
    assert read_content([*tasks, build_task("new.jpg", [])]) == CAPTIONS
    assert read_content.skipped == ["new.jpg"]
    assert "3 with was_cancelled=true" in read_content.notes
    assert "4 Label Studio predictions" in read_content.notes
    assert read_content(tasks[0]) == {"owl.jpg": CAPTIONS["owl.jpg"]}


def test_label_studio_text_areas_are_columns(read_content):
    tasks = [
        build_task(name, [build_annotation(texts, "english"), build_annotation(["Ein Bild"], "german")])
        for name, texts in CAPTIONS.items()
    ]
    with pytest.raises(UserError, match=r"'english', 'german'.*'caption'.*--caption-column"):
        read_content(tasks)
    assert read_content(tasks, caption_columns=["english"]) == CAPTIONS


def test_label_studio_export_without_annotations_is_rejected(read_content):
    tasks = [build_task(name, []) for name in CAPTIONS]
    with pytest.raises(UserError, match="predictions and drafts are not read"):
        read_content(tasks)
    assert read_content(tasks, caption_columns=["caption"]) == {name: ["An imported draft"] for name in CAPTIONS}


def test_metadata_columns_are_not_selected_as_captions(read_content):
    metadata = {"annotator": "ann@example.org", "created_at": "2025-05-01T08:00:00.5Z", "lead_time": 3.5}
    assert (
        read_content([{"captioning": name, "answer": texts, **metadata} for name, texts in CAPTIONS.items()])
        == CAPTIONS
    )
    with pytest.raises(UserError, match="--caption-column"):
        read_content([{"captioning": name, **metadata} for name in CAPTIONS])


@pytest.mark.parametrize("label", ["bird", "garden bird", "鸟", "Describe this image in one sentence"])
def test_label_column_with_caption_name_is_rejected(label, read_content):
    table = format_table([("image", "text", "alt"), *((name, label, text) for name, text in PAIRS)])
    with pytest.raises(UserError, match=f"'text' has '{label}'. 'alt' has .An owl.*--caption-column"):
        read_content(table)
    assert read_content(table, caption_columns=["alt"]) == CAPTIONS


def test_labels_do_not_replace_an_empty_caption_column(read_content):
    with pytest.raises(UserError, match="'caption' has no text"):
        read_content("image,caption,label\na.jpg,,dog\nb.jpg,,cat\n")


def test_named_caption_column_takes_precedence(read_content):
    rows = [(name, text, "bird", "Free for any use under the terms of the licence") for name, text in PAIRS]
    assert read_content(format_table([("image", "caption", "text", "rights"), *rows])) == CAPTIONS
    assert not read_content.notes


def test_unselected_sentence_column_is_reported(read_content):
    read_content(format_table([("image", "caption", "remark"), *((name, text, text[::-1]) for name, text in PAIRS)]))
    assert "not from 'remark'" in read_content.notes


def test_single_word_captions_are_reported(read_content):
    read_content("image,label\na.jpg,dog\nb.jpg,cat\n")
    assert "2 of 2 captions are a single word" in read_content.notes


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"file_name": "a.jpg", "text": "A dog"}', {"a.jpg": ["A dog"]}),
        ('{"Bild": "a.jpg", "Legende": ["A dog"]}', {"a.jpg": ["A dog"]}),
        ('{"image_id": 7, "caption": "A dog"}', {"7": ["A dog"]}),
        ('{"image": "a.jpg", "annotations": [{"caption": "A dog"}]}', {"a.jpg": ["A dog"]}),
        ('{"photo": "A dog", "sketch": "A cat"}', {"photo": ["A dog"], "sketch": ["A cat"]}),
        ('{"a.jpg": "A dog", "a.jpg": "A puppy"}', {"a.jpg": ["A dog", "A puppy"]}),
    ],
)
def test_single_json_object_is_parsed_as_record_or_mapping(text, expected, read_content):
    assert read_content(text) == expected


@pytest.mark.parametrize(
    "expected",
    [
        {"data/train/a.jpg": "train", "data/eval/b.jpg": "test", "data/dev/c.jpg": "val"},
        {"training_data/my_train_set/a.jpg": "train", "training_data/val2017/b.jpg": "val"},
        {"en/train/a.jpg": "train", "de/test/train/b.jpg": "test", "de/extra/c.jpg": None},
        {"train_01.jpg": "train", "shot-test-02.jpg": "test"},
        {"train/a.jpg": "train", "train/test/b.jpg": "train"},
        {"train station/a.jpg": None, "test tube/b.jpg": None, "dogs/c.jpg": None},
        {"vehicles/train/a.jpg": None, "vehicles/car/b.jpg": None},
        {"train_02.jpg": None, "test_01.jpg": None, "contest.jpg": None},
    ],
    ids=lambda expected: next(iter(expected)),
)
def test_reader_infers_splits_from_paths(expected, read_content, tmp_path):
    (tmp_path / "metadata.csv").write_text(
        format_table([("file_name", "text"), *((name, "A dog") for name in expected)])
    )
    assert {record.name: record.split for record in read_content.read_records(tmp_path)} == expected
    assert ("Ignored the split keyword" in read_content.notes) == (not any(expected.values()))


def test_two_metadata_files_in_one_directory_are_rejected(read_content, tmp_path):
    for name in ("metadata.csv", "metadata.jsonl"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"both metadata\.csv and metadata\.jsonl"):
        read_content.read_records(tmp_path)
