"""Defaults that depend on the corpus. `ragged_corpus` has 32 training images, which is one batch."""

import pytest

from duelcap.errors import UserError
from duelcap.monitor.log import read_last_training_row
from duelcap.training.run_setup import open_run


@pytest.mark.parametrize(("recipe_text", "overrides", "update_count", "validation_count"), [
    (None, [], 240, 5),
    (None, ["batch_size=5"], 245, 5),
    (None, ["batch_size=1"], 320, 5),
    (None, ["mle.epochs=10"], 10, 5),
    (None, ["mle={epochs: 4, rate: 0.001}"], 4, 2),
    (None, ["mle.validate_every=10"], 240, 24),
    ("{base: best, mle: {rate: 0.001}}", [], 240, 7),
    ("{base: best, mle: {epochs: 4}}", [], 4, 2),
    ("{base: best, sizes: {small: {mle: {epochs: 4}}}}", [], 4, 2),
])  # fmt: skip
def test_small_corpus_gets_min_updates_unless_epochs_are_set(
    tmp_path, ragged_corpus, recipe_text, overrides, update_count, validation_count
):
    if recipe_text:
        (tmp_path / "custom.yaml").write_text(recipe_text)
    for _ in range(2):  # the second call resumes the run
        run = open_run(
            tmp_path / "run", recipe_text and str(tmp_path / "custom.yaml"), None, ragged_corpus.path, overrides
        )
        run.get_model_path("start").parent.mkdir(exist_ok=True)
        run.get_model_path("start").touch()  # once weights are stored, the settings are immutable
        stage = run.stages[0]
        assert (stage.end, sum(map(stage.should_validate, range(stage.end)))) == (update_count, validation_count)


@pytest.mark.parametrize(("overrides", "update_count"), [([], 240), (["mle.epochs=10"], 10)])
def test_recipe_file_edit_preserves_schedule(tmp_path, ragged_corpus, overrides, update_count):
    recipe_path = tmp_path / "custom.yaml"
    recipe_path.write_text("{base: scst}")
    weights_path = open_run(tmp_path / "run", str(recipe_path), None, ragged_corpus.path, overrides).get_model_path(
        "start"
    )
    weights_path.parent.mkdir()
    weights_path.touch()
    recipe_path.write_text("{base: scst, rl: {rate: 0.002}}")
    run = open_run(tmp_path / "run", str(recipe_path), None, None, [])
    assert (run.stages[0].end, run.recipe.rl.rate) == (update_count, 0.002)


def test_increased_epoch_count_is_logged(tmp_path, ragged_corpus, capsys):
    open_run(tmp_path, "scst", "small", ragged_corpus.path, [])
    assert "mle.epochs=240, not 10" in capsys.readouterr().err


def test_paragraph_captions_are_not_truncated(tmp_path, make_corpus, train_run):
    words = [f"{first}{second}x" for first in "abcdefghijklmn" for second in "abcdefghijklmn"]
    corpus = make_corpus([["a short one"]] + [[" ".join(words)]] * 9)  # an n-gram that occurs in all images has IDF 0
    overrides = ["mle={epochs: 60, validate_every: 60, rate: 0.01, smoothing: 0}", "generator.layers=1", "rl.samples=2"]
    run = train_run(tmp_path, "best", corpus, *overrides)
    assert run.recipe.max_length == 197 and read_last_training_row(run.path)["reward/cider"] > 0.01


@pytest.mark.parametrize(
    ("word_count", "overrides", "message"),
    [(600, [], "max_length=601.*limit is 512"), (196, ["max_length=128"], "makes every reward 0")],
)
def test_open_run_rejects_overlong_captions(tmp_path, make_corpus, word_count, overrides, message):
    with pytest.raises(UserError, match=message):
        open_run(tmp_path, "scst", "tiny", make_corpus([["dog " * word_count]] * 5).path, overrides)


def test_max_length_fits_corpus_unless_overridden(tmp_path, make_corpus, ragged_corpus):
    long_caption_corpus = make_corpus([["猫" * 30]] * 10)
    cases = [(long_caption_corpus, [], 31), (long_caption_corpus, ["max_length=9"], 9), (ragged_corpus, [], 20)]
    for corpus, overrides, expected in cases:
        assert open_run(tmp_path / str(expected), "scst", "tiny", corpus.path, overrides).recipe.max_length == expected


def test_truncated_fraction_is_logged(tmp_path, make_corpus, capsys):
    open_run(tmp_path, "scst", "tiny", make_corpus([["dog " * 12, "a dog"]] * 5).path, ["max_length=10"])
    assert "max_length=10 truncates 50.0% of the training captions" in capsys.readouterr().err
