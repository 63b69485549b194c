"""A run's progress, aggregated from its log in constant memory."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from datetime import timedelta

from .alerts import AlertMonitor
from .charts import is_counter
from .log import Row, is_validation, select_numeric_values

UNPLOTTED_KEYS = ("stage_step", "stage_steps", "epoch", "seconds")


@dataclass
class StageProgress:
    name: str
    start_step: int  # the global step before this stage's first update
    completed_steps: int = 0
    total_steps: int = 0
    elapsed_seconds: float = 0
    recent_timings: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=30))  # (updates, seconds)

    @property
    def remaining_seconds(self) -> float:
        update_count, seconds = map(sum, zip((0, 0), *self.recent_timings))
        return (self.total_steps - self.completed_steps) * seconds / max(update_count, 1)


class Progress:
    def __init__(self) -> None:
        self.stages: dict[str, StageProgress] = {}
        self.last_training_row: Row | None = None
        self.best_validation_row: Row | None = None
        self.counter_totals: dict[str, float] = defaultdict(float)
        self.alert_monitor = AlertMonitor()

    @property
    def elapsed_seconds(self) -> float:
        """The training time, including updates repeated after a crash and excluding downtime."""
        return sum(stage.elapsed_seconds for stage in self.stages.values())

    def add_row(self, row: Row) -> dict[str, float]:
        """Update the progress with `row`, and return its values to plot."""
        values = select_numeric_values(row)
        if is_validation(row):
            if "val/CIDEr" in values:
                self.alert_monitor.record_validation(row["stage"], row["step"], values["val/CIDEr"])
                is_highest = not self.best_validation_row or row["val/CIDEr"] >= self.best_validation_row["val/CIDEr"]
                if row.get("selection", {}).get("is_selected", is_highest):  # format 1 logged no selection
                    self.best_validation_row = row
            return values
        self.last_training_row = row
        self.alert_monitor.record_training(row["stage"], row["step"], self._update_stage(row), values)
        for key in filter(is_counter, values):
            self.counter_totals[key] += values[key]
        return {key: value for key, value in values.items() if key not in UNPLOTTED_KEYS} | self.counter_totals

    def _update_stage(self, row: Row) -> int:
        """Return the number of updates that `row` covers, or 0 if the run was restored from an earlier checkpoint."""
        name, stage_step, seconds = row["stage"], row.get("stage_step", 0), row.get("seconds", 0)
        if name not in self.stages:
            self.stages[name] = StageProgress(name, row["step"] - stage_step)
        stage = self.stages[name]
        update_count = max(stage_step - stage.completed_steps, 0)
        if len(stage.recent_timings) == 1 and stage.recent_timings[0][0] == stage.completed_steps:
            stage.recent_timings.clear()  # a stage's first row includes worker startup and compilation
        stage.completed_steps, stage.total_steps = stage_step, row.get("stage_steps") or stage_step
        stage.elapsed_seconds += seconds
        if update_count:
            stage.recent_timings.append((update_count, seconds))
        return update_count


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
