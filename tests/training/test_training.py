"""Complete runs in one process: learning, resuming and warm starts."""

from itertools import count

import numpy as np
import pytest
import torch

from duelcap import Captioner, UserError
from duelcap.configs.recipes import list_recipe_names
from duelcap.corpus.vocabulary import END
from duelcap.formats import CHECKPOINT_FORMAT, MODEL_FORMAT
from duelcap.storage.checkpoints import load_tensors, select_modules
from duelcap.storage.saved_model import SavedModel
from duelcap.training.local import train_locally
from duelcap.training.run_setup import open_run


@pytest.mark.parametrize(
    ("recipe", "learning_rates"),
    [
        ("scst", ["rl.rate=1e-3"]),
        ("idgan", ["rl.rate=5e-4"]),
        ("scgan", ["mle.rate=1e-2", "rl.rate=1e-3"]),
        ("best", ["rl.rate=1e-3"]),
    ],
)
def test_rl_increases_reward(tmp_path, scenes_corpus, train_run, read_metric, recipe, learning_rates):
    overrides = [
        "mle={epochs: 12, validate_every: 12, smoothing: 0.3}",  # a high-entropy policy, which 78 updates can improve
        "rl={epochs: 6, validate_every: 6, samples: 5}",
        "log_every=13",  # one row per epoch, so that all rows average over the same images
        "precision=auto",
    ]
    run = train_run(tmp_path, recipe, scenes_corpus, *overrides, *learning_rates)
    rewards = read_metric(run, "reward/cider")
    assert len(rewards) == 6 and rewards[-1] > 1.05 * rewards[0]
    assert all(min(read_metric(run, f"reward_spread/{term}")) > 0 for term in run.recipe.reward)
    assert run.is_finished


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("idgan", ["generator.kind=glra"]),
        ("scgan", ["generator.kind=updown"]),
        ("idgan", ["generator.kind=transformer", "rl.continuations=2", "rl.samples=2", "reward.distinct=1"]),
        *((name, []) for name in list_recipe_names() if "-" in name),
    ],
)
def test_recipe_variant_trains_every_model(tmp_path, ragged_corpus, train_run, read_metric, recipe, overrides):
    run = train_run(tmp_path, recipe, ragged_corpus, "precision=auto", *overrides)
    for name in ["generator", *run.recipe.reward_model_names]:
        assert min(read_metric(run, f"grad_norm/{name}", "rl")) > 0
    assert not any(read_metric(run, "skipped_updates"))


@pytest.mark.usefixtures("bfloat16_emulation")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resumed_run_reproduces_uninterrupted_run(tmp_path, ragged_corpus, train_run, precision):
    arguments = "idgan", ragged_corpus, "batch_size=8", "rl.average=0.9", f"precision={precision}"
    uninterrupted = train_run(tmp_path / "uninterrupted", *arguments, "rl.epochs=3")
    for attempt_count in count(1):  # noqa: B007
        stop_flags = (poll_count >= 5 for poll_count in count())
        if train_run(tmp_path / "resumed", *arguments, should_stop=stop_flags.__next__).is_finished:
            break
    assert attempt_count > 4
    resumed = open_run(tmp_path / "resumed", "idgan", "tiny", ragged_corpus.path, ["rl.epochs=3"])
    train_locally(resumed, lambda: False)
    states = (load_tensors(run.checkpoint_path, CHECKPOINT_FORMAT)[0] for run in (resumed, uninterrupted))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_seed_changes_losses(tmp_path, ragged_corpus, train_run, copy_trained_run, read_metric):
    default = copy_trained_run(tmp_path / "default", "idgan", ragged_corpus)
    reseeded = train_run(tmp_path / "reseeded", "idgan", ragged_corpus, "seed=1")
    assert read_metric(reseeded, "loss/generator") != read_metric(default, "loss/generator")


def test_best_weights_are_kept_when_validation_score_decreases(tmp_path, scenes_corpus, train_run, read_metric):
    overrides = "mle={epochs: 8, rate: 0.01}", "reward.cider=-1", "rl.rate=1e-2", "select_by=cider"
    run = train_run(tmp_path, "scst", scenes_corpus, *overrides)
    scores = read_metric(run, "val/CIDEr")
    assert SavedModel(run.path).metadata["val/CIDEr"] == max(scores) > scores[-1]


def test_rejected_resume_leaves_run_unchanged(tmp_path, ragged_corpus, scenes_corpus, copy_trained_run):
    run = copy_trained_run(tmp_path, "scst", ragged_corpus)
    contents = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for arguments, message in [
        ((None, None, scenes_corpus.path, []), "no version with fingerprint"),
        (("idgan", None, None, []), "recipe 'scst'"),
        ((None, None, None, ["generator.width=32"]), "generator.width=64"),
        ((None, None, None, ["rl.epoch=9"]), "Did you mean 'rl.epochs'"),
    ]:
        with pytest.raises(UserError, match=message):
            open_run(run.path, *arguments)
    assert contents == {path: path.read_bytes() for path in contents}
    with pytest.raises(UserError, match="not a run"):
        open_run(run.path / "models", None, None, ragged_corpus.path, [])


