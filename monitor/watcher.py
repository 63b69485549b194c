"""A thread that tails a run's log and forwards it to the terminal, TensorBoard and Ray's gauges."""

import json
import threading
from pathlib import Path
from typing import Self

from .gauges import Gauges, build_grafana_dashboard
from .log import LogReader, Row, get_log_size, is_validation
from .progress import Progress
from .tensorboard_writer import TensorBoardWriter
from .terminal import TerminalReporter, log_message

POLL_INTERVAL_SECONDS = 0.5


class Watcher:
    """A context manager that reports the rows appended inside it. With `gauges`, enter it after Ray has started."""

    def __init__(self, run_path: Path, gauges: bool) -> None:
        self.run_path = run_path
        self._has_gauges = gauges
        self._progress = Progress()
        self._terminal = TerminalReporter(self._progress)
        self._tensorboard: TensorBoardWriter | None = TensorBoardWriter(run_path)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._tail_log, name="watcher", daemon=True)

    def __enter__(self) -> Self:
        self._start_offset = get_log_size(self.run_path)
        self._gauges = Gauges(self.run_path.resolve().name) if self._has_gauges else None
        if self._gauges:
            (self.run_path / "grafana-dashboard.json").write_text(json.dumps(build_grafana_dashboard(), indent=1))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._thread.join()
        self._terminal.print_summary()

    def _tail_log(self) -> None:
        reader, alerts, is_stopping = LogReader(self.run_path), self._progress.alert_monitor.alerts, False
        latest_values = {}  # by whether the row is a validation
        while not is_stopping:
            is_stopping = self._stop_event.wait(POLL_INTERVAL_SECONDS)
            for row in reader.new_rows():
                previous_alert_count = len(alerts)
                values = latest_values[is_validation(row)] = self._progress.add_row(row)
                # Rows before `_start_offset` only restore the stage durations, the best score and the issued alerts.
                if reader.offset > self._start_offset:
                    self._report_row(row, values)
                    for alert in list(alerts.values())[previous_alert_count:]:
                        log_message(f"Warning: {alert}")
            if self._gauges:
                # Ray clears a gauge after each export, and validations are less frequent than exports.
                for values in latest_values.values():
                    self._gauges.set_values(values)

    def _report_row(self, row: Row, values: dict[str, float]) -> None:
        if is_validation(row):
            self._terminal.print_validation_row(row)
        else:
            self._terminal.print_training_row(row)
        if self._tensorboard:
            try:
                self._tensorboard.write_event(row, values)
            except OSError as error:
                self._tensorboard = None
                log_message(f"Warning: TensorBoard events are no longer written: {error}")
