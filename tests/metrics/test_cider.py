"""CIDEr-D on token ids against pycocoevalcap."""

from itertools import chain

import numpy as np
import pytest
from pycocoevalcap.cider.cider_scorer import CiderScorer

from duelcap.metrics.cider import CiderD


def to_ragged(rows):
    return np.array(list(chain(*rows)), np.int32), np.cumsum([0, *map(len, rows)])


def build_cider(references, frequency_images=None):
    return CiderD.build(*to_ragged(list(chain(*references))), np.cumsum([0, *map(len, references)]), frequency_images)


def pad_rows(rows):
    max_length = max(map(len, rows))
    return np.array([row + [0] * (max_length - len(row)) for row in rows], np.int32)


def build_official_scorer(references, candidates):
    def to_text(ids):
        return " ".join(map(str, ids))

    scorer = CiderScorer()
    for group, candidate in zip(references, candidates):
        scorer += (to_text(candidate), [to_text(reference) for reference in group])
    return scorer


def generate_captions(seed, image_count=30):
    """Return references and candidates with repeated n-grams, ids up to 2**31 - 1, empty captions and unknown ids."""
    rng = np.random.default_rng(seed)
    vocabulary = np.append(rng.integers(1, 2**31, rng.integers(2, 12)), [2**31 - 1, 1, 77])

    def sample_caption(vocabulary):
        return rng.choice(vocabulary, rng.integers(0, 14)).tolist()

    references = [[sample_caption(vocabulary[:-1]) for _ in range(rng.integers(1, 8))] for _ in range(image_count)]
    return references, [sample_caption(vocabulary) for _ in range(image_count)]


@pytest.mark.parametrize("seed", range(12))
def test_both_matchers_equal_pycocoevalcap(seed):
    references, candidates = generate_captions(seed)
    expected = build_official_scorer(references, candidates).compute_score()[1]
    cider, image_indices = build_cider(references), np.arange(len(references))
    assert expected.max() > 0
    assert cider.score(image_indices, pad_rows(candidates)) == pytest.approx(expected, abs=1e-9)
    matches = cider.index.match_by_sorting(*to_ragged(candidates))
    assert cider.score_matches(image_indices, matches) == pytest.approx(expected, abs=1e-9)


def test_document_frequencies_count_only_frequency_images():
    references, candidates = generate_captions(0)
    training_scorer = build_official_scorer(references[:15], candidates[:15])
    training_scorer.compute_doc_freq()
    held_out_scorer = build_official_scorer(references[15:], candidates[15:])
    held_out_scorer.document_frequency = training_scorer.document_frequency
    scores = build_cider(references, np.arange(15)).score(np.arange(15, 30), pad_rows(candidates[15:]))
    assert scores == pytest.approx(held_out_scorer.compute_cider(), abs=1e-9)


def test_score_is_independent_of_batch():
    references, candidates = generate_captions(1)
    cider, batch = build_cider(references), pad_rows(candidates)
    indices = np.array([7, 7, 29, 0])
    assert cider.score(indices, batch[indices]) == pytest.approx(cider.score(np.arange(30), batch)[indices])
    assert cider.score(indices[:0], batch[:0]).shape == (0,)
    assert cider.score(indices, batch[indices] * 0).tolist() == [0, 0, 0, 0]


def test_cider_accepts_read_only_memory_maps(tmp_path):
    references, candidates = generate_captions(2)
    cider = build_cider(references)
    for name, array in cider.arrays().items():
        np.save(tmp_path / name, array)
    mapped = CiderD({path.stem: np.load(path, mmap_mode="r") for path in tmp_path.iterdir()})
    batch = np.arange(30), pad_rows(candidates)
    assert mapped.score(*batch).tolist() == cider.score(*batch).tolist()


@pytest.mark.parametrize("image_indices", [[-1], [30], [0, 1]])
def test_score_rejects_invalid_image_indices(image_indices):
    with pytest.raises(IndexError):
        build_cider(generate_captions(0)[0]).score(np.array(image_indices), np.array([[1, 2]]))


def test_sigma_scales_only_length_penalty():
    official = CiderD.build(np.arange(1, 13, dtype=np.int32), np.array([0, 10, 12]), np.array([0, 1, 2]))
    images, candidates = np.array([0]), np.array([[1, 2, 3, 4]])  # 6 tokens shorter than the reference
    ratio = CiderD(official.arrays(), sigma=12).score(images, candidates) / official.score(images, candidates)
    assert ratio == pytest.approx(np.exp(36 / (2 * 6**2) - 36 / (2 * 12**2)))