def test_recipe_file_edit_is_applied_or_rejected(tmp_path, ragged_corpus, train_run, quick_settings):
    recipe_path, run_path = tmp_path / "custom.yaml", tmp_path / "run"
    recipe_path.write_text("{base: scst, rl: {rate: 0.001}}")
    train_run(run_path, str(recipe_path), ragged_corpus)
    assert open_run(run_path, str(recipe_path), None, None, []).is_finished
    recipe_path.write_text("{base: scst, rl: {rate: 0.002}}")
    assert open_run(run_path, str(recipe_path), None, None, quick_settings).recipe.rl.rate == 0.002
    recipe_path.write_text("{base: scst, rl: {rate: 0.002, samples: 3}}")
    with pytest.raises(UserError, match=r"rl\.samples=5"):
        open_run(run_path, str(recipe_path), None, None, quick_settings)


def test_recipe_file_with_explicit_name_resumes(tmp_path, ragged_corpus):
    (tmp_path / "custom.yaml").write_text("{base: scst, name: other}")
    runs = [open_run(tmp_path / "run", str(tmp_path / "custom.yaml"), None, ragged_corpus.path, []) for _ in range(2)]
    assert [run.recipe.name for run in runs] == ["other", "other"]


@pytest.fixture
def source_run(tmp_path, ragged_corpus, copy_trained_run):
    return copy_trained_run(tmp_path / "source", "idgan", ragged_corpus)


def test_warm_start_copies_generator_weights(tmp_path, ragged_corpus, train_run, source_run):
    run = train_run(tmp_path / "run", "idgan", ragged_corpus, f"start_from={source_run.path}", "mle.epochs=0")
    expected = select_modules(SavedModel(source_run.path).tensors, ["generator"])
    torch.testing.assert_close(SavedModel(run.path, "mle").tensors, expected)


def test_warm_start_extends_vocabulary(tmp_path, make_corpus, train_run, source_run):
    corpus = make_corpus([["the zebra sits"] * 3] * 20)
    overrides = f"start_from={source_run.path}", "mle={epochs: 40, validate_every: 40}", "rl.epochs=0"
    run = train_run(tmp_path / "run", "idgan", corpus, *overrides)
    source, initial = SavedModel(source_run.path), load_tensors(run.get_model_path("start"), MODEL_FORMAT)[0]
    for word in ("the", "sits", "grass"):  # "grass" occurs only in the source's corpus
        source_id, token_id = source.vocabulary.ids[word], run.open_corpus().vocabulary.ids[word]
        for key, offset in [("generator.embedding.weight", 0), ("generator.output.weight", END)]:
            assert torch.equal(initial[key][token_id - offset], source.tensors[key][source_id - offset])
    assert Captioner.load(run.path).caption_features(corpus.load_features([0], "regions")) == ["the zebra sits"]


def test_warm_start_adopts_source_architecture(tmp_path, ragged_corpus, source_run):
    override = f"start_from={source_run.path}"
    settings = open_run(tmp_path / "adopted", "best", "tiny", ragged_corpus.path, [override]).recipe.generator
    assert (settings.kind, settings.width, settings.guidance) == ("updown", 64, source_run.recipe.generator.guidance)
    with pytest.raises(UserError, match=r"generator\.kind=updown"):
        open_run(tmp_path / "glra", "scgan", "tiny", ragged_corpus.path, [override, "generator.kind=glra"])


@pytest.mark.parametrize(
    ("template", "animals", "colours"),
    [
        ("一只{1}色的{0}在草地上。", "狗猫马鸟", "黑白红黄"),
        (
            "Ein {1} {0} läuft über die Straße.",
            ["Bär", "Löwe", "Hund", "Käfer"],
            ["weißer", "grüner", "roter", "blauer"],
        ),
    ],
    ids=["chinese", "german"],
)
def test_model_learns_non_english_captions(tmp_path, make_corpus, train_run, read_metric, template, animals, colours):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 4, (150, 2))
    features = np.eye(4)[labels].reshape(-1, 1, 8) + rng.normal(0, 0.2, (150, 3, 8))
    corpus = make_corpus([[template.format(animals[a], colours[c])] * 2 for a, c in labels], features=features)
    run = train_run(tmp_path, "idgan", corpus, "mle={epochs: 10, validate_every: 1}", "rl.epochs=1")
    scores, image_ids = read_metric(run, "val/CIDEr"), corpus.splits["val"]
    assert scores[-1] > scores[0] + 3
    captions = Captioner.load(run.path).caption_features(corpus.load_features(image_ids, "regions"))
    assert np.mean([caption == corpus.texts(i)[0].lower()[:-1] for caption, i in zip(captions, image_ids)]) > 0.8
