import json
import os
import shutil
import signal
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from bfloat16_emulation import emulate_bfloat16

from duelcap.actors.actor import Actor
from duelcap.configs.recipes import load_recipe
from duelcap.corpus.build.pipeline import prepare_corpus
from duelcap.corpus.build.synthetic import prepare_sample_corpus
from duelcap.corpus.store import Corpus
from duelcap.envs.reward import Reward
from duelcap.learner.learner import Learner
from duelcap.models.batch import BatchLoader
from duelcap.models.model_set import ModelSet
from duelcap.models.token_bridge import TokenBridge
from duelcap.monitor.log import LogReader
from duelcap.replay.messages import RolloutRequest
from duelcap.storage.run import Run
from duelcap.training.local import train_locally
from duelcap.training.run_setup import open_run

# The workers of pytest-xdist occupy the cores already. Subprocesses inherit the variable.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)

# A shell's background job ignores SIGINT, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Schedule the files that launch Ray first, so that no worker is left with a long one at the end."""
    items.sort(key=lambda item: not item.path.name.startswith(("test_launch", "test_installation")))


@pytest.fixture(scope="session")
def quick_settings():
    """Return the overrides for a run of a few seconds."""
    return [
        "generator={width: 64, embedding: 32, attention: 32, guidance_width: 32, dropout: 0.1}",
        "judges.width=32",
        "batch_size=16",
        "mle.epochs=2",
        "warmup.epochs=1",
        "rl.epochs=2",
        "log_every=4",
    ]


@pytest.fixture(scope="session")
def scenes_corpus(tmp_path_factory):
    return prepare_sample_corpus(tmp_path_factory.mktemp("scenes") / "corpus", image_count=240)


@pytest.fixture(scope="session")
def make_corpus(tmp_path_factory):
    def make_corpus(captions, region_count_range=(3, 6), feature_dim=16, features=None):
        """Build a corpus from each image's `captions`. `features` default to random, and the last 20% is `val`."""
        directory, rng = tmp_path_factory.mktemp("corpus"), np.random.default_rng(0)
        (directory / "bu_att").mkdir()
        (directory / "bu_box").mkdir()
        rows = []
        for index, texts in enumerate(captions):
            region_count = rng.integers(*region_count_range, endpoint=True)
            regions = rng.normal(size=(region_count, feature_dim)) if features is None else features[index]
            corners = rng.uniform(0, 60, (len(regions), 2))
            boxes = np.hstack([corners, corners + rng.uniform(5, 40, corners.shape)])
            np.savez(directory / "bu_att" / f"{index}.npz", feat=regions.astype(np.float32))
            np.save(directory / "bu_box" / f"{index}.npy", boxes)
            split = "train" if index < 0.8 * len(captions) else "val"
            rows.append({"file_name": f"{index}.jpg", "text": texts, "split": split})
        (directory / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        prepare_corpus(directory / "metadata.jsonl", directory / "corpus", directory / "bu_att", None)
        return Corpus(directory / "corpus")

    return make_corpus


@pytest.fixture(scope="session")
def ragged_corpus(make_corpus):
    """Return a corpus with varying region, caption and word counts, and rare words that only copying can produce."""
    rng = np.random.default_rng(1)
    frequent_words = ["dog", "cat", "runs", "sits", "on", "the", "grass", "red", "big"]

    def sample_caption():
        words = [*rng.choice(frequent_words, rng.integers(2, 12))]
        if rng.random() < 0.25:
            words[rng.integers(len(words))] = "rare" + "".join(rng.choice(list("abcde"), 2))
        return " ".join(words)

    return make_corpus([[sample_caption() for _ in range(rng.integers(1, 8))] for _ in range(40)])


@pytest.fixture
def bfloat16_emulation():
    with emulate_bfloat16():
        yield


@pytest.fixture(scope="session")
def make_components(quick_settings):
    def make_components(corpus, recipe_name, *overrides, device="cpu"):
        """Return a recipe, its untrained models, a loader, a learner and an actor's `generate_rollout`."""
        recipe = load_recipe(recipe_name, "tiny", [*quick_settings, "precision=fp32", "max_length=10", *overrides])
        models = ModelSet.for_corpus(recipe, corpus, torch.device(device))
        loader = BatchLoader(corpus, recipe, models.device)
        actor, learner = Actor(recipe, models, loader), Learner(recipe, models, loader)

        def generate_rollout(image_ids, seed=0):
            request = RolloutRequest(
                id=(1, 0, 0), images=np.asarray(image_ids), seed=seed, min_policy_version=0, compute_rewards=True
            )
            return actor.generate_rollout(request, 0)

        return SimpleNamespace(
            recipe=recipe,
            models=models,
            generator=models.generator,
            loader=loader,
            learner=learner,
            generate_rollout=generate_rollout,
        )

    return make_components


@pytest.fixture(scope="session")
def make_reward():
    def make_reward(corpus, weights, reward_models=None):
        """Return the `Reward` of captions in the vocabulary of `corpus`."""
        return Reward(TokenBridge(corpus.vocabulary, corpus), weights, {}, reward_models or {})

    return make_reward


@pytest.fixture(scope="session")
def train_run(quick_settings):
    def train_run(path, recipe_name, corpus, *overrides, should_stop=lambda: False):
        """Create or resume the run at `path` with `quick_settings`, train it in this process and return it."""
        run = open_run(path, recipe_name, "tiny", corpus.path, [*quick_settings, "precision=fp32", *overrides])
        train_locally(run, should_stop)
        return run

    return train_run


@pytest.fixture(scope="session")
def copy_trained_run(tmp_path_factory, train_run):
    @cache
    def train_shared_run(*arguments):
        return train_run(tmp_path_factory.mktemp("shared_run"), *arguments)

    def copy_trained_run(path, *arguments):
        """Return `train_run(path, *arguments)` as a private copy of a run that is trained once per session."""
        return Run(shutil.copytree(train_shared_run(*arguments).path, path, dirs_exist_ok=True))

    return copy_trained_run


@pytest.fixture(scope="session")
def read_metric():
    def read_metric(run, key, stage=None):
        """Return the logged values of `key`, in all stages or only in `stage`."""
        return [row[key] for row in LogReader(run.path).new_rows() if key in row and stage in (None, row["stage"])]

    return read_metric


@pytest.fixture(scope="session")
def read_validations():
    return lambda run: [row for row in LogReader(run.path).new_rows() if "val/CIDEr" in row]


@pytest.fixture
def write_reward_module(tmp_path, monkeypatch):
    module_name = f"rewards_{abs(hash(tmp_path))}"
    (tmp_path / "modules").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "modules")

    def write_reward_module(source):
        """Write `source` as an importable module, and return the `module:Name` of its `compute_reward`."""
        (tmp_path / "modules" / f"{module_name}.py").write_text(source)
        return f"{module_name}:compute_reward"

    return write_reward_module
