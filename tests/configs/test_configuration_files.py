"""The YAML of recipes, cluster files and `--set` options."""

import random
import re
import traceback
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from duelcap.commands import cli
from duelcap.configs.cluster import load_cluster
from duelcap.configs.recipes import list_recipe_names, load_recipe, load_user_settings
from duelcap.errors import UserError
from duelcap.runtime import launcher


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home").mkdir()


def load_recipe_text(text, *overrides):
    Path("file.yaml").write_text(f"base: scst\n{text}")
    return load_recipe("file.yaml", "tiny", overrides)


def load_cluster_text(text):
    Path("file.yaml").write_text(text)
    return load_cluster(Path("file.yaml")).settings


def assert_rejected(load, text, expected_message):
    with pytest.raises(UserError, match=f"file.yaml.*{re.escape(expected_message)}") as error:
        load(text)
    return "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "text",
    [
        "rl.epochs: 3",
        "rl: {samples: 5}\nrl.epochs: 3",
        "sizes.tiny.rl.epochs: 3",
        "rl.epochs: 1\nsizes: {tiny: {rl.epochs: 3}}",
        "sizes: {paper: {rl: &long {epochs: 9}}}\nrl: {<<: *long, epochs: 3}",
    ],
)
def test_yaml_key_forms_equal_override(text):
    assert load_recipe_text(text).rl == load_recipe("scst", "tiny", ["rl.epochs=3"]).rl
    assert load_user_settings("file.yaml", "tiny", [])["rl"]["epochs"] == 3


def test_load_recipe_accepts_mixed_key_nesting():
    generator = random.Random(0)
    for name in list_recipe_names():
        expected, settings = load_recipe(name, "tiny", ["reward={package.module:term: 2}"]), {}
        for group, values in expected.model_dump(mode="json").items():
            if not isinstance(values, dict):
                settings[group] = values
                continue
            for key, value in values.items():
                if generator.random() < 0.5:
                    settings[f"{group}.{key}"] = value
                else:
                    settings.setdefault(group, {})[key] = value
        Path("file.yaml").write_text(yaml.safe_dump(settings))
        assert load_recipe("file.yaml", "tiny") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rl: {epochs: 3}\nseed: 1\nrl: {samples: 8}", "repeats the key 'rl' (lines 2 and 4)"),
        ("base: best", "'base' (lines 1 and 2)"),
        ("sizes:\n  paper:\n    rl:\n      rate: 1\n      'rate': 2", "'sizes.paper.rl.rate' (lines 5 and 6)"),
        ("rl: {epochs: 3}\nrl.epochs: 4", "'rl.epochs' (lines 2 and 3)"),
        ("reward.a.b:c: 1\nreward: {'a.b:c': 2}", "'reward.a.b:c' (lines 2 and 3)"),
        ("rl.epochs: 4\nrl: 3", "'rl' (lines 2 and 3)"),
        ("rl.epoch: 3", "line 2: Unknown setting 'rl.epoch'. Did you mean 'rl.epochs'?"),
        ("seed.value: 3", "Unknown setting 'seed.value'"),
        ("sizes: {paper: {rl.epoch: 3}}", "Unknown setting 'rl.epoch'"),
        ("sizes: {huge: {seed: 3}}", "'huge', which is not a size: tiny, small, paper"),
        ("size: paper", "size=paper has no effect. Use --size"),
        ("rl.epochs: off", "rl.epochs=off: expected a finite number >= 0"),
        ("seed: true", "seed=true: expected an integer"),
        ("checkpoint_seconds: 1:30", "checkpoint_seconds=1:30"),
        ("precision: no", "precision=no: expected auto or bf16 or fp32"),
        ("rl:", "rl=(empty): expected a mapping"),
        ("rl: {baseline: others, samples: 1}", "rl.samples of 2 or more"),
        ("name: !env NAME", "line 2: unsupported tag"),
        ("seed: [2024-13-01]", "malformed"),
        ("rl: &cycle {epochs: *cycle}", "alias that contains itself"),
        ("a0: &a0 0\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40)), "100,000 YAML nodes"),
    ],
    ids=lambda value: value[:30],
)
def test_load_recipe_reports_location_of_invalid_setting(text, message):
    assert_rejected(load_recipe_text, text, message)


