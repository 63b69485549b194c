"""The benchmark scripts, and the experiment runner of docs/results.md on the sample scenes."""

import json
import zlib
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from duelcap.configs.recipes import load_recipe
from duelcap.metrics import retrieval
from duelcap.monitor.log import LogReader, is_validation

ROOT = Path(__file__).resolve().parents[1]
SCRIPTS = [path for path in sorted(ROOT.glob("benchmarks/*/*.py")) if '"__main__"' in path.read_text()]


def import_benchmark(name):
    """Import with the repository root on `sys.path`, as `python -m benchmarks.NAME` does."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(ROOT)
        return import_module(f"benchmarks.{name}")


def load_experiment_recipes(results_directory):
    module = import_benchmark("quality.experiments")
    experiments = module.read_experiments(module.EXPERIMENTS_PATH, ())
    return experiments, {
        name: load_recipe(experiment.recipe, experiment.size, experiment.build_overrides(results_directory, 0))
        for name, experiment in experiments.items()
    }


def embed_bag_of_words(texts):
    """Replace the sentence encoder, which requires a download."""
    return np.array([np.bincount([zlib.crc32(w.encode()) % 64 for w in text.split()], minlength=64) for text in texts])


@pytest.mark.parametrize("name", [f"{path.parent.name}.{path.stem}" for path in SCRIPTS])
def test_benchmark_script_prints_help(name):
    assert CliRunner().invoke(import_benchmark(name).main, ["--help"]).exit_code == 0


def test_rl_experiments_have_equal_update_counts(tmp_path):
    experiments, recipes = load_experiment_recipes(tmp_path)
    assert (
        len({(recipe.rl.epochs, recipe.batch_size) for name, recipe in recipes.items() if experiments[name].start}) == 1
    )


def test_rl_experiments_match_pretrained_generator_settings(tmp_path):
    experiments, recipes = load_experiment_recipes(tmp_path)
    for name, experiment in experiments.items():
        assert recipes[name].generator == recipes[experiment.start or name].generator


def test_read_experiments_includes_dependencies():
    module = import_benchmark("quality.experiments")
    assert set(module.read_experiments(module.EXPERIMENTS_PATH, ("scst-lag4",))) == {"scst-lag4", "scst", "updown"}


def test_run_experiments_reports_logged_scores_idempotently(scenes_corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(retrieval, "embed_texts", embed_bag_of_words)
    # `mle.epochs` is unset, so the second call must recognize the value that was fitted to the corpus.
    overrides = ["generator={width: 64, embedding: 32, attention: 32}", "batch_size=8"]
    common = {"recipe": "scst", "size": "tiny", "plot": True}
    experiments = {
        "after": common | {"start": "before", "against": ["before"], "set": [*overrides, "rl.epochs=1"]},
        "before": common | {"set": overrides},
    }

    def run_experiments():
        (path := tmp_path / "experiments.yaml").write_text(json.dumps(experiments))
        arguments = [str(scenes_corpus.path), str(tmp_path), f"--experiments={path}"]
        return CliRunner().invoke(import_benchmark("quality.run_experiments").main, arguments)

    result = run_experiments()
    assert result.exit_code == 0, result.output
    logged = {
        name: 100 * [*filter(is_validation, LogReader(tmp_path / f"{name}.0").new_rows())][-1]["val/CIDEr"]
        for name in experiments
    }
    header, _, after, before, _, _, _, comparison = (line.split(" | ") for line in result.stdout.strip().splitlines())
    column = header.index("CIDEr")
    assert [float(after[column]), float(before[column])] == pytest.approx([*logged.values()], abs=0.06)
    assert float(comparison[2].strip("*").split()[0]) == pytest.approx(logged["after"] - logged["before"], abs=0.06)
    assert (tmp_path / "cider-by-time.png").read_bytes().startswith(b"\x89PNG")
    repeated = run_experiments()
    assert repeated.stdout == result.stdout and "Training" not in repeated.stderr

    experiments["after"]["set"].append("rl.rate=0.1")
    assert "differ from its experiment's" in run_experiments().output
