"""Atomic file replacement."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UserError

STAGING_SUFFIX = ".partial"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is flushed to disk. One process writes `path` at a time.

    The temporary path is in a staging directory, which also receives the temporary files of libraries. A killed
    process leaves that directory behind, and the next replacement of `path` reclaims it.
    """
    staging_directory = path.with_name(f".{path.name}{STAGING_SUFFIX}")
    temporary_path = staging_directory / path.name
    try:
        _remove_staging_path(staging_directory)
        staging_directory.mkdir(parents=True, exist_ok=True)
        temporary_path.touch()
        umask_mode = temporary_path.stat().st_mode  # safetensors replaces the file by one of mode 0600
        yield temporary_path
        if temporary_path.stat().st_mode != umask_mode:
            temporary_path.chmod(umask_mode)
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(f"Could not write {path}: {error}. Any earlier version of it is intact.") from error
    finally:
        _remove_staging_path(staging_directory)


def remove_stale_staging_paths(directory: Path) -> None:
    """Remove what killed writers left in `directory`. The caller holds the lock that excludes live writers."""
    # Format 1 let safetensors create its temporary file beside the destination.
    for path in [*directory.glob(f".*{STAGING_SUFFIX}"), *directory.glob(".tmp" + "[0-9A-Za-z]" * 6)]:
        _remove_staging_path(path)


def _remove_staging_path(path: Path) -> None:
    if path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)
