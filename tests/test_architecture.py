"""Rules of the package's structure that the import contracts in setup.cfg do not check."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

from duelcap import models

NON_PACKAGE_PREFIXES = "duelcap.tests", "duelcap.benchmarks", "duelcap.examples"


def test_model_files_have_no_device_branch():
    sources = {path.name: path.read_text() for path in Path(models.__file__).parent.rglob("*.py")}
    assert "generator.py" in sources
    assert [name for name, source in sources.items() if re.search(r"is_cuda|is_cpu|device\.type", source)] == []


def test_package_has_no_import_cycle():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph("duelcap", cache_dir=None)
    imports = {
        module: graph.find_modules_directly_imported_by(module) - {module}
        for module in graph.modules
        if not module.startswith(NON_PACKAGE_PREFIXES)
    }
    assert "duelcap.learner.learner" in imports["duelcap.training.trainer"]
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle's modules
