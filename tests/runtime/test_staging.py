"""The directory that Ray uploads: duelcap, and the modules of a recipe's user-defined components."""

import os
import subprocess
import sys
from importlib import invalidate_caches

import pytest

from duelcap.configs.recipes import load_recipe
from duelcap.errors import UserError
from duelcap.runtime import staging
from duelcap.runtime.staging import stage_code


@pytest.fixture
def write_files(tmp_path, monkeypatch):
    """Return a function that writes `{relative path: text}` under a directory on `sys.path`."""

    def write_files(files, directory_name="user code"):
        directory = tmp_path / directory_name
        for name, text in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(text)
        monkeypatch.syspath_prepend(directory)
        invalidate_caches()
        return directory

    return write_files


def list_staged_files(*overrides):
    """Return the relative paths of the staged user files."""
    with stage_code(load_recipe("scst", "tiny", overrides)) as directory:
        assert (directory / "duelcap/cli.py").exists()
        root = directory / "duelcap/uploaded-modules"
        return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}


def test_stage_code_omits_tests_and_bytecode():
    with stage_code() as directory:
        assert [path.name for path in directory.iterdir()] == ["duelcap"]
        assert (directory / "duelcap/corpus/readers/captions.py").exists()
        assert not (directory / "duelcap/tests").exists() and not list(directory.rglob("__pycache__"))
    assert not directory.exists()


def test_stage_code_copies_component_modules_without_importing_them(write_files):
    write_files(dict.fromkeys(["my_generator.py", "my_term.py", "my_unweighted.py", "my_unused.py"], "1 / 0"))
    overrides = ["generator.kind=my_generator:Model", "reward={my_term:score: 1, my_unweighted:score: 0}"]
    assert list_staged_files(*overrides) == {"my_generator.py", "my_term.py"}


@pytest.mark.parametrize("initializers", [[], ["my_package/__init__.py"]], ids=["namespace", "regular"])
def test_stage_code_copies_only_python_source_of_top_level_package(write_files, initializers):
    expected = {*initializers, "my_package/terms/length.py", "my_package/other.py"}
    directory = write_files(dict.fromkeys([*expected, "my_package/weights.bin", "my_package/.venv/a.py"], "1 / 0"))
    (directory / "my_package/terms/cycle").symlink_to(directory / "my_package")
    (directory / "my_package/broken.py").symlink_to("missing.py")
    assert list_staged_files("reward.my_package.terms.length:score=1") == expected


def test_stage_code_follows_imports_within_component_directory(write_files):
    write_files({"my_library.py": ""}, "other directory")
    expected = {
        "my_term.py": "import json, numpy, duelcap, my_library, my_first\ndef score():\n    from my_second.a import b",
        "my_first.py": "import my_term, my_missing, __main__",
        "my_second/__init__.py": "from .my_unused import b\nfrom . import a",
        "my_second/a.py": "import my_invalid.b",
        "my_invalid.py": "def (",
    }
    write_files(expected | {"my_unused.py": "", "numpy/notes.py": ""})
    assert list_staged_files("reward.my_term:score=1") == expected.keys()


@pytest.mark.parametrize("module", ["my_missing", "my_installed", "numpy", "json", "os", "sys", "duelcap.envs.terms"])
def test_stage_code_skips_installed_or_missing_module(write_files, module):
    write_files({"my_installed.py": ""}, "site-packages")
    assert list_staged_files(f"reward.{module}:score=1") == set()


def test_stage_code_rejects_source_above_size_limit(write_files, monkeypatch):
    monkeypatch.setattr(staging, "MAX_USER_SOURCE_BYTES", 2**20)
    write_files({"my_term.py": "import my_table\n" + "#" * 2**19, "my_table.py": "#" * 2**19})
    with pytest.raises(UserError, match=r"my_table\.py.*exceeds 1 MiB"):
        list_staged_files("reward.my_term:score=1")


@pytest.mark.parametrize(("has_own_copy", "expected"), [(False, "7"), (True, "8")])
def test_node_imports_staged_component_unless_it_has_its_own(write_files, tmp_path, has_own_copy, expected):
    (tmp_path / "target.py").write_text("VALUE = 7")
    source = write_files({"my_term.py": "from my_values import VALUE\nscore = lambda: VALUE"})
    (source / "my_values.py").symlink_to(tmp_path / "target.py")
    if has_own_copy:
        (tmp_path / "my_term.py").write_text("score = lambda: 8")
    program = "from duelcap.configs.components import import_component; print(import_component('my_term:score', '')())"
    with stage_code(load_recipe("scst", "tiny", ["reward.my_term:score=1"])) as directory:
        environment = os.environ | {"PYTHONPATH": f"{directory}:{tmp_path}"}
        output = subprocess.check_output([sys.executable, "-P", "-c", program], env=environment, text=True)
    assert output.strip() == expected
