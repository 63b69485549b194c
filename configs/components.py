"""Generators, reward models and reward terms by name, with arguments that are checked against their annotations."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic import create_model

from ..errors import UserError
from .schema import BUILT_IN_COMPONENTS, Settings
from .validation import validate_settings

# Exists only in the copy of the package that `runtime.staging` uploads to a cluster.
UPLOADED_MODULES_DIRECTORY = Path(__file__).resolve().parents[1] / "uploaded-modules"


def import_component(name: str, role: str) -> Any:
    """Import `name`, which is `module:Name` or a built-in alias of one. `role` names its kind in errors."""
    if UPLOADED_MODULES_DIRECTORY.is_dir() and str(UPLOADED_MODULES_DIRECTORY) not in sys.path:
        sys.path.append(str(UPLOADED_MODULES_DIRECTORY))  # last, because a node's own copy may have data files
    try:
        component = pkgutil.resolve_name(BUILT_IN_COMPONENTS.get(name, name))
    except (Exception, SystemExit) as error:
        hint = " Is its directory on PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
        raise UserError(f"Cannot import the {role} {name!r} ({type(error).__name__}: {error}).{hint}") from error
    if not callable(component):
        raise UserError(f"The {role} {name!r} is not callable: its type is {type(component).__name__}.")
    return component


def validate_arguments(
    name: str, component: Callable[..., Any], positional_count: int, arguments: Mapping[str, Any],
    shared: Mapping[str, Any] | None = None,
) -> dict[str, Any]:  # fmt: skip
    """Return `arguments`, converted to the types of the parameters of `component` after its first `positional_count`.

    `shared` supplies the parameters that have neither an argument nor a default.
    """
    try:
        parameters = [*inspect.signature(component, eval_str=bool(arguments)).parameters.values()][positional_count:]
    except (NameError, ValueError) as error:
        if arguments:
            raise UserError(f"Cannot read the parameters of {name!r} ({error}).") from error
        return {}
    fields: dict[str, Any] = {}
    for parameter in parameters:
        default = (shared or {}).get(parameter.name, ...) if parameter.default is parameter.empty else parameter.default
        is_typed = parameter.name in arguments and parameter.annotation is not parameter.empty
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            fields[parameter.name] = parameter.annotation if is_typed else Any, default
    try:
        return dict(validate_settings(create_model("Arguments", __base__=Settings, **fields), arguments))
    except UserError as error:
        raise UserError(f"In the arguments of {name!r}: {error}") from None
