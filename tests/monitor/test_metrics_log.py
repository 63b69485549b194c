import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duelcap.monitor.history import MAX_POINT_COUNT, Curve, History
from duelcap.monitor.log import LogReader, MetricsLog, read_last_training_row
from duelcap.monitor.page import build_page_data


def test_reader_skips_only_truncated_line(tmp_path):
    log = MetricsLog(tmp_path)
    log.append_row("mle", 1, {"loss/generator": 1.0})
    first_line = log.path.read_bytes()
    for length in range(len(first_line) - 1):
        log.path.write_bytes(first_line + first_line[:length])
        reader = LogReader(tmp_path)
        assert [row["step"] for row in reader.new_rows()] == [1]
        log.append_row("mle", 2, {})
        assert [row["step"] for row in reader.new_rows()] == [2]


def test_reader_defers_incomplete_line(tmp_path):
    line = json.dumps({"time": 0, "stage": "rl", "step": 1}) + "\n"
    reader = LogReader(tmp_path)
    with reader.path.open("w", buffering=1) as file:
        print(line[:20], end="", file=file, flush=True)
        assert not list(reader.new_rows())
        file.write(line[20:])
        assert len(list(reader.new_rows())) == 1


def test_concurrent_appends_do_not_interleave(tmp_path):
    script = (
        "import sys, pathlib; from duelcap.monitor.log import MetricsLog\n"
        "log = MetricsLog(pathlib.Path(sys.argv[1]))\n"
        "for step in range(500): log.append_row(sys.argv[2], step, {'text': 'x' * 10000})"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, tmp_path, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert sorted((row["stage"], row["step"]) for row in rows) == [(n, s) for n in "ab" for s in range(500)]


def test_log_writes_non_finite_values_as_null(fake_run):
    fake_run.log_training("mle", 10, {"loss/generator": float("nan"), "grad_norm/generator": float("inf")})
    row = json.loads(fake_run.log.path.read_text(), parse_constant=pytest.fail)
    assert row["loss/generator"] is row["grad_norm/generator"] is None


def test_read_last_training_row_skips_validation_rows(fake_run):
    assert read_last_training_row(fake_run.path) is None
    for stage_step in range(1, 1001):
        fake_run.log_training("rl", stage_step)
    fake_run.log_validation("rl", 900, 1.0)
    assert read_last_training_row(fake_run.path)["stage_step"] == 1000


@settings(max_examples=20, deadline=None, derandomize=True)
@given(row_count=st.integers(1, 5000), step_interval=st.integers(1, 50), start=st.integers(0, 10**6))
def test_downsampled_points_equal_bin_means(row_count, step_interval, start):
    steps = start + step_interval * np.arange(row_count)
    values = np.random.default_rng(row_count).normal(size=row_count)
    curve = Curve()
    for step, value in zip(steps.tolist(), values.tolist()):
        curve.add_point(step, value)
    bin_masks = [steps // curve.bin_width == index for index in np.unique(steps // curve.bin_width)]
    assert min(row_count, MAX_POINT_COUNT // 2) <= len(bin_masks) <= MAX_POINT_COUNT
    expected = [[steps[mask].mean() for mask in bin_masks], [values[mask].mean() for mask in bin_masks]]
    np.testing.assert_allclose(curve.compute_points(), expected)


def test_history_replaces_repeated_steps_after_restore(fake_run):
    for stage_step in (10, 20, 30, 40):
        fake_run.log_training("rl", stage_step, {"entropy": 1.0})
    fake_run.log_validation("rl", 20, 0.5)
    for stage_step in (20, 30):
        fake_run.log_training("rl", stage_step, {"entropy": 2.0})
    fake_run.log_validation("rl", 20, 0.6)
    history = History(fake_run.path)
    history.read_new_rows()
    assert history.training_curves["entropy"].compute_points() == ([130, 140, 150], [1, 2, 2])
    assert history.validation_curves["val/CIDEr"].compute_points() == ([140], [0.6])


@pytest.mark.parametrize(("fields", "expected_step"), [({}, 2), ({"selection": {"is_selected": True}}, 3)])
def test_best_validation_follows_selection_if_logged(fake_run, fields, expected_step):
    for step, cider in enumerate([0.5, 0.7, 0.6], 1):
        fake_run.log.append_row("rl", step, {"val/CIDEr": cider} | fields)
    assert build_page_data({"run": History(fake_run.path)})["runs"][0]["best"]["step"] == expected_step


def test_page_data_preserves_rare_counts_in_bounded_size(make_fake_run):
    fake_run = make_fake_run(stages=[("rl", 8000)])
    runs, sizes = {"run": History(fake_run.path)}, []
    for stage_step in range(1, 6399):
        fake_run.log_training("rl", stage_step, {"dropped/stale": 1} if stage_step in (1, 1234) else {})
        if stage_step in (399, 6398):
            data = build_page_data(runs)
            sizes.append(len(json.dumps(data)))
    assert sizes[1] < 1.25 * sizes[0]
    assert data == build_page_data({"run": History(fake_run.path)})  # incremental reading equals a single read
    (faults,) = [chart for chart in data["charts"] if chart["name"] == "faults"]
    assert faults["lines"][0]["values"][-1] == 2 and faults["lines"][0]["steps"][-1] > 6300
