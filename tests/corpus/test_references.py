"""Bounded and ragged access to captions, and a corpus with another vocabulary."""

import tracemalloc

import numpy as np
import pytest

from duelcap.corpus.vocabulary import END, PAD, SPECIAL_TOKENS, Vocabulary


@pytest.mark.parametrize("limit", [1, 3, 9])
def test_seeded_sample_is_a_prefix_of_the_shuffled_captions(limit, ragged_corpus):
    ids = np.array([5, 0, 17, 5, 30, 8])
    expected = ragged_corpus.load_references(ids, 10)
    np.testing.assert_array_equal(ragged_corpus.load_references(ids, 10, limit), expected[:, :limit])
    for image, captions in zip(ids, expected):
        if (count := len(ragged_corpus.texts(image))) > limit:
            np.random.default_rng([7, image]).shuffle(captions[:count])
    np.testing.assert_array_equal(ragged_corpus.load_references(ids, 10, limit, seed=7), expected[:, :limit])


def test_ragged_accessors_return_every_caption(ragged_corpus):
    ids = [5, 0, 5, 30]
    captions = [
        (index, [*ragged_corpus.vocabulary.encode(text), END])
        for index, image in enumerate(ids)
        for text in ragged_corpus.texts(image)
    ]
    image_indices, rows = ragged_corpus.gather_references(ids, 6)
    assert list(zip(image_indices, rows.tolist())) == [(index, (row + [PAD] * 6)[:6]) for index, row in captions]
    expected_tokens = [(index, token) for index, row in captions for token in row]
    assert list(zip(*ragged_corpus.gather_reference_tokens(ids))) == expected_tokens


@pytest.mark.usefixtures("ragged_corpus")  # imports the libraries before tracing starts
def test_peak_memory_is_bounded_for_image_with_2000_captions(make_corpus):
    captions = [[f"a dog runs on the grass with ball {index}" for index in range(2000)], *[["a cat sits"]] * 63]
    tracemalloc.start()
    try:
        corpus = make_corpus(captions)
        references = corpus.load_references(np.arange(64), 20, limit=5, seed=0)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert references.shape == (64, 5, 20)
    assert peak_bytes < 100e6


def test_with_vocabulary_changes_only_token_ids(ragged_corpus):
    words = [*SPECIAL_TOKENS, "zebra", *reversed(ragged_corpus.vocabulary.words[len(SPECIAL_TOKENS) :])]
    ids = np.arange(len(ragged_corpus))
    original = ragged_corpus.load_consensus_captions(ids, 15)
    expected_scores = ragged_corpus.cider.score(ids, original)
    corpus = ragged_corpus.with_vocabulary(Vocabulary(words, 8))
    remapped = corpus.load_consensus_captions(ids, 15)
    assert list(map(corpus.vocabulary.decode, remapped)) == list(map(ragged_corpus.vocabulary.decode, original))
    np.testing.assert_allclose(corpus.cider.score(ids, remapped), expected_scores)
    np.testing.assert_array_equal(ragged_corpus.load_consensus_captions(ids, 15), original)
