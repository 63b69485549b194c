"""Corpus accessors, compared with reference implementations."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from pycocoevalcap.cider.cider_scorer import CiderScorer

from duelcap.corpus import neighbours
from duelcap.corpus.build.synthetic import prepare_sample_corpus
from duelcap.corpus.vision.encoders import load_encoder
from duelcap.corpus.vision.image_io import open_image
from duelcap.corpus.vocabulary import END, PAD, UNK, Vocabulary


@pytest.fixture(scope="module")
def sample_corpus(tmp_path_factory):
    return prepare_sample_corpus(tmp_path_factory.mktemp("scenes"), image_count=180)


@pytest.mark.parametrize("length", [1, 6, 30])
def test_load_references_pads_or_truncates_to_length(length, caption_file, prepare_command):
    corpus, ids = prepare_command.build_corpus(caption_file), [11, 0, 3, 3, 7, 5]
    max_count = max(len(corpus.texts(image)) for image in ids)
    for image, actual in zip(ids, corpus.load_references(ids, length)):
        rows = [[*corpus.vocabulary.encode(text), END] for text in corpus.texts(image)]
        assert actual.tolist() == [(row + [PAD] * length)[:length] for row in (rows + [[]] * max_count)[:max_count]]


def test_consensus_caption_maximizes_pycocoevalcap_cider(sample_corpus):
    def format_references(image):
        return [
            " ".join(map(str, [*sample_corpus.vocabulary.encode(text), END])) for text in sample_corpus.texts(image)
        ]

    training, scorer = sample_corpus.splits["train"], CiderScorer()
    for image in training:
        scorer += (format_references(image)[0], format_references(image))
    scorer.compute_doc_freq()
    scores = []
    for caption_index in range(5):
        scorer.ctest = [references[caption_index] for references in scorer.crefs]
        scores.append(scorer.compute_cider())
    np.testing.assert_allclose(
        sample_corpus.cider.score(training, sample_corpus.load_consensus_captions(training, 30)),
        np.max(scores, 0),
        1e-5,
    )


def test_neighbours_match_brute_force_search_over_training_images(sample_corpus):
    keys, training = (
        neighbours.normalize_vectors(sample_corpus.pooled(np.arange(len(sample_corpus)))),
        sample_corpus.splits["train"],
    )
    for image, actual in enumerate(sample_corpus.neighbours):
        assert image not in actual
        assert set(actual) <= set(training)
        similarities = sorted(cosine for cosine in keys[training] @ keys[image] if cosine <= 0.995)
        np.testing.assert_allclose(keys[actual] @ keys[image], similarities[:-21:-1], atol=1e-5)


def test_chunked_neighbour_search_ranks_near_duplicates_last(monkeypatch):
    angles = np.array([0, 0.01, 0.5, 3, 1.2])
    keys = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    monkeypatch.setattr(neighbours, "CHUNK_SIZE", 10)
    actual = neighbours.find_nearest_neighbours(keys, keys, 4, np.arange(5))
    assert actual[[0, 1, 4]].tolist() == [[2, 4, 3, 1], [2, 4, 3, 0], [2, 1, 0, 3]]


def test_load_statistics_matches_training_split_moments(sample_corpus):
    features = sample_corpus.load_features(sample_corpus.splits["train"], "grid")
    for view, values in {"grid": features.regions.flatten(0, 1), "pooled": features.pooled}.items():
        mean, std = sample_corpus.load_statistics(view)
        torch.testing.assert_close(mean, values.float().mean(0))
        torch.testing.assert_close(std, values.float().std(0, correction=0))


def test_vocabulary_limits_output_to_frequent_training_words():
    vocabulary = Vocabulary.from_counts(Counter(dog=100, a=200, cat=6, emu=5), ["yak", "dog", "<pad>"])
    assert (vocabulary.words[4:], vocabulary.output_vocab_size) == (["a", "dog", "cat", "emu", "<pad>", "yak"], 7)
    assert vocabulary.ids["<pad>"] != PAD
    restored = Vocabulary.from_json(json.loads(json.dumps(vocabulary.to_json())))
    assert restored.encode("A yak, a gnu.") == [4, 9, 4, UNK]
    assert restored.decode(torch.tensor([4, 5, END, 6])) == "a dog"
    assert Vocabulary.from_counts(Counter(dog=2, a=3, cat=1), []).output_vocab_size == 7


@pytest.mark.parametrize("text", ["ein mädchen läuft über die straße", "一只狗在草地上跑"])
def test_vocabulary_round_trips_non_ascii_text(text, caption_file, prepare_command):
    vocabulary = prepare_command.build_corpus(caption_file).vocabulary
    assert len(vocabulary.encode(text)) > 5
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_recorded_encoder_reproduces_stored_features(sample_corpus):
    encoder = load_encoder(sample_corpus.encoder, ["regions"])
    images = [encoder.resize_image(open_image(sample_corpus.picture(image))) for image in range(11)]
    actual = encoder.encode_batch(images)["regions"]
    for field_name, stored in vars(sample_corpus.load_features(np.arange(11), "regions")).items():
        torch.testing.assert_close(getattr(actual, field_name), stored)


def test_sample_corpus_is_deterministic(tmp_path):
    first = prepare_sample_corpus(tmp_path / "a", image_count=8)
    assert prepare_sample_corpus(tmp_path / "b", image_count=8).fingerprint == first.fingerprint


def test_moved_sample_corpus_is_reused(tmp_path):
    first = prepare_sample_corpus(tmp_path / "a", image_count=8)
    original_mtime = first.picture(0).stat().st_mtime_ns
    moved = prepare_sample_corpus((tmp_path / "a").rename(tmp_path / "c"), image_count=8)
    assert moved.picture(0).stat().st_mtime_ns == original_mtime
