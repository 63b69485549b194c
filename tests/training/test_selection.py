"""Selection of the best weights, and the association of each score with its settings and weights."""

import json

import pytest
from click.testing import CliRunner

from duelcap import Captioner
from duelcap.commands import cli
from duelcap.configs.recipes import load_recipe
from duelcap.inference.evaluation import evaluate_run
from duelcap.monitor.history import History
from duelcap.monitor.watcher import Watcher
from duelcap.storage.saved_model import SavedModel
from duelcap.training.run_setup import open_run
from duelcap.training.selection import select_metric
from duelcap.training.summary import print_run_summary

BREVITY_REWARD = "def compute_reward(captions):\n    return [-len(text.split()) for text in captions.texts()]\n"
MLE_OVERRIDES = ["mle.epochs=8", "mle.rate=1e-2", "mle.validate_every=8"]


@pytest.mark.parametrize(
    ("recipe", "overrides", "image_count", "expected"),
    [
        ("idgan", [], 1000, "val/CIDEr"),
        ("scgan-literal", [], 1000, "val/CIDEr"),
        ("best", [], 1000, "val/reward"),
        ("best", ["rl.epochs=0"], 1000, "val/CIDEr"),
        ("best", ["select_by=cider"], 1000, "val/CIDEr"),
        ("scst", ["reward.mine:term=1"], 1000, "val/reward"),
        ("scst", [], 5, "val/reward"),
        ("scst", ["select_by=cider"], 1, "val/reward"),
    ],
)
def test_selection_metric_depends_on_reward_terms(recipe, overrides, image_count, expected):
    assert select_metric(load_recipe(recipe, "small", overrides), image_count) == expected


def test_custom_term_determines_best_weights(tmp_path, scenes_corpus, train_run, read_validations, write_reward_module):
    term = write_reward_module(BREVITY_REWARD)
    run = train_run(tmp_path / "run", "scst", scenes_corpus, *MLE_OVERRIDES, f"reward.{term}=1", "rl.rate=1e-2")
    rows, best = read_validations(run), SavedModel(run.path).metadata
    assert rows[-1]["val/CIDEr"] < rows[0]["val/CIDEr"] and best["stage"] == "rl"
    assert best["val/reward"] == max(row["val/reward"] for row in rows)
    assert all(row[f"val/reward/{term}"] == pytest.approx(-row["val/length"]) for row in rows)
    for checkpoint, expected in [("best", best), ("mle", rows[0])]:
        arguments = ["export", str(run.path), "--checkpoint", checkpoint, "--out", str(tmp_path / checkpoint)]
        assert f"stage {expected['stage']} and step {expected['step']}" in CliRunner().invoke(cli, arguments).stderr
        assert (term in (tmp_path / checkpoint / "model.json").read_text()) == (checkpoint == "best")


def test_single_validation_image_selects_by_reward(tmp_path, make_corpus, train_run, read_validations):
    corpus = make_corpus([[f"a {animal} runs"] * 2 for animal in ("dog", "dog", "dog", "cat", "dog")])
    overrides = ["mle.epochs=40", "mle.validate_every=4", "mle.rate=1e-2", "rl.epochs=0"]
    run = train_run(tmp_path, "scst", corpus, *overrides)
    scores = [row["val/reward"] for row in read_validations(run)]
    assert len(corpus.splits["val"]) == 1 and SavedModel(run.path).metadata["val/reward"] == max(scores) > min(scores)


def test_tied_validation_is_not_logged_as_best(tmp_path, ragged_corpus, train_run, read_validations, capsys):
    with Watcher(tmp_path, gauges=False):
        run = train_run(tmp_path, "scst", ragged_corpus, "mle.rate=0", "mle.validate_every=1", "rl.rate=0")
    assert len(read_validations(run)) == 4 and capsys.readouterr().err.count("the best so far") == 1


def test_changed_decoding_settings_apply_to_all_stored_weights(tmp_path, scenes_corpus, train_run, copy_trained_run):
    run = copy_trained_run(tmp_path / "run", "scst", scenes_corpus, *MLE_OVERRIDES, "rl.epochs=1", "rl.rate=0")
    features = scenes_corpus.load_features(scenes_corpus.splits["val"], run.recipe.generator.view)
    original = Captioner.load(run.path).caption_features(features)
    open_run(run.path, None, None, None, ["decoding={beam: 5, length_penalty: 0}"])
    scores, details = evaluate_run(run.path, "val", "best", None, False, meteor=False)
    evaluated = [row["caption"] for row in json.loads((run.path / details["results"]).read_text())]
    Captioner.load(run.path).export(tmp_path / "model")
    assert evaluated != original
    for path in (run.path, run.get_model_path("best"), tmp_path / "model"):
        assert Captioner.load(path).caption_features(features) == evaluated
    train_run(run.path, "scst", scenes_corpus, *MLE_OVERRIDES, "rl.epochs=2", "rl.rate=0")
    best = SavedModel(run.path).metadata  # with rl.rate=0 the scores tie, and a tie selects the later step
    assert (best["step"], best["val/CIDEr"]) == (run.step, pytest.approx(scores.values["CIDEr"]))


def test_history_marks_scores_of_superseded_weights(tmp_path, ragged_corpus, train_run, copy_trained_run):
    run = copy_trained_run(tmp_path, "scst", ragged_corpus)
    evaluate_run(run.path, "val", "last", None, False, meteor=False)
    assert list(History(run.path).read_scores()) == ["val-last-beam3 (rl, step 8)"]
    train_run(tmp_path, "scst", ragged_corpus, "rl.epochs=3")
    assert list(History(run.path).read_scores()) == ["val-superseded-beam3 (rl, step 8)"]


def test_open_run_records_changed_reward_source(tmp_path, ragged_corpus, train_run, write_reward_module, capsys):
    term = write_reward_module(BREVITY_REWARD)
    run = train_run(tmp_path / "run", "scst", ragged_corpus, f"reward.{term}=1")
    open_run(run.path, None, None, None, [])
    assert "has changed" not in capsys.readouterr().err
    write_reward_module(BREVITY_REWARD.replace("-len", "len"))
    versions = open_run(run.path, None, None, None, []).reward_sources[term]
    assert [version["step"] for version in versions] == [0, 8] and f"{term} has changed" in capsys.readouterr().err


def test_summary_prints_best_captions_with_references(tmp_path, scenes_corpus, copy_trained_run, capsys):
    run = copy_trained_run(tmp_path, "scst", scenes_corpus, *MLE_OVERRIDES, "rl.epochs=1", "rl.rate=0")
    print_run_summary(run)
    image = scenes_corpus.splits["val"][0]
    [caption] = Captioner.load(run.path).caption([scenes_corpus.picture(image)])
    assert f"model:     {caption}\n    reference: {scenes_corpus.texts(image)[0]}\n" in capsys.readouterr().err
