"""The wheel holds the package alone, and runs the main job from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def list_ignored_names(directory, names):
    patterns = [".*", "__pycache__", *["runs", "build", "dist", "*.egg-info"] * (Path(directory) == ROOT)]
    return shutil.ignore_patterns(*patterns)(directory, names)


def test_installed_wheel_launches_outside_checkout(tmp_path, scenes_corpus, quick_settings):
    source, site_directory = tmp_path / "any-name", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=list_ignored_names)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    [wheel] = (source / "dist").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"duelcap"}
    source_files = {
        path for marker in source.glob("*/__init__.py") for path in marker.parent.rglob("*") if path.is_file()
    }
    assert {f"duelcap/{path.relative_to(source)}" for path in source_files} <= set(names)

    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site_directory, wheel]
    subprocess.run(install, check=True, capture_output=True)
    shutil.rmtree(source)
    settings = [f"--set={setting}" for setting in [*quick_settings, "actors=1"]]
    command = [site_directory / "bin" / "duelcap", "launch", "--corpus", scenes_corpus.path, "--run", "run", *settings]
    subprocess.run(
        command, check=True, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site_directory)}, timeout=300
    )
    last_row = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last_row["stage"] == "rl" and "val/CIDEr" in last_row
    assert list((site_directory / "duelcap" / "ops").rglob("*.nbi")), "the workers should have run the installed copy"


def test_help_imports_neither_torch_nor_ray():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "cli.py", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "launch" in result.stdout and "click" in imported and not imported & {"torch", "ray"}
