"""Generators, reward models and reward terms from outside the package: the files in examples/, and the protocol."""

import sys

import numpy as np
import pytest
import torch
from character_policy import CharacterTokenizer
from example_components import BAG_OF_WORDS, CHARACTER_POLICY, EXAMPLES_DIRECTORY, LENGTH_TERM, read_example_overrides
from pycocoevalcap.cider.cider import Cider

from duelcap import Captioner, UserError
from duelcap.envs.reward import Reward
from duelcap.models.token_bridge import TokenBridge
from duelcap.storage.saved_model import SavedModel
from duelcap.training.rollout_worker import build_actor
from duelcap.training.run_setup import open_run
from duelcap.training.weight_sync import WeightSynchronizer


@pytest.fixture(autouse=True)
def examples_on_path(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)


def test_exported_example_generator_reproduces_references(tmp_path, make_corpus, train_run):
    corpus = make_corpus([["a dog runs"], ["two cats sit"]] * 10, features=np.eye(2)[[0, 1] * 10, None])
    overrides = [*read_example_overrides("gru_generator.py"), "generator={guidance: 0, copying: false}"]
    run = train_run(tmp_path / "run", "scst", corpus, *overrides, "mle={epochs: 30, validate_every: 30}")
    Captioner.load(run.path).export(tmp_path / "model")
    captioner = Captioner.load(tmp_path / "model")
    assert len(captioner.models.generator.cells) == 2
    assert captioner.caption_features(corpus.load_features(range(20), "regions")) == [
        corpus.texts(i)[0] for i in range(20)
    ]


def test_example_discriminator_is_required_only_for_training(
    tmp_path, ragged_corpus, train_run, read_metric, monkeypatch
):
    overrides = [*read_example_overrides("bag_of_words_discriminator.py"), "warmup={epochs: 20, rate: 0.05}"]
    run = train_run(tmp_path, "scst", ragged_corpus, *overrides)
    losses = read_metric(run, f"loss/{BAG_OF_WORDS}")
    assert [stage.name for stage in run.stages] == ["mle", "warmup", "rl"] and losses[-1] < 0.9 * losses[0]
    assert min(read_metric(run, f"reward_spread/{BAG_OF_WORDS}")) > 0
    assert SavedModel(run.path, "last").tensors[f"{BAG_OF_WORDS}.embedding.weight"].shape[1] == 16
    assert train_run(tmp_path, "scst", ragged_corpus, "warmup={epochs: 20, rate: 0.05}", "rl.epochs=3").is_finished
    monkeypatch.setitem(sys.modules, "bag_of_words_discriminator", None)
    assert len(Captioner.load(run.path, "last").caption_features(ragged_corpus.load_features([0], "regions"))) == 1


def test_example_term_reduces_distance_to_target_length(tmp_path, ragged_corpus, train_run, read_metric):
    overrides = [*read_example_overrides("length_reward.py"), "rl={epochs: 20, validate_every: 20, rate: 0.005}"]
    rewards = read_metric(train_run(tmp_path, "scst", ragged_corpus, *overrides), f"reward/{LENGTH_TERM}")
    assert rewards[0] < 2 * rewards[-1] <= 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"reward.{LENGTH_TERM}=1"], "'target_length' is required"),
        ([f"reward.{LENGTH_TERM}=1", f"reward_arguments.{LENGTH_TERM}.target_length=long"], "expected an integer > 0"),
        ([f"reward_arguments.{LENGTH_TERM}.target_length=5"], "has no weight"),
        (["reward.ranker=1", "reward_arguments.ranker.temperatur=1"], "Did you mean 'temperature'"),
        (["reward.distinct=1", "reward_arguments.distinct.neighbour_count=0"], "neighbour_count=0"),
        (["generator.kind=gru_generator:GruGenerator", "generator.arguments.layer_count=0"], "layer_count=0"),
        (["generator.kind=gru"], "no generator is called 'gru'"),
        (["generator.kind=absent:Generator"], "Cannot import the generator.*PYTHONPATH"),
        (["generator.kind=pathlib:Path"], "must be an nn.Module class"),
        ([CHARACTER_POLICY, "generator.guidance=2"], "own tokenizer"),
    ],
)
def test_invalid_component_is_rejected_before_run_creation(tmp_path, ragged_corpus, overrides, message):
    with pytest.raises(UserError, match=message):
        open_run(tmp_path, "scst", "tiny", ragged_corpus.path, overrides)
    assert not list(tmp_path.iterdir())


