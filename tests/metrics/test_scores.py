"""Scores of text against pycocoevalcap, and the bootstrap statistics derived from them."""

import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge

from duelcap.errors import UserError
from duelcap.metrics import java, retrieval
from duelcap.metrics.results import read_results
from duelcap.metrics.scores import References, compare, score

WORDS = ["a", "the", "dog", "dogs", "cat", "runs", "running", "on", "grass", "lawn", "red", "müde"]


def generate_captions(seed, image_count=40):
    rng = random.Random(seed)

    def sample_caption(words):
        return " ".join(rng.choices(words, k=rng.choice([0, 1, 2, 5, 8, 9, 11, 70])))

    references = {image: [sample_caption(WORDS) for _ in range(rng.randint(1, 6))] for image in range(image_count)}
    return {image: sample_caption([*WORDS, "new", "newer"]) for image in references}, references


@pytest.mark.parametrize("seed", range(8))
def test_scores_equal_pycocoevalcap(seed):
    captions, references = generate_captions(seed)
    scores = score(captions, references, meteor=False)
    official_inputs = {i: references[i] for i in scores.image_ids}, {i: [captions[i]] for i in scores.image_ids}
    expected = {
        f"Bleu_{n}": result for n, result in enumerate(zip(*Bleu(4).compute_score(*official_inputs, verbose=0)), 1)
    }
    expected |= {"ROUGE_L": Rouge().compute_score(*official_inputs), "CIDEr": Cider().compute_score(*official_inputs)}
    assert scores.values.keys() == expected.keys()
    for name, (total, per_image) in expected.items():
        assert scores.values[name] == pytest.approx(total, abs=1e-9)
        assert scores.per_image[name] == pytest.approx(per_image, abs=1e-9)
    cider_scores = References(list(official_inputs[0].values())).cider([captions[i] for i in scores.image_ids])
    assert cider_scores == pytest.approx(expected["CIDEr"][1], abs=1e-9)


@pytest.mark.skipif("DUELCAP_DATA" not in os.environ, reason="set DUELCAP_DATA to test on real captions")
def test_score_reproduces_published_results():
    data, references = Path(os.environ["DUELCAP_DATA"], "coco"), {}
    for row in json.loads((data / "magic_references.json").read_bytes())["annotations"]:
        references.setdefault(row["image_id"], []).append(row["caption"])
    values = score(read_results(data / "magic_results.json"), references, meteor=False).values
    expected = [0.568203, 0.357640, 0.214166, 0.128778, 0.398795, 0.492887]
    assert list(values.values()) == pytest.approx(expected, abs=1e-6)


def test_line_separators_do_not_shift_captions():
    references = {1: ["a dog runs"], 2: ["the red cat"]}
    scores = score({1: "A\rdog\u2028runs.", 2: "the\x0cred\ncat"}, references, meteor=False)
    assert scores.per_image["ROUGE_L"].tolist() == [1, 1]


def test_bootstrap_interval_matches_normal_approximation():
    scores = score(*generate_captions(0, 600), meteor=False)
    values = scores.per_image["ROUGE_L"]
    margin = 1.96 * values.std() / len(values) ** 0.5
    assert scores.intervals["ROUGE_L"] == pytest.approx(values.mean() + np.array([-margin, margin]), abs=margin / 8)
    assert all(low < scores.values[name] < high for name, (low, high) in scores.intervals.items())


def test_compare_detects_difference_despite_overlapping_intervals():
    captions, references = generate_captions(0, 600)
    improved_captions = dict(reversed((captions | {image: references[image][0] for image in range(12)}).items()))
    baseline_scores, improved_scores = (
        score(system_captions, references, meteor=False) for system_captions in (captions, improved_captions)
    )
    gain = compare(improved_scores, baseline_scores)["ROUGE_L"]
    assert improved_scores.intervals["ROUGE_L"][0] < baseline_scores.intervals["ROUGE_L"][1]
    assert 0 < gain.interval[0] < gain.difference < gain.interval[1]
    assert gain.p < 0.01
    self_difference = compare(baseline_scores, baseline_scores)["Bleu_4"]
    assert (self_difference.difference, self_difference.interval, self_difference.p) == (0, (0, 0), 1)
    with pytest.raises(UserError, match="same images"):
        compare(baseline_scores, score({0: "a dog"}, references, meteor=False))


def test_diversity_equals_expected_fractions():
    captions = dict(enumerate(["A dog.", "a dog", "a cat with a", "a cat looks on"]))
    scores = score(captions, dict.fromkeys(captions, ("a dog",)), meteor=False, training_captions=["A DOG!"])
    assert scores.diversity == {
        "vocabulary": 6,
        "length": 3,
        "distinct": 0.75,
        "bad_endings": 0.25,
        "novel": 0.5,
    }


