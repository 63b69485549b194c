"""Distributed reinforcement and adversarial training for image captioning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .errors import UserError
    from .inference.captioner import Captioner

__all__ = ["Captioner", "UserError"]

# Imported on first use: the captioner imports torch, and pytest loads this file outside its package.
_DEFINING_MODULES = {"Captioner": ".inference.captioner", "UserError": ".errors"}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(name)
    return getattr(import_module(_DEFINING_MODULES[name], __name__), name)
