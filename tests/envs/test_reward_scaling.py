"""Training on an image with very many captions, and on very long captions."""

import tracemalloc

import numpy as np
import pytest

from duelcap.corpus.caption_batch import Captions
from duelcap.corpus.vocabulary import END, PAD
from duelcap.envs import terms
from duelcap.learner.objectives import TrainingBatch

WORDS = ["dog", "cat", "runs", "sits", "on", "the", "grass", "red", "big"]


@pytest.fixture(scope="module")
def skewed_corpus(make_corpus):
    rng = np.random.default_rng(0)
    return make_corpus([[" ".join(rng.choice(WORDS, 6)) for _ in range(count)] for count in [2000] + [2] * 39])


def test_update_memory_excludes_padding_to_max_caption_count(make_components, skewed_corpus):
    components, images = make_components(skewed_corpus, "idgan", "reward.coverage=1", "max_length=40"), np.arange(32)
    components.learner.begin_stage("rl", reset_state=True)

    def run_update(images):
        components.learner.update_models(TrainingBatch(images, components.generate_rollout(images), 0), lr_multiplier=1)

    run_update(images[1:3])  # compiles the kernels
    tracemalloc.start()
    try:
        run_update(images)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 32 * 2000 * 40 * 8  # the size of one padded array of references


def test_chunked_cider_equals_unchunked_cider(skewed_corpus, monkeypatch):
    monkeypatch.setattr(terms, "MAX_CIDER_COMPARISONS", 7)
    images = np.array([3, 0, 0, 5, 6, 7, 8, 9, 0])
    tokens = skewed_corpus.load_consensus_captions(np.arange(9), 8)
    scores = terms.compute_cider_reward(Captions(skewed_corpus, images, tokens))
    np.testing.assert_array_equal(scores, skewed_corpus.cider.score(images, tokens))


def test_cider_reward_ranks_paragraphs_despite_length_difference(make_corpus, make_reward):
    rng = np.random.default_rng(0)
    corpus = make_corpus([[" ".join(rng.choice(WORDS, 200))] for _ in range(10)])
    own, other = corpus.load_consensus_captions(corpus.splits["train"][:2], 200)
    own[160:] = PAD
    rewards = make_reward(corpus, {"cider": 1})(corpus.splits["train"][[0, 0]], np.stack([own, other]))[0]
    assert rewards[0] > 2 * rewards[1] > 0


def test_coverage_counts_words_at_any_position(make_corpus, make_reward):
    corpus = make_corpus([["dog " * 599 + "cat"]] * 5)
    tokens = np.array([[*corpus.vocabulary.encode("cat"), END]])
    assert make_reward(corpus, {"coverage": 1})(np.array([0]), tokens)[0] == pytest.approx([1 / 600])
