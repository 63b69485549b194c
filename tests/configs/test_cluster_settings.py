"""Loading cluster files and splitting `--set` options."""

from pathlib import Path

import pytest

import duelcap
from duelcap.configs.cluster import Cluster, load_cluster, split_overrides
from duelcap.configs.schema import Recipe
from duelcap.errors import UserError

PACKAGE_DIRECTORY = Path(duelcap.__file__).parent


def test_ray_yaml_equals_default_settings():
    cluster_file = load_cluster(PACKAGE_DIRECTORY / "ray.yaml")
    assert cluster_file.settings == Cluster()
    assert not cluster_file.uses_jobs_api


def test_split_overrides_partitions_by_setting_name():
    assert not set(Cluster.model_fields) & set(Recipe.model_fields)
    cluster_overrides, recipe_overrides = split_overrides(
        ["actors=3", "rl.epochs=2", "redis=redis://:a=b@127.0.0.1:1/0", "seed=1"]
    )
    assert recipe_overrides == ["rl.epochs=2", "seed=1"]
    settings = load_cluster(PACKAGE_DIRECTORY / "ray.yaml", cluster_overrides).settings
    assert (settings.actors, settings.redis) == (3, "redis://:a=b@127.0.0.1:1/0")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_load_cluster_accepts_windows_encodings(tmp_path, encoding):
    (tmp_path / "c.yaml").write_text("actors: 5\r\n\r\nlearners: 2\r\n", encoding=encoding)
    assert load_cluster(tmp_path / "c.yaml").settings == Cluster(actors=5, learners=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("actor: 3", "Did you mean 'actors'"),
        ("actors: 0", "actors"),
        ("actor_gpus: 2", "actor_gpus"),
        ("learner_cpus: 1.5", "whole numbers"),
        ("address: ray://127.0.0.1:10001", "HOST:PORT"),
        ("address: head", "HOST:PORT"),
        ("redis: hunter2@127.0.0.1", "redis://"),
        ("- actors", "name: value"),
        ("provider: {type: local}\nmetadata: {actorz: 1}", "actorz"),
    ],
)
def test_load_cluster_reports_invalid_setting(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message) as error:
        load_cluster(tmp_path / "c.yaml")
    assert "hunter2" not in str(error.value)
