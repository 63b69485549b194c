import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from redis_process import redis_server, shared_redis  # noqa: F401

from duelcap.commands import cli
from duelcap.formats import CHECKPOINT_FORMAT
from duelcap.storage.checkpoints import load_tensors
from duelcap.storage.run import Run

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples"
# A user's module. It records what a worker imports, and its reward terms fail while a flag file exists.
PROBE_SOURCE = """
import json, sys, time
from pathlib import Path
import numpy as np
import duelcap

DIRECTORY = Path({directory!r})  # not __file__, which may be a staged copy
if "worker" in Path(sys.argv[0]).name:
    (DIRECTORY / "imports.json").write_text(json.dumps([str(Path(duelcap.__file__).resolve().parent), sys.path]))

def compute_reward(captions):
    while (DIRECTORY / "block").exists():
        time.sleep(0.1)
    time.sleep(0.1)  # limits the CPU load of the run while other workers start
    scale = 1e30 if (DIRECTORY / "overflow").exists() else 0
    return scale * np.random.rand(len(captions.images))

def compute_faulty_reward(captions):
    if (DIRECTORY / "raise").exists():
        raise ZeroDivisionError("the root cause")
    return compute_reward(captions)
"""


@pytest.fixture(scope="module")
def probe_directory(tmp_path_factory):
    """The directory of the module `probe`."""
    directory = tmp_path_factory.mktemp("probe")
    (directory / "probe.py").write_text(PROBE_SOURCE.format(directory=str(directory)))
    return directory


@pytest.fixture
def inject_reward_fault(probe_directory):
    """Return a context manager in which the terms of `probe` have the fault `raise`, `block` or `overflow`."""

    @contextmanager
    def inject_reward_fault(fault):
        (probe_directory / fault).touch()
        try:
            yield
        finally:
            (probe_directory / fault).unlink()

    return inject_reward_fault


@pytest.fixture(scope="session")
def long_run_settings(quick_settings):
    """Settings for a run that outlasts any test."""
    return [*quick_settings, "mle.epochs=1", "rl.epochs=1000", "rl.validate_every=8", "audit=true", "log_every=1"]


@pytest.fixture(scope="session")
def example_settings():
    """Settings that use the generator, the reward model and the reward term in examples/."""
    return [
        "generator.kind=gru_generator:GruGenerator",
        "generator.arguments.layer_count=2",
        "reward.bag_of_words_discriminator:BagOfWords=0.2",
        "reward_arguments.bag_of_words_discriminator:BagOfWords.embedding_dim=16",
        "reward.length_reward:compute_length_reward=0.5",
        "reward_arguments.length_reward:compute_length_reward.target_length=5",
    ]


@pytest.fixture(scope="session")
def check_example_components():
    def check_example_components(run):
        """Assert that the `RunProcess` has trained with each component of `example_settings`."""
        keys = {key for row in run.read_metrics() if row["stage"] == "rl" for key in row}
        assert {"reward/bag_of_words_discriminator:BagOfWords", "reward/length_reward:compute_length_reward"} <= keys
        tensors, _ = load_tensors(Run(run.path).checkpoint_path, CHECKPOINT_FORMAT)
        assert any("cells.1." in key for key in tensors)
        assert any("BagOfWords" in key and tensor.shape[1:] == (16,) for key, tensor in tensors.items())

    return check_example_components


@pytest.fixture(scope="module")
def user_environment(probe_directory):
    """Environment variables with which `probe` and the modules in examples/ are importable."""
    return {"PYTHONPATH": os.pathsep.join(map(str, [probe_directory, EXAMPLES_DIRECTORY])), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def invoke_cli():
    return lambda *arguments: CliRunner().invoke(cli, list(map(str, arguments)))
