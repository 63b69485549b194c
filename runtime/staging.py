"""Copies the code that remote workers import into one directory, which Ray uploads as their `working_dir`."""

import ast
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from ..configs.components import UPLOADED_MODULES_DIRECTORY
from ..configs.schema import Recipe
from ..errors import UserError

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
MAX_USER_SOURCE_BYTES = 16 * 2**20


@contextmanager
def stage_code(recipe: Recipe | None = None) -> Iterator[Path]:
    """Yield a temporary directory with duelcap, without a clone's tests and data, and the user modules of `recipe`."""
    with tempfile.TemporaryDirectory(prefix="duelcap-") as directory:
        package_copy = Path(directory, "duelcap")
        for subpackage in (path.parent for path in PACKAGE_DIRECTORY.glob("*/__init__.py")):
            shutil.copytree(subpackage, package_copy / subpackage.name, ignore=shutil.ignore_patterns("__pycache__"))
        for module in PACKAGE_DIRECTORY.glob("*.py"):
            shutil.copy(module, package_copy)
        if recipe:
            _copy_user_modules([recipe.generator.kind, *recipe.reward], package_copy / UPLOADED_MODULES_DIRECTORY.name)
        yield Path(directory)


def _copy_user_modules(component_names: list[str], output_directory: Path) -> None:
    """Copy the top-level module of each `module:Name`, and every module in its directory that it imports."""
    module_names = {name.partition(":")[0].partition(".")[0] for name in component_names if ":" in name}
    pending = [path for name in sorted(module_names) for path in _locate_user_module(name)]
    visited, byte_count = set(pending), 0
    while pending:
        module_path = pending.pop()
        for source_path in _list_source_files(module_path):
            if (byte_count := byte_count + source_path.stat().st_size) > MAX_USER_SOURCE_BYTES:
                raise UserError(
                    f"Cannot upload {module_path}: the Python source of the recipe's modules exceeds "
                    f"{MAX_USER_SOURCE_BYTES // 2**20} MiB. Install it in site-packages, here and on every node."
                )
            destination = output_directory / source_path.relative_to(module_path.parent)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source_path, destination)
            imported = {path for name in _list_imports(source_path) for path in _locate_user_module(name)}
            pending += [path for path in imported - visited if path.parent == module_path.parent]
            visited.update(pending)


def _locate_user_module(name: str) -> list[Path]:
    """Return the file or directories of a top-level module, without importing it. Omit installed modules."""
    if name in ("duelcap", "__main__") or not name.isidentifier():
        return []
    try:
        spec = find_spec(name)
    except ValueError:  # the module is in sys.modules without a spec
        return []
    if spec is None:
        return []
    paths = map(Path, spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else []))
    return [path for path in paths if not _is_installed(path)]


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & {*path.parts}) or path.is_relative_to(sysconfig.get_path("stdlib"))


def _list_source_files(path: Path) -> Iterator[Path]:
    if path.suffix == ".py" and path.is_file():
        yield path
    elif path.name.isidentifier() and path.is_dir():
        for child in sorted(path.iterdir()):
            if not (child.is_symlink() and child.resolve() in map(Path.resolve, child.parents)):  # a symlink cycle
                yield from _list_source_files(child)


def _list_imports(source_path: Path) -> Iterator[str]:
    """Yield the top-level module name of every absolute import statement in `source_path`."""
    with suppress(SyntaxError):  # reported if a worker imports the file
        for node in ast.walk(ast.parse(source_path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
