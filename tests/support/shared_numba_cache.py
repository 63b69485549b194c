"""Lets a staged copy of duelcap use the clone's Numba cache. Each copy would otherwise compile every kernel again."""

from pathlib import Path

from numba.core.caching import InTreeCacheLocator

CLONE_DIRECTORY = Path(__file__).resolve().parents[2]


class CloneCacheLocator(InTreeCacheLocator):
    def __init__(self, function, source_path):
        super().__init__(function, source_path)
        # Numba validates an entry against a hash of the source file, so a modified copy cannot load a stale kernel.
        self._cache_path = str(CLONE_DIRECTORY / Path(source_path).parent.name / "__pycache__")