def test_reward_arguments_override_shared_settings(make_components, ragged_corpus):
    models = make_components(ragged_corpus, "idgan", "reward_arguments.classifier.width=16").models.reward_models
    assert (models["classifier"].width, models["ranker"].width) == (16, 32)


def test_custom_tokenizer_supports_all_term_types(tmp_path, make_corpus, train_run, read_metric):
    corpus = make_corpus([["a red dog runs"], ["two cats sit up"]] * 10, features=4 * np.eye(2)[[0, 1] * 10, None])
    overrides = [CHARACTER_POLICY, "mle={epochs: 30, validate_every: 30, rate: 0.1, smoothing: 0}", "reward.ranker=1"]
    run = train_run(tmp_path, "scgan", corpus, *overrides, "rl.continuations=1", "rl.average=0")
    assert max(read_metric(run, "log_ratio")) < 1e-5 and read_metric(run, "reward/cider")[-1] > 1
    captions = Captioner.load(run.path).caption_features(corpus.load_features(range(20), "regions"))
    assert captions == [corpus.texts(image)[0] for image in range(20)]


def test_reward_of_policy_tokens_equals_pycocoevalcap(make_corpus):
    corpus = make_corpus([[f"a {word} dog runs", f"the {word} cat"] for word in "bcdefghijk"])
    ids, tokenizer = corpus.splits["train"], CharacterTokenizer()
    texts = [f"{corpus.texts(image)[0]} unseen words unseen" for image in ids]
    tokens = np.array([[*tokenizer.encode(text), tokenizer.end_id, tokenizer.pad_id] for text in texts])
    rewards, _ = Reward(TokenBridge(tokenizer, corpus), {"cider": 1}, {}, {})(ids, tokens)
    references = {index: [f"{text} END" for text in corpus.texts(image)] for index, image in enumerate(ids)}
    expected = Cider().compute_score(references, {index: [f"{text} END"] for index, text in enumerate(texts)})[1]
    np.testing.assert_allclose(rewards, expected, rtol=1e-5)


def test_synchronization_carries_only_trainable_parameters(make_components, ragged_corpus):
    learner, actor = (make_components(ragged_corpus, "scst", CHARACTER_POLICY) for _ in range(2))
    learner.models.parameters["generator"].flat.add_(1)
    source, destination = (
        WeightSynchronizer(None, components.models, components.recipe) for components in (learner, actor)
    )
    arrays = source.snapshot_weights()()
    destination.load_arrays(arrays)
    assert list(arrays) == ["generator"] and len(arrays["generator"]) < learner.generator.position_codes.numel()
    torch.testing.assert_close(actor.generator.state_dict(), learner.generator.state_dict())
    with pytest.raises(RuntimeError, match="parameter counts"):
        destination.load_arrays({"generator": arrays["generator"][1:]})


def test_remote_actor_loads_feature_statistics_from_start_from(tmp_path, ragged_corpus, make_corpus, copy_trained_run):
    source = copy_trained_run(tmp_path / "source", "scst", ragged_corpus)
    corpus = make_corpus([["the dog runs"]] * 10, features=np.random.default_rng(0).normal(5, 1, (10, 3, 16)))
    actor = build_actor(open_run(tmp_path / "run", "scst", "tiny", corpus.path, [f"start_from={source.path}"]))
    torch.testing.assert_close(actor.generator.pooled_normalizer.mean.cpu(), ragged_corpus.load_statistics("pooled")[0])
