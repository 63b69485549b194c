"""`evaluate`, `caption`, `export`, `bench` and `Captioner` on a finished run."""

import json
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner
from PIL import Image
from pycocoevalcap.cider.cider import Cider

from duelcap import Captioner, UserError
from duelcap.commands import cli
from duelcap.metrics.tokenizer import tokenize


def invoke_cli(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def invoke_json_command(*arguments):
    result = invoke_cli(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def run_path(tmp_path_factory, scenes_corpus, train_run):
    return train_run(tmp_path_factory.mktemp("run"), "idgan", scenes_corpus, "mle.epochs=8").path


@pytest.fixture(scope="module")
def image_paths(scenes_corpus):
    return [scenes_corpus.picture(image) for image in scenes_corpus.splits["val"]]


@pytest.mark.parametrize("options", [[], ["--beam", 1], ["--rerank", "--checkpoint", "last"]])
def test_caption_command_matches_evaluate_results(run_path, scenes_corpus, image_paths, options):
    scores = invoke_json_command("evaluate", run_path, "--no-meteor", *options)
    captions = invoke_json_command("caption", run_path, *image_paths, *options)
    assert captions == json.loads((run_path / scores["results"]).read_text())
    references = {
        i: [" ".join(tokenize(text)) for text in scenes_corpus.texts(image)]
        for i, image in enumerate(scenes_corpus.splits["val"])
    }
    expected = Cider().compute_score(references, {i: [row["caption"]] for i, row in enumerate(captions)})[0]
    assert scores["CIDEr"] == pytest.approx(expected) and expected > 0.3


def test_export_captions_without_training_dependencies(run_path, image_paths, tmp_path):
    assert invoke_cli("export", run_path, "--out", tmp_path / "model", "--include-training-captions").exit_code == 0
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == ["model.json", "model.safetensors"]
    assert str(run_path.parent) not in (tmp_path / "model" / "model.json").read_text()
    program = (
        "import sys; sys.modules.update(ray=None, redis=None); from duelcap import Captioner;"
        "from duelcap.corpus.store import Corpus; del Corpus.__init__;"
        "print(*Captioner.load(sys.argv[1]).caption(sys.argv[2:]), sep='\\n')"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model", *image_paths], text=True)
    assert output.splitlines() == Captioner.load(run_path).caption(map(Image.open, image_paths))
    assert "other files" in invoke_cli("export", run_path, "--out", tmp_path).output


def test_caption_command_continues_after_unreadable_image(run_path, image_paths, tmp_path):
    for directory in ("one", "two words"):
        (tmp_path / directory).mkdir()
        shutil.copy(image_paths[0], tmp_path / directory / "same.png")
    (tmp_path / "broken.jpg").write_bytes(b"not an image")
    result = invoke_cli("caption", run_path, tmp_path, "--json")
    assert result.exit_code == 1 and "broken.jpg" in result.stderr
    assert [row["image_id"] for row in json.loads(result.stdout)] == ["one/same.png", "two words/same.png"]


def test_attention_map_height_scales_with_caption_length(run_path, image_paths, tmp_path):
    [row] = invoke_json_command("caption", run_path, image_paths[0], "--attention", tmp_path)
    attention_map = Image.open(tmp_path / f"{image_paths[0].name}.attention.png")
    assert attention_map.height > 150 * (len(row["caption"].split()) // 6 + 1)


def test_imported_feature_model_accepts_only_features(ragged_corpus, copy_trained_run, image_paths, tmp_path):
    copy_trained_run(tmp_path, "idgan", ragged_corpus)
    with pytest.raises(UserError, match="imported features"):
        Captioner.load(tmp_path).caption(image_paths)
    captions = {
        str(row["image_id"]): row["caption"]
        for row in invoke_json_command("caption", tmp_path, "--features", ragged_corpus.path.parent / "bu_att")
    }
    expected = json.loads((tmp_path / invoke_json_command("evaluate", tmp_path, "--no-meteor")["results"]).read_text())
    assert len(captions) == len(ragged_corpus)
    assert all(captions[row["image_id"].removesuffix(".jpg")] == row["caption"] for row in expected)


def test_bench_reports_all_phases_without_modifying_checkpoint(run_path):
    checkpoint_bytes = (run_path / "checkpoint.safetensors").read_bytes()
    metrics = invoke_json_command("bench", run_path, "--seconds", 0)
    expected_keys = {f"{phase}_images_per_second" for phase in ("mle", "rl", "beam")} | {"cider_captions_per_second"}
    assert expected_keys < metrics.keys()
    assert metrics["actors_per_learner"] >= 1 and (run_path / "checkpoint.safetensors").read_bytes() == checkpoint_bytes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", "--split", "dev2"], "no split"),
        (["evaluate", "--checkpoint", "mle", "--rerank"], "before the selector"),
    ],
)
def test_invalid_evaluate_option_exits_with_error_message(run_path, arguments, message):
    result = invoke_cli(arguments[0], run_path, *arguments[1:])
    assert result.exit_code == 1 and message in result.stderr


def test_importing_captioner_imports_no_training_code():
    program = "import sys; from duelcap import Captioner; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    forbidden = "ray", "gymnasium", "duelcap.learner", "duelcap.envs", "duelcap.training", "duelcap.actors"
    assert "duelcap.inference.captioner" in modules and not [name for name in modules if name.startswith(forbidden)]
