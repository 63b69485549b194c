"""Recursive file listing. `score` imports this module, so it depends only on the standard library."""

import os
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff")


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the non-hidden files below `directory` in sorted order, following each symbolic link at most once."""
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if (real_path := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))
