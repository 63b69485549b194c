"""The batched environment against Gymnasium's vector API and its wrappers."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import vector as wrappers
from PIL import Image

import duelcap.envs  # noqa: F401
from duelcap import UserError
from duelcap.corpus.vocabulary import END, PAD, START

ENV_ID = "duelcap/Caption-v0"


@pytest.fixture
def create_envs(scenes_corpus):
    return lambda **kwargs: gymnasium.make_vec(
        ENV_ID, **{"num_envs": 4, "corpus": scenes_corpus.path, "max_length": 6} | kwargs
    )


def test_reset_options_apply_to_one_episode(create_envs):
    envs = create_envs()
    for options, expected_row_count in [({"copies": 5}, 20), ({"copies": 5}, 20), ({"images": [1, 2]}, 2), (None, 4)]:
        observation, info = envs.reset(options=options)
        assert envs.num_envs == len(info["images"]) == expected_row_count
        assert observation in envs.observation_space
        assert envs.step(envs.action_space.sample())[0] in envs.observation_space


def test_batched_gymnasium_spaces_contain_tensors(create_envs):
    envs = create_envs()
    assert envs.observation_space == batch_space(envs.single_observation_space, 4)
    assert envs.action_space == batch_space(envs.single_action_space, 4)
    observation, _ = envs.reset()
    assert all(isinstance(value, torch.Tensor) for value in observation.values())
    assert observation | {"tokens": observation["tokens"] - 1} not in envs.observation_space
    assert torch.full((4,), END) in envs.action_space


def test_action_space_keeps_its_seed_across_resets(create_envs):
    envs, samples = create_envs(), []
    for _ in range(2):
        envs.action_space.seed(7)
        envs.reset()
        samples.append([envs.action_space.sample().tolist() for _ in range(2)])
    assert samples[0] == samples[1] and samples[0][0] != samples[0][1]


def test_reset_mask_resets_only_the_selected_rows(create_envs, scenes_corpus):
    envs, mask = create_envs(), np.array([False, True, False, True])
    with pytest.raises(ResetNeeded):
        envs.reset(options={"reset_mask": mask})
    envs.reset(options={"images": [0, 1, 2, 3]})
    envs.step([5, 6, 7, 8])
    observation, info = envs.reset(options={"reset_mask": mask, "images": [9, 10], "prefixes": [[4, 9], [PAD, PAD]]})
    assert observation["tokens"][:, :2].tolist() == [[5, PAD], [4, 9], [7, PAD], [PAD, PAD]]
    assert info["images"].tolist() == [0, 9, 2, 10] and info["_images"].tolist() == mask.tolist()

    expected_envs, actions = create_envs(), scenes_corpus.load_consensus_captions(info["images"], 6)
    expected, _ = expected_envs.reset(options={"images": info["images"], "prefixes": observation["tokens"]})
    torch.testing.assert_close(observation, expected)
    assert envs.step(actions)[1].tolist() == expected_envs.step(actions)[1].tolist()
    envs.reset(options={"reset_mask": mask})
    with pytest.raises(ResetNeeded, match="2 of 4 rows"):
        envs.step(actions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": 0}, "no option 'image'"),
        ({"copies": 0}, "copies must be a positive integer"),
        ({"copies": 1.5}, "copies must be a positive integer"),
        ({"images": []}, "non-empty"),
        ({"images": [-1]}, "not -1"),
        ({"images": [240]}, "from 0 to 239"),
        ({"images": [0.5]}, "integers"),
        ({"prefixes": [[1_000_000]] * 4}, "not 1000000"),
        ({"prefixes": [[5, 6]] * 2}, "shape"),
        ({"prefixes": [[5], [5, 6], [5], [5]]}, "rectangular"),
        ({"prefixes": [[PAD, 5]] * 4}, "followed by padding"),
        ({"prefixes": [[START, 5]] * 4}, "start token"),
        ({"prefixes": [[5] * 7] * 4}, "7 words, but max_length=6"),
        ({"reset_mask": np.ones(3, bool)}, "reset_mask must"),
        ({"reset_mask": np.zeros(4, bool)}, "reset_mask must"),
        ({"reset_mask": np.ones(4, int)}, "reset_mask must"),
        ({"reset_mask": np.ones(4, bool), "images": [0]}, "selects 4 rows"),
    ],
)
def test_invalid_reset_option_raises_without_changing_episode(create_envs, options, message):
    envs = create_envs()
    envs.reset(options={"prefixes": [[7]] * 4})
    with pytest.raises(UserError, match=message):
        envs.reset(options=options)
    assert envs.step([8] * 4)[0]["tokens"][:, :3].tolist() == [[7, 8, PAD]] * 4


@pytest.mark.parametrize("actions", [[5] * 8, [[5, 6]] * 2, [0.5] * 4, [-1] * 4, [10**6] * 4])
def test_invalid_actions_raise_value_error(create_envs, actions):
    envs = create_envs()
    envs.reset()
    with pytest.raises(ValueError, match="actions must"):
        envs.step(actions)


@pytest.mark.parametrize("kwargs", [{"num_envs": 0}, {"max_length": 0}, {"split": "dev"}, {"render_mode": "human"}])
def test_constructor_error_names_invalid_argument(create_envs, kwargs):
    with pytest.raises(UserError, match=next(iter(kwargs))):
        create_envs(**kwargs)


def test_single_environment_rejects_unknown_options(scenes_corpus):
    with pytest.raises(UserError, match="no option 'images'"):
        gymnasium.make(ENV_ID, corpus=scenes_corpus.path).reset(options={"images": [0]})


def test_observation_mutation_does_not_change_episode(create_envs):
    envs = create_envs()
    observation, _ = envs.reset()
    expected_features = observation["image"].clone()
    for value in observation.values():
        value.fill_(5)
    observation = envs.step([7] * 4)[0]
    assert torch.equal(observation["image"], expected_features) and observation["tokens"].sum() == 28


def test_render_returns_frames_for_each_mode(create_envs, scenes_corpus):
    frames = {}
    for render_mode in (None, "ansi", "rgb_array"):
        envs = create_envs(render_mode=render_mode)
        envs.reset(options={"images": [3], "prefixes": [scenes_corpus.vocabulary.encode("a red star")]})
        frames[render_mode] = envs.render()
    assert frames[None] is None and frames["ansi"] == ("a red star",)
    with Image.open(scenes_corpus.picture(3)) as image:
        np.testing.assert_array_equal(frames["rgb_array"], [image])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("convert_actions", [np.asarray, torch.as_tensor])
def test_wrapper_outputs_match_sync_vector_env(create_envs, scenes_corpus, convert_actions):
    envs, expected_envs = (
        wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(create_envs(**kwargs)))
        for kwargs in ({}, {"vectorization_mode": "sync"})
    )
    for image in (0, 1):
        envs.reset(options={"images": [image], "copies": 4})
        expected_envs.reset(options={"image": image})
        for actions in scenes_corpus.load_references([image], 6)[0, :4].T.clip(
            min=END + 1
        ):  # all rows run to max_length
            _, rewards, terminated, _, info = envs.step(convert_actions(actions))
            _, expected_rewards, expected_terminated, _, expected_info = expected_envs.step(actions)
            assert rewards.tolist() == pytest.approx(expected_rewards.tolist(), rel=1e-5)
            assert terminated.tolist() == expected_terminated.tolist()
        assert info["episode"]["r"] == pytest.approx(expected_info["episode"]["r"]) and info["episode"]["r"].all()
        assert info["episode"]["l"].tolist() == [6] * 4 and info["_terms"].all()
        assert info["terms"]["cider"].numpy() == pytest.approx(expected_info["terms"]["cider"])
