"""Components from outside the package, which do not support CUDA graphs, in complete runs on a real GPU."""

import numpy as np
import pytest
import torch
from example_components import BAG_OF_WORDS, CHARACTER_POLICY, EXAMPLES_DIRECTORY, LENGTH_TERM, read_example_overrides

from duelcap import Captioner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["fp32", "bf16"])
def train_on_gpu(request, tmp_path, monkeypatch, train_run, read_metric):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)

    def train_on_gpu(*arguments):
        run = train_run(tmp_path, *arguments, f"precision={request.param}")
        assert run.is_finished and not any(read_metric(run, "skipped_updates"))
        assert max(read_metric(run, "log_ratio")) < {"fp32": 1e-3, "bf16": 0.02}[request.param]
        return run

    return train_on_gpu


@pytest.fixture(scope="module")
def two_class_corpus(make_corpus):
    return make_corpus([["a red dog runs"], ["two cats sit up"]] * 10, features=4 * np.eye(2)[[0, 1] * 10, None])


def assert_reproduces_references(run, corpus):
    captioner = Captioner.load(run.path)
    assert captioner.models.device.type == "cuda"
    captions = captioner.caption_features(corpus.load_features(range(20), "regions"))
    assert captions == [corpus.texts(image)[0] for image in range(20)]


def test_example_generator_trains_on_gpu(train_on_gpu, two_class_corpus):
    overrides = [*read_example_overrides("gru_generator.py"), "mle={epochs: 30, validate_every: 30}"]
    assert_reproduces_references(train_on_gpu("scst", two_class_corpus, *overrides), two_class_corpus)


def test_example_discriminator_trains_on_gpu(train_on_gpu, ragged_corpus, read_metric):
    overrides = [*read_example_overrides("bag_of_words_discriminator.py"), "warmup={epochs: 20, rate: 0.05}"]
    run = train_on_gpu("scst", ragged_corpus, *overrides)
    losses = read_metric(run, f"loss/{BAG_OF_WORDS}")
    assert losses[-1] < 0.9 * losses[0] and min(read_metric(run, f"reward_spread/{BAG_OF_WORDS}")) > 0


def test_example_term_is_optimized_on_gpu(train_on_gpu, ragged_corpus, read_metric):
    overrides = [*read_example_overrides("length_reward.py"), "rl={epochs: 20, validate_every: 20, rate: 0.005}"]
    rewards = read_metric(train_on_gpu("scst", ragged_corpus, *overrides), f"reward/{LENGTH_TERM}")
    assert rewards[0] < 2 * rewards[-1] <= 0


def test_character_policy_trains_on_gpu(train_on_gpu, two_class_corpus):
    overrides = [CHARACTER_POLICY, "mle={epochs: 30, validate_every: 30, rate: 0.1, smoothing: 0}", "reward.ranker=1"]
    run = train_on_gpu("scgan", two_class_corpus, *overrides, "rl.continuations=1", "rl.average=0")
    assert_reproduces_references(run, two_class_corpus)
