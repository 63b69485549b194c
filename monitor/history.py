"""A run's curves and sample captions, read incrementally from its log in bounded memory."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..formats import MODEL_FORMAT, read_tensor_header
from .log import LogReader, Row, is_validation
from .progress import Progress

MAX_POINT_COUNT = 400


class Curve:
    """Means over equal-width bins of steps. The bin width doubles when there are more than MAX_POINT_COUNT bins."""

    def __init__(self) -> None:
        self.bin_width = 1
        self.bins: dict[int, tuple[float, float, int]] = {}  # step // bin_width -> (step sum, value sum, row count)

    def add_point(self, step: int, value: float) -> None:
        self._add_to_bin(step // self.bin_width, step, value, 1)
        while len(self.bins) > MAX_POINT_COUNT:
            previous_bins, self.bins, self.bin_width = self.bins, {}, 2 * self.bin_width
            for index, sums in previous_bins.items():
                self._add_to_bin(index // 2, *sums)

    def _add_to_bin(self, index: int, step_sum: float, value_sum: float, row_count: int) -> None:
        sums = self.bins.get(index, (0, 0, 0))
        self.bins[index] = (sums[0] + step_sum, sums[1] + value_sum, sums[2] + row_count)

    def replace_point(self, step: int, value: float) -> None:
        self.bins.pop(step // self.bin_width, None)
        self.add_point(step, value)

    def discard_points(self, start_step: int) -> None:
        self.bins = {index: sums for index, sums in self.bins.items() if index < start_step // self.bin_width}

    def compute_points(self) -> tuple[list[float], list[float]]:
        bins = [self.bins[index] for index in sorted(self.bins)]
        return [step_sum / count for step_sum, _, count in bins], [value_sum / count for _, value_sum, count in bins]


class History:
    def __init__(self, run_path: Path) -> None:
        self.path = run_path
        self.progress = Progress()
        self.elapsed_seconds = Curve()
        self.training_curves: dict[str, Curve] = defaultdict(Curve)
        self.validation_curves: dict[str, Curve] = defaultdict(Curve)
        self.sample_rows: dict[bool, Row] = {}  # the latest validation row with samples, by whether its stage is RL
        self._reader = LogReader(run_path)

    def read_new_rows(self) -> None:
        for row in self._reader.new_rows():
            step, previous_row = row["step"], self.progress.last_training_row
            values = self.progress.add_row(row)
            if is_validation(row):
                for key, value in values.items():
                    self.validation_curves[key].replace_point(step, value)
                if row.get("samples"):
                    self.sample_rows[row["stage"] == "rl"] = row
                continue
            if previous_row and step <= previous_row["step"]:  # the run was restored from an earlier checkpoint
                for curve in (self.elapsed_seconds, *self.training_curves.values()):
                    curve.discard_points(step)
            self.elapsed_seconds.replace_point(step, self.progress.elapsed_seconds)
            for key, value in values.items():
                self.training_curves[key].add_point(step, value)

    def read_recipe(self) -> dict[str, Any]:
        path = self.path / "run.json"
        return _read_json(path).get("recipe", {}) if path.exists() else {}

    def read_scores(self) -> dict[str, dict[str, Any]]:
        """Return the scores that `evaluate` has written, by a label that identifies the scored weights."""
        scores_by_label = {}
        for path in sorted(self.path.glob("results/*.scores.json")):
            scores, label = _read_json(path), path.name.removesuffix(".scores.json")
            if "step" in scores:
                if self._is_superseded(scores):
                    label = label.replace(f"-{scores['checkpoint']}-", "-superseded-")
                label += f" ({scores['stage']}, step {scores['step']:,})"
            scores_by_label[label] = scores
        return scores_by_label

    def _is_superseded(self, scores: dict[str, Any]) -> bool:
        """Return whether the checkpoint named in `scores` no longer contains the scored weights."""
        path = self.path / "models" / f"{scores['checkpoint']}.safetensors"
        header = read_tensor_header(path, MODEL_FORMAT) if path.exists() else {}
        return any(header.get(key) != scores.get(key) for key in ("step", "weights_hash"))


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged (invalid JSON): {error}") from error
