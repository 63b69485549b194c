"""RUN/metrics.jsonl: one JSON object per line, appended by the learner and by the validator."""

import fcntl
import json
import math
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Row = dict[str, Any]

LOG_NAME = "metrics.jsonl"
TAIL_BYTE_COUNT = 1 << 18


class MetricsLog:
    def __init__(self, run_path: Path) -> None:
        self.path = run_path / LOG_NAME

    def append_row(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        """Append JSON-serializable `values`. JSON has no NaN or infinity, so those are written as null."""
        row = {"time": round(time.time(), 3), "stage": stage, "step": step}
        row |= {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}
        line = json.dumps(row).encode() + b"\n"
        with self.path.open("ab+") as file:
            # The writers may be on different nodes, and appending is not atomic on NFS.
            fcntl.flock(file, fcntl.LOCK_EX)
            size = file.seek(0, os.SEEK_END)
            is_truncated = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" + line if is_truncated else line)


class LogReader:
    """An incremental reader that yields each row once across calls and keeps one row in memory at a time."""

    def __init__(self, run_path: Path, offset: int = 0) -> None:
        self.path = run_path / LOG_NAME
        self.offset = offset

    def new_rows(self) -> Iterator[Row]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return  # the writer has not finished this line
                self.offset += len(line)
                try:
                    row = json.loads(line)
                except ValueError:
                    continue  # the line was truncated by a killed writer or a full disk
                if isinstance(row, dict) and {"time", "stage", "step"} <= row.keys():
                    yield row


def get_log_size(run_path: Path) -> int:
    path = run_path / LOG_NAME
    return path.stat().st_size if path.exists() else 0


def is_validation(row: Row) -> bool:
    return "samples" in row or "val/CIDEr" in row


def select_numeric_values(row: Row) -> dict[str, float]:
    """Return the finite numbers in `row`, except `time` and `step`."""
    return {
        key: value
        for key, value in row.items()
        if isinstance(value, int | float) and key not in ("time", "step") and math.isfinite(value)
    }


def read_last_training_row(run_path: Path) -> Row | None:
    """Return the last training row within the final TAIL_BYTE_COUNT bytes of the log."""
    reader = LogReader(run_path, max(0, get_log_size(run_path) - TAIL_BYTE_COUNT))
    rows = [row for row in reader.new_rows() if not is_validation(row)]
    return rows[-1] if rows else None
