"""The errors that a failing reward term or a diverged model raises."""

import sys

import numpy as np
import pytest
import torch

from duelcap import UserError
from duelcap.configs.schema import BUILT_IN_TERMS
from duelcap.corpus.vocabulary import END

IMAGES, TOKENS = np.array([0, 1]), np.array([[5, END], [6, END]])


@pytest.fixture
def run_user_term(scenes_corpus, make_reward, tmp_path, monkeypatch):
    def run_user_term(source):
        (tmp_path / "user_rewards.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return make_reward(scenes_corpus, {"user_rewards:term": 1, "cider": 1})(IMAGES, TOKENS)

    yield run_user_term
    sys.modules.pop("user_rewards", None)


@pytest.mark.parametrize(
    ("source", "message", "cause"),
    [
        ("term = lambda captions: {}['key']", "raised KeyError: 'key'", KeyError),
        ("def term(captions): raise FloatingPointError('own')", "raised FloatingPointError", FloatingPointError),
        ("def term(captions): raise SystemExit(0)", "raised SystemExit", SystemExit),
        ("term = lambda: 0", "raised TypeError", TypeError),
        ("def term(:", "Cannot import.*SyntaxError", SyntaxError),
        ("1 / 0", "Cannot import.*ZeroDivisionError", ZeroDivisionError),
        ("raise SystemExit(2)", "Cannot import.*SystemExit", SystemExit),
        ("other = 1", "Cannot import.*AttributeError", AttributeError),
        ("term = 3", "not callable", type(None)),
        ("term = lambda captions: None", "NoneType", type(None)),
        ("term = lambda captions: [[1], [2]]", r"shape \(2, 1\), not \(2,\)", type(None)),
        ("term = lambda captions: [[1], 2]", "not numeric", ValueError),
        ("term = lambda captions: ['1', '2']", "not numeric", TypeError),
        ("term = lambda captions: (1 for _ in captions.texts())", "generator", TypeError),
        ("term = lambda captions: [0, float('nan')]", "returned nan for", type(None)),
        ("term = lambda captions: [1e300, 0]", "returned inf for", type(None)),
    ],
)
def test_user_term_failure_raises_chained_error_with_term_name(run_user_term, source, message, cause):
    with pytest.raises(UserError, match=message) as raised:
        run_user_term(source)
    assert "'user_rewards:term'" in str(raised.value) and isinstance(raised.value.__cause__, cause)


def test_input_mutation_by_user_term_does_not_affect_other_terms(run_user_term, make_reward, scenes_corpus):
    _, terms = run_user_term("def term(captions):\n    captions.tokens[:] = 0\n    return [0, 0]")
    assert terms["cider"].tolist() == make_reward(scenes_corpus, {"cider": 1})(IMAGES, TOKENS)[0].tolist() != [0, 0]


@pytest.mark.parametrize(
    ("model", "message"), [("generator", "log-probabilities"), ("classifier", "classifier"), ("ranker", "ranker")]
)
def test_diverged_weights_raise_floating_point_error(make_components, scenes_corpus, model, message):
    components = make_components(scenes_corpus, "idgan")
    components.models.parameters[model].flat.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match=message):
        components.generate_rollout(IMAGES)


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
def test_overflowing_advantages_raise_floating_point_error(make_components, scenes_corpus):
    with pytest.raises(FloatingPointError, match="advantages"):
        make_components(scenes_corpus, "idgan", "reward.ranker=1.0e+39").generate_rollout(IMAGES)


@pytest.mark.parametrize("split", ["val", "test"])
def test_built_in_terms_score_held_out_images(make_components, make_reward, scenes_corpus, split):
    reward_models, images = (
        make_components(scenes_corpus, "idgan", "reward.discriminator=1").models.reward_models,
        scenes_corpus.splits[split],
    )
    reward, tokens = (
        make_reward(scenes_corpus, dict.fromkeys(BUILT_IN_TERMS, 1), reward_models),
        scenes_corpus.load_consensus_captions(images, 20),
    )
    matched_terms, mismatched_terms = (reward(images, np.roll(tokens, shift, 0))[1] for shift in (0, 1))
    assert all(matched_terms[name].std() > 0 for name in BUILT_IN_TERMS)
    assert all(
        matched_terms[name].mean() > mismatched_terms[name].mean() + 0.1 for name in ("cider", "distinct", "coverage")
    )
