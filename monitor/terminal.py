"""Progress on standard error: a bar for each stage on a TTY, and periodic lines otherwise."""

import sys

from tqdm import tqdm

from ..errors import sanitize_line
from .log import Row, select_numeric_values
from .progress import Progress, StageProgress, format_duration

LINE_INTERVAL_SECONDS = 60
PRINTED_SAMPLE_COUNT = 2
BAR_FORMAT = "{desc:<6} {percentage:3.0f}% |{bar}| {n:,}/{total:,}{postfix}"


def log_message(*lines: str) -> None:
    """Print each argument as one sanitized line above the progress bar."""
    tqdm.write("\n".join(map(sanitize_line, lines)), file=sys.stderr)


class TerminalReporter:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._stage: StageProgress | None = None
        self._bar: tqdm | None = None
        self._last_decile, self._next_line_seconds = 0, 0.0

    def print_training_row(self, row: Row) -> None:
        stage = self.progress.stages[row["stage"]]
        if is_new_stage := stage is not self._stage:
            self._close_bar()
            self._stage = stage
        status = sanitize_line(_format_status(stage, row))
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(desc=sanitize_line(stage.name), total=1, bar_format=BAR_FORMAT, dynamic_ncols=True)
            self._bar.n, self._bar.total = stage.completed_steps, max(stage.total_steps, 1)
            self._bar.set_postfix_str(status)
            if stage.completed_steps == stage.total_steps:
                self._close_bar()
            return
        decile = 10 * stage.completed_steps // max(stage.total_steps, 1)
        if is_new_stage or decile != self._last_decile or stage.elapsed_seconds >= self._next_line_seconds:
            self._last_decile, self._next_line_seconds = decile, stage.elapsed_seconds + LINE_INTERVAL_SECONDS
            log_message(f"{stage.name} {stage.completed_steps:,}/{stage.total_steps:,}, {status}")

    def print_validation_row(self, row: Row) -> None:
        values, parts = select_numeric_values(row), []
        if "val/CIDEr" in values:
            is_improvement = row.get("selection", {}).get("is_improvement")
            parts.append(_format_scores(row) + (", the best so far" if is_improvement else ""))
        if "val/length" in values:
            parts.append(f"{values['val/length']:.1f} words")
        log_message(f"Validation at step {row['step']:,} ({row['stage']}): {'; '.join(parts)}")
        for sample in row.get("samples", [])[:PRINTED_SAMPLE_COUNT]:
            log_message(f"    {sample['image_id']}: {sample['caption']}")

    def print_summary(self) -> None:
        self._close_bar()
        if self._stage is None:
            return  # this process printed no training row
        durations = (f"{name} {format_duration(stage.elapsed_seconds)}" for name, stage in self.progress.stages.items())
        log_message(f"Time per stage: {', '.join(durations)}")
        if row := self.progress.best_validation_row:
            log_message(f"Best validation: {_format_scores(row)} at step {row['step']:,} ({row['stage']})")

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _format_scores(row: Row) -> str:
    """Format a validation's CIDEr, preceded by its reward if that is the selection metric."""
    is_reward_selected = row.get("selection", {}).get("metric") == "val/reward"
    reward = f"reward {row['val/reward']:.3f}, " if is_reward_selected else ""
    return f"{reward}CIDEr {100 * row['val/CIDEr']:.1f} (x100)"


def _format_status(stage: StageProgress, row: Row) -> str:
    values, is_running = select_numeric_values(row), stage.completed_steps < stage.total_steps
    label, seconds = ("ETA", stage.remaining_seconds) if is_running else ("took", stage.elapsed_seconds)
    parts = [f"{label} {format_duration(seconds)}"]
    if "images_per_second" in values:
        parts.append(f"{values['images_per_second']:,.0f} images/s")
    if "reward/sampled" in values:
        parts.append(f"reward {values['reward/sampled']:.3f}")
    elif losses := [value for key, value in values.items() if key.startswith("loss/")]:
        parts.append(f"loss {sum(losses):.3f}")
    return ", ".join(parts)
