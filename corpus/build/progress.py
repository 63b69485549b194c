"""Progress bars for `prepare`."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def track_progress(label: str, total: int, items: Iterable[Any] | None = None) -> tqdm:
    """Return a progress bar that appears after 2 seconds, and refreshes every 30 if stderr is not a terminal."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, label, total, unit="image", delay=2, mininterval=interval, maxinterval=2 * interval)
