"""The dynamics of the environments, and the values of the built-in reward terms."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from pycocoevalcap.cider.cider_scorer import CiderScorer

import duelcap.envs  # noqa: F401
from duelcap import UserError
from duelcap.corpus.vocabulary import END, PAD, UNK
from duelcap.envs.vector import CaptionVectorEnv
from duelcap.metrics.tokenizer import tokenize

ENV_ID = "duelcap/Caption-v0"
scored_texts = []


def count_words(captions):
    scored_texts.append(captions.texts())
    return [len(text.split()) for text in captions.texts()]


def return_scalar(captions):
    return 1.0


def compute_rewards(corpus, image, rows, **settings):
    env = CaptionVectorEnv(corpus=corpus, **settings)
    env.reset(options={"images": [image], "copies": len(rows)})
    return env.step([row + [PAD] * (env.max_length - len(row)) for row in rows])[1].tolist()


def test_registered_environment_passes_check_env(scenes_corpus):
    check_env(gymnasium.make(ENV_ID, corpus=scenes_corpus.path).unwrapped)


def test_single_environment_matches_vector_environment(scenes_corpus):
    rng = np.random.default_rng(0)
    batched = gymnasium.make_vec(ENV_ID, num_envs=12, corpus=str(scenes_corpus.path), max_length=8)
    observation, info = batched.reset(seed=0)
    actions = scenes_corpus.load_consensus_captions(info["images"], 8)
    actions = np.where(rng.random(actions.shape) < 0.2, rng.integers(0, 9, actions.shape), actions)
    for column in actions.T:
        assert batched.observation_space.contains({key: value.numpy() for key, value in observation.items()})
        observation, rewards, terminated, _, _ = batched.step(torch.from_numpy(column))
        assert terminated.all() or not (terminated.any() or rewards.any())
    assert terminated.all() and rewards.std() > 0
    with pytest.raises(ResetNeeded):
        batched.step(actions[:, 0])

    single = gymnasium.make(ENV_ID, corpus=scenes_corpus.path, max_length=8)
    for image, row, tokens, expected in zip(info["images"], actions, observation["tokens"], rewards):
        single.reset(options={"image": image})
        for action in row:
            last_observation, reward, is_terminated, _, _ = single.step(action)
            if is_terminated:
                break
        assert reward == pytest.approx(expected.item()) and last_observation["tokens"].tolist() == tokens.tolist()

    batched.reset(options={"images": info["images"], "prefixes": np.maximum(actions[:, :3], UNK)})
    assert torch.equal(batched.step(actions[:, 3:])[1], rewards)


def test_cider_reward_matches_pycocoevalcap_with_end_token(scenes_corpus):
    def append_end_token(text):
        return " ".join([*tokenize(text), "<end>"])

    training_ids, oracle = scenes_corpus.splits["train"], CiderScorer()
    captions = [
        scenes_corpus.texts(training_ids[index - 1])[0] if index % 2 else scenes_corpus.texts(image)[1]
        for index, image in enumerate(training_ids)
    ]
    for image, caption in zip(training_ids, captions):
        oracle += (append_end_token(caption), [append_end_token(text) for text in scenes_corpus.texts(image)])
    for image, caption, expected in zip(training_ids[:20], captions, oracle.compute_score()[1]):
        assert compute_rewards(
            scenes_corpus, image, [[*scenes_corpus.vocabulary.encode(caption), END]]
        ) == pytest.approx([expected], abs=1e-5)


def test_truncated_caption_is_scored_without_end_token(scenes_corpus):
    words = scenes_corpus.vocabulary.encode(scenes_corpus.texts(0)[0])
    assert compute_rewards(scenes_corpus, 0, [words], max_length=len(words)) < compute_rewards(
        scenes_corpus, 0, [[*words, END]]
    )


def test_distinct_reward_subtracts_mean_neighbour_cider(scenes_corpus):
    row = [*scenes_corpus.vocabulary.encode(scenes_corpus.texts(0)[0]), END]
    neighbour_mean = np.mean(
        [compute_rewards(scenes_corpus, image, [row]) for image in scenes_corpus.neighbours[0, :10]]
    )
    assert compute_rewards(scenes_corpus, 0, [row], reward={"distinct": 1})[0] == pytest.approx(
        compute_rewards(scenes_corpus, 0, [row])[0] - neighbour_mean
    )


def test_coverage_reward_equals_reference_token_recall(scenes_corpus, make_reward):
    rng = np.random.default_rng(0)
    images = rng.choice(scenes_corpus.splits["train"][:9], 60)
    tokens = rng.integers(1, 30, (60, 12)) * (np.arange(12) < rng.integers(0, 13, (60, 1)))
    expected = []
    for image, row in zip(images, tokens):
        words = [word for text in scenes_corpus.texts(image) for word in scenes_corpus.vocabulary.encode(text)]
        expected.append(sum(word in row for word in words) / len(words))
    assert 0 == min(expected) < max(expected)
    np.testing.assert_allclose(make_reward(scenes_corpus, {"coverage": 1})(images, tokens)[0], expected, atol=1e-6)


def test_weighted_custom_term_receives_deduplicated_captions(scenes_corpus):
    short, long = ([*scenes_corpus.vocabulary.encode(text), END] for text in ("a star", "a red star"))
    assert compute_rewards(scenes_corpus, 0, [short, long, short], reward={f"{__name__}:count_words": 0.5}) == [
        1,
        1.5,
        1,
    ]
    assert sorted(scored_texts[-1]) == ["a red star", "a star"]


@pytest.mark.parametrize(
    ("term", "message"),
    [("no.such:term", "Cannot import"), ("ranker", "is a reward model"), (f"{__name__}:return_scalar", "for each")],
)
def test_invalid_term_raises_user_error(scenes_corpus, term, message):
    with pytest.raises(UserError, match=message):
        compute_rewards(scenes_corpus, 0, [[END]], reward={term: 1})


def test_guidance_contains_only_captions_of_other_training_images(make_components, make_corpus):
    corpus = make_corpus([[f"image number{'x' * image} shows things"] * 2 for image in range(30)])
    ids = np.arange(len(corpus))
    for image, captions in zip(
        ids, make_components(corpus, "idgan", "generator.guidance=5").loader.load_images(ids).guidance
    ):
        sources = {corpus.vocabulary.decode(row) for row in captions}
        assert len(sources) == 5
        assert sources <= {corpus.texts(other)[0] for other in corpus.splits["train"] if other != image}
