"""`duelcap score`, from files to output."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from pycocotools.coco import COCO

from duelcap.commands import cli
from duelcap.metrics.results import write_results
from duelcap.metrics.scores import score

REFERENCES = {
    7: ["A brown dog runs on the grass.", "The dog, running."],
    12: ["Two cats sleep on a red sofa.", "Cats asleep indoors"],
    30: ["A café at night.", "People sit outside a café"],
}
CAPTIONS = {7: "a dog runs on the grass", 12: "two cats sleep on a", 30: "a café"}
ROWS = [(image, text) for image, texts in REFERENCES.items() for text in texts]
EXPECTED = score(CAPTIONS, REFERENCES, meteor=False)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document = {
        "info": {},
        "images": [{"id": image, "file_name": f"photo{image}.jpg"} for image in REFERENCES],
        "annotations": [{"id": n, "image_id": image, "caption": text} for n, (image, text) in enumerate(ROWS)],
    }
    (tmp_path / "references.json").write_text(json.dumps(document))
    write_results(tmp_path / "results.json", CAPTIONS)
    return tmp_path


def run_score_command(*options, references="references.json"):
    arguments = ["score", "results.json", "--references", references, "--no-meteor", *options]
    return CliRunner().invoke(cli, arguments, catch_exceptions=False)


def test_json_output_equals_python_scores(working_directory):
    assert json.loads(run_score_command("--json").stdout) == EXPECTED.to_json()


def test_table_output_scales_scores_by_100(working_directory):
    table = run_score_command()
    assert "x100" in table.stdout
    assert f"{100 * EXPECTED.values['CIDEr']:.2f}" in table.stdout
    assert "CIDEr is unreliable" in table.stderr


def test_results_file_loads_in_pycocotools(working_directory):
    loaded = COCO("references.json").loadRes("results.json")
    assert {row["image_id"]: row["caption"] for row in loaded.anns.values()} == CAPTIONS


@pytest.mark.parametrize("format_key", [str, float, "photo{}.jpg".format, "val/PHOTO{}.JPG".format])
def test_results_match_references_by_id_or_file_name(working_directory, format_key):
    rows = [{"image_id": format_key(image), "caption": text} for image, text in CAPTIONS.items()]
    (working_directory / "results.json").write_text(json.dumps(rows, ensure_ascii=False), "utf-8-sig")
    assert json.loads(run_score_command("--json").stdout) == EXPECTED.to_json()


def test_score_reads_references_from_csv(working_directory):
    table = "".join(f"{image}.jpg;{text}\r\n" for image, text in ROWS)
    (working_directory / "references.csv").write_text(f"Image;Caption\r\n{table}", "cp1252")
    output = json.loads(run_score_command("--json", "--encoding", "cp1252", references="references.csv").stdout)
    assert output["CIDEr"] == pytest.approx(EXPECTED.values["CIDEr"])


def test_score_writes_all_optional_outputs(working_directory):
    write_results(working_directory / "baseline.json", dict.fromkeys(CAPTIONS, "zebra"))
    (working_directory / "train.csv").write_text("image,caption\nother.jpg,A café!\n", "utf-8")
    options = "--against", "baseline.json", "--training-captions", "train.csv", "--per-image", "new/per_image.json"
    output = json.loads(run_score_command("--json", *options).stdout)
    assert output["comparison"]["CIDEr"]["difference"] == output["CIDEr"]
    assert output["diversity"]["novel"] == pytest.approx(2 / 3)
    assert json.loads((working_directory / "new/per_image.json").read_text()) == EXPECTED.rows()
    assert f"+{100 * output['CIDEr']:.2f}" in run_score_command(*options).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[{", "not valid JSON"),
        ("[]", "contains no results"),
        ('{"7": "a dog"}', "contains no results"),
        ('[{"image_id": 7, "caption": null}]', "Entry 1"),
        ('[{"image_id": 7, "caption": "a"}, {"image_id": 7, "caption": "b"}]', "two captions for image 7"),
        ('[{"image_id": 7, "caption": "a"}, {"image_id": "7", "caption": "b"}]', "two captions for image 7"),
        ('[{"image_id": 7, "caption": "a"}, {"image_id": 8, "caption": "b"}]', "no references, such as 8"),
    ],
)
def test_score_rejects_invalid_results_file(working_directory, content, message):
    (working_directory / "results.json").write_text(content)
    result = run_score_command()
    assert result.exit_code == 1
    assert message in result.stderr


def test_per_image_option_does_not_overwrite_input(working_directory):
    original_content = (working_directory / "results.json").read_text()
    assert "would overwrite" in run_score_command("--per-image", "results.json").stderr
    assert (working_directory / "results.json").read_text() == original_content


@pytest.mark.parametrize("content", ["notes", "[]", '[{"image_id": 1, "Bleu_1": 0, "CIDEr": 0, "comment": "mine"}]'])
def test_per_image_option_replaces_only_per_image_output(working_directory, content):
    assert [run_score_command("--per-image", "rows.json").exit_code for _ in range(2)] == [0, 0]
    (working_directory / "rows.json").write_text(content)
    assert "would overwrite" in run_score_command("--per-image", "rows.json").stderr
    assert (working_directory / "rows.json").read_text() == content


def test_score_imports_neither_torch_nor_numba(working_directory):
    """Either import alone takes about as long as scoring a test set."""
    arguments = ["score", "results.json", "--references", "references.json", "--no-meteor"]
    code = f"from duelcap.commands import cli; cli({arguments}, standalone_mode=False)"
    code += "; import sys; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"numpy", "torch", "numba"} & set(output.split()) == {"numpy"}