def test_score_warns_about_degenerate_input():
    scores = score({1: "一只狗"}, {1: ["一只狗"], 2: ["猫"]}, meteor=False)
    assert (scores.values["CIDEr"], scores.values["ROUGE_L"]) == (0, 1)
    assert "always 0" in scores.warnings[0]
    assert "1 of the 2 images" in scores.warnings[1]
    assert "by character" in scores.tokenization
    assert "contain no words" in score({1: "."}, {1: ["?"]}, meteor=False).warnings[-1]


@pytest.mark.parametrize(
    ("captions", "references", "message"),
    [
        ({}, {1: ["a"]}, "no captions"),
        ({2: "a"}, {1: ["a"]}, "no references, such as 2"),
        ({1: "a"}, {1: "a dog"}, "list of references"),
        ({1: ["a"]}, {1: ["a"]}, "as a string"),
        ({1: "a " * 20_000}, {1: ["a"]}, "more than 10,000"),
    ],
)
def test_score_rejects_invalid_input(captions, references, message):
    with pytest.raises(UserError, match=message):
        score(captions, references, meteor=False)


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_meteor_statistics_reproduce_jar_score_in_german_locale(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE")
    captions, references = generate_captions(0, 20)
    captions |= {20: "a red dog", 21: ""}
    references |= {20: ["a red dog"], 21: ["a cat"]}
    total, statistics = java.compute_java_score(
        "METEOR",
        [text.split() for text in captions.values()],
        [[*map(str.split, group)] for group in references.values()],
    )
    assert 0 < total < 1
    assert statistics.compute_corpus_score() == pytest.approx(total, abs=1e-9)
    assert statistics.compute_score(statistics.per_image)[20:].tolist() == pytest.approx([1, 0])


@pytest.fixture
def score_with_fake_spice(tmp_path, monkeypatch):
    """Return a function that scores with a fake pycocoevalcap, whose SPICE executes `body` and downloads nothing."""

    def score_with_fake_spice(body):
        package = tmp_path / "pycocoevalcap"
        (package / "spice").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "spice/spice.py").write_text(f"class Spice:\n def compute_score(self, gts, res):\n  {body}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(shutil, "which", lambda name: name)
        return score({1: "A dog.", 2: "cat"}, {1: ["a dog"], 2: ["a cat"]}, meteor=False, spice=True)

    return score_with_fake_spice


def test_spice_scores_tokenized_text(score_with_fake_spice):
    scores = score_with_fake_spice("print('noise'); return 0.5, [{'All': {'f': float(res[i] == gts[i])}} for i in gts]")
    assert (scores.values["SPICE"], scores.per_image["SPICE"].tolist()) == (0.5, [1, 0])


def test_scorer_failure_omits_only_its_own_score(score_with_fake_spice):
    scores = score_with_fake_spice("raise OSError('no CoreNLP')")
    assert "no CoreNLP" in scores.absent["SPICE"]
    assert "SPICE" not in scores.values
    assert scores.values["Bleu_1"] > 0


def test_scorer_timeout_kills_process_group(score_with_fake_spice, tmp_path, monkeypatch):
    monkeypatch.setitem(java.STARTUP_TIMEOUT_SECONDS, "SPICE", 0)
    pid_path = tmp_path / "pid"
    scores = score_with_fake_spice(f"import os; os.system('echo $$ > {pid_path}; exec sleep 60')")
    assert "did not finish within 2 s" in scores.absent["SPICE"]
    try:
        child = psutil.Process(int(pid_path.read_text()))
        psutil.wait_procs([child], 1)
        assert child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_meteor_is_absent_without_java(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "needs Java" in score({1: "a"}, {1: ["a"]}).absent["METEOR"]


def test_compute_ranks_equals_brute_force_with_ties():
    rng = np.random.default_rng(0)
    captions, images = rng.normal(size=(2, 300, 8))
    images[1] = images[0] = captions[0]
    cosines = [[caption @ image / np.linalg.norm(image) for image in images] for caption in captions]
    ranks = retrieval.compute_ranks(captions, images)
    assert ranks.tolist() == [sum(value >= row[i] for value in row) for i, row in enumerate(cosines)]
    assert ranks[0] == 2


@pytest.mark.skipif("DUELCAP_DATA" not in os.environ, reason="downloads a model; set DUELCAP_DATA to run it")
def test_self_retrieval_matches_paraphrases():
    references = {
        1: ["a puppy sprints", "a hound running"],
        2: ["an airplane flying"],
        3: ["a plate of pasta"],
    }
    captions = {1: "the dog races", 2: "the jet in the sky", 3: "the dog barks"}
    scores = score(captions, references, meteor=False, self_retrieval=True)
    assert scores.per_image["Retrieval_1"].tolist() == [1, 1, 0]
    unpadded, padded = (
        retrieval.embed_texts(["a dog"]),
        retrieval.embed_texts(["a dog", "a much longer caption than that"]),
    )
    assert unpadded[0] == pytest.approx(padded[0], abs=1e-5)