def test_error_cites_source_of_effective_value():
    Path("base.yaml").write_text("base: scst\nrl.samples: 0")
    Path("child.yaml").write_text("base: base.yaml\nrl.epochs: 1")
    with pytest.raises(UserError, match=r"^base\.yaml, line 2: Invalid setting rl\.samples=0"):
        load_recipe("child.yaml")
    with pytest.raises(UserError, match=r"^--set: Invalid setting rl\.samples=-1"):
        load_recipe("child.yaml", None, ["rl.samples=-1"])


def test_override_rejects_duplicate_keys():
    with pytest.raises(UserError, match="--set rl repeats the key 'epochs'"):
        load_recipe_text("", "rl={epochs: 1, epochs: 2}")


def test_last_override_takes_precedence():
    assert load_recipe_text("rl.epochs: 1", "rl={epochs: 2}", "rl.epochs=3").rl.epochs == 3


def test_scalars_are_parsed_by_setting_type():
    recipe = load_recipe_text("rl.rate: 1e-4\nseed: 010\nvalidation_images: 2e3\naudit: on\nstart_from: 2027-01-07")
    assert (recipe.rl.rate, recipe.seed, recipe.validation_images) == (0.0001, 10, 2000)
    assert (recipe.audit, recipe.start_from) == (True, "2027-01-07")
    for text, expected in [("007", "007"), ("off", "off"), ("a: b #1", "a: b #1"), ("'a'", "a"), ("null", None)]:
        assert load_recipe_text("", f"start_from={text}").start_from == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("redis:", "redis=(empty): expected auto, none or a URL"),
        ("redis: off", "redis=off: expected auto, none or a URL"),
        ("redis: redis://:sesame@host:63x", "redis=redis://***@host:63x: malformed host or port"),
        ("redis: {password: sesame}", "redis={...}"),
        ("redis: redis://:sesame@host: 6379", "not valid YAML: mapping values are not allowed here at line 1"),
        ("redis: 'redis://:sesame@host", "not valid YAML"),
        (
            "actors: 2\nactor_gpus: 1.5",
            "line 2: Invalid setting actor_gpus=1.5: expected a finite number >= 0 and <= 1, or",
        ),
        ("threads: max", "threads=max: expected an integer > 0, or auto"),
        ("actors: yes", "actors=yes: expected an integer >= 1 and <= 1024"),
        ("address: 8265", "address=8265: expected local, auto"),
        ("address: head:99999", "address=head:99999: expected local, auto"),
        ("address: http://head:82b5", "address=http://head:82b5: expected local, auto"),
        ("runs: ~no-such-user/runs", "runs=~no-such-user/runs"),
        ("rl.epochs: 3", "'rl.epochs' belongs in the recipe"),
        ("cluster_name: a\nmetadata:\n  actors: 0", "line 3: Invalid setting actors=0"),
        ("cluster_name: a\nmetadata: off", "`metadata` must be a mapping"),
    ],
)
def test_cluster_file_error_omits_password(text, message):
    assert "sesame" not in assert_rejected(load_cluster_text, text, message)


def test_launch_expands_home_directory_in_paths(monkeypatch):
    home = Path.home()
    assert load_cluster_text("runs: ~").runs == home
    assert load_cluster_text("redis: unix://~/redis.sock").redis == f"unix://{home}/redis.sock"
    (home / "base.yaml").write_text("base: scst\nseed: 5")
    (home / "recipe.yaml").write_text("base: ~/base.yaml")
    (home / "cluster.yaml").write_text("runs: ~/runs")
    calls = []
    monkeypatch.setattr(launcher, "run_on_ray", lambda *arguments: calls.append(arguments))
    CliRunner().invoke(cli, ["launch", "--cluster=~/cluster.yaml", "--recipe=~/recipe.yaml", "--corpus=~/corpus"])
    [(request, cluster)] = calls
    assert (request.corpus, request.get_run_directory(cluster.runs).parent) == (home / "corpus", home / "runs")
    assert request.recipe == str(home / "recipe.yaml") and load_recipe(request.recipe).seed == 5
