"""Loads a recipe by merging the size's settings, the recipe files and the user's overrides, in that order."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ..errors import UserError
from .assignments import Assignment, apply_assignments, get_fields, parse_overrides, read_assignments
from .documents import compose_file, read_yaml
from .schema import Recipe
from .validation import build_setting_error, format_location, validate_settings

METHODS_DIRECTORY = Path(__file__).with_name("methods")
SIZES_PATH = Path(__file__).with_name("sizes.yaml")
DEFAULT_RECIPE = "idgan"


@dataclass(frozen=True)
class RecipeFile:
    path: Path
    is_built_in: bool
    base: str | None
    assignments: list[Assignment]  # without `base`; those under `sizes` have the keys ("sizes", SIZE, ...)

    def select_assignments(self, size: str) -> list[Assignment]:
        """Return the assignments for all sizes, followed by those for `size`."""
        return [item for item in self.assignments if item.keys[0] != "sizes"] + _select_size(self.assignments, size)


def list_recipe_names() -> list[str]:
    return sorted(path.stem for path in METHODS_DIRECTORY.glob("*.yaml"))


def apply_overrides(settings: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Return a recipe's `settings` with the `KEY=VALUE` options in `overrides` applied."""
    return apply_assignments(settings, parse_overrides(overrides, Recipe))


def load_recipe_file_settings(name: str | None, size: str) -> dict[str, Any] | None:
    """Return the merged settings of the recipe file `name` and its bases, or None for a built-in recipe."""
    if name is None or name in list_recipe_names():
        return None
    return apply_assignments({}, _collect_assignments(_read_recipe_files(name), size))


def load_user_settings(name: str | None, size: str, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the settings in the user's recipe files and `overrides`, without those of a built-in base."""
    user_files = [file for file in _read_recipe_files(name or DEFAULT_RECIPE) if not file.is_built_in]
    return apply_overrides(apply_assignments({}, _collect_assignments(user_files, size)), overrides)


def get_default_size(corpus: Path | None) -> str:
    return "small" if corpus else "tiny"


def load_recipe(name: str | None = None, size: str | None = None, overrides: Sequence[str] = ()) -> Recipe:
    """Load and validate `name`, a built-in recipe or a YAML file, at `size` and with `overrides` applied."""
    name, size, sizes = name or DEFAULT_RECIPE, size or "small", read_yaml(SIZES_PATH)
    if size not in sizes:
        raise UserError(f"Unknown size {size!r}. The sizes are: {', '.join(sizes)}.")
    files = _read_recipe_files(name)
    built_in = _collect_assignments([file for file in files if file.is_built_in], size)
    provided = _collect_assignments([file for file in files if not file.is_built_in], size)
    provided += parse_overrides(overrides, Recipe)
    settings = apply_assignments({"name": Path(name).stem, "size": size, **sizes[size]}, built_in + provided)
    if settings["size"] != size:
        location = format_location(next(item for item in reversed(provided) if item.keys[0] == "size"))
        raise UserError(
            f"{location}size={settings['size']} has no effect. Use --size, with one of: {', '.join(sizes)}."
        )
    return validate_settings(Recipe, settings, provided)


def copy_recipe(name: str, output_directory: Path) -> Path:
    """Copy the recipe file `name` and its base files into `output_directory`, and return the path of its copy.

    Nothing is merged, so the copy distinguishes the user's settings from defaults as the original does, at every size.
    """
    base: str | None = None
    for index, file in enumerate(_read_recipe_files(name)):
        if file.is_built_in:
            base = file.path.stem
            continue
        path = output_directory / str(index) / file.path.name
        path.parent.mkdir(parents=True)
        path.write_text(yaml.safe_dump(apply_assignments({"base": base}, file.assignments), sort_keys=False))
        base = f"../{index}/{path.name}"
    return path


def _collect_assignments(files: Sequence[RecipeFile], size: str) -> list[Assignment]:
    return [assignment for file in files for assignment in file.select_assignments(size)]


def _select_size(assignments: Sequence[Assignment], size: str) -> list[Assignment]:
    return [replace(item, keys=item.keys[2:]) for item in assignments if item.keys[:2] == ("sizes", size)]


def _read_recipe_files(name: str) -> list[RecipeFile]:
    """Return the recipe `name` and its bases, with the root base first."""
    files: list[RecipeFile] = []
    built_in_names, size_names = list_recipe_names(), list(read_yaml(SIZES_PATH))
    next_name: str | None = name
    while next_name:
        is_built_in, directory = next_name in built_in_names, files[-1].path.parent if files else Path()
        path = METHODS_DIRECTORY / f"{next_name}.yaml" if is_built_in else directory / os.path.expanduser(next_name)  # noqa: PTH111
        if not path.is_file():
            raise UserError(
                f"{f'{files[-1].path}, base: ' if files else ''}Unknown recipe {next_name!r}. "
                f"Name a YAML file or one of: {', '.join(built_in_names)}."
            )
        if any(path.samefile(file.path) for file in files):
            raise UserError(f"The recipe {path} is its own base.")
        files.append(_read_recipe_file(path, is_built_in, size_names))
        next_name = files[-1].base
    return files[::-1]


def _read_recipe_file(path: Path, is_built_in: bool, size_names: Sequence[str]) -> RecipeFile:
    schema = {**get_fields(Recipe), "base": str | None, "sizes": dict.fromkeys(size_names, Recipe)}
    base, assignments = None, []
    for assignment in read_assignments(compose_file(path), schema, str(path)):
        keys, location = assignment.keys, format_location(assignment)
        if keys[0] == "base":
            if len(keys) > 1 or not isinstance(assignment.value, str | None):
                raise UserError(f"{location}`base` must be the name of one built-in recipe or YAML file.")
            base = assignment.value
        elif keys[0] == "sizes" and len(keys) > 1 and keys[1] not in size_names:
            raise UserError(f"{location}`sizes` names {keys[1]!r}, which is not a size: {', '.join(size_names)}.")
        elif keys[0] != "sizes" or len(keys) > 2:
            assignments.append(assignment)
        elif assignment.value not in (None, {}):
            raise UserError(f"{location}`sizes` must map each size's name to a mapping of settings.")
    for size in () if is_built_in else size_names:
        _check_keys(_select_size(assignments, size))
    return RecipeFile(path, is_built_in, base, assignments)


def _check_keys(assignments: Sequence[Assignment]) -> None:
    """Reject unknown keys in the block of one size, even if another size is selected."""
    settings = apply_assignments({}, assignments)
    try:
        Recipe.model_validate(settings)
    except ValidationError as error:
        for details in error.errors():
            if details["type"] == "extra_forbidden":
                raise build_setting_error(Recipe, settings, assignments, details) from None
