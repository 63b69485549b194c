import os
import pty
import re
import sys
import termios

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from duelcap.monitor.watcher import Watcher


def test_watcher_prints_progress_lines_without_tty(fake_run, capsys):
    with Watcher(fake_run.path, gauges=False):
        fake_run.log_all_stages()
    stdout, stderr = capsys.readouterr()
    assert not stdout and "\r" not in stderr
    # Each row covers 10 updates and 2 seconds.
    assert "rl 40/400, ETA 0:01:12" in stderr
    assert len(re.findall("^rl ", stderr, re.MULTILINE)) == 11
    assert "Validation at step 170 (rl): CIDEr 67.0 (x100), the best so far" in stderr
    assert "7: caption of rl" in stderr
    assert "Time per stage: mle 0:00:20, warmup 0:00:04, rl 0:01:20" in stderr
    assert "Best validation: CIDEr 102.0 (x100) at step 520 (rl)" in stderr


def test_watcher_prints_one_bar_per_stage_on_tty(fake_run, monkeypatch):
    master_fd, slave_fd = pty.openpty()
    with os.fdopen(slave_fd, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        termios.tcsetwinsize(slave_fd, (24, 100))
        with Watcher(fake_run.path, gauges=False):
            for stage, stage_step in [("mle", 50), ("mle", 100), ("rl", 100)]:
                fake_run.log_training(stage, stage_step)
        output = ""
        while "Time per stage" not in output:
            output += os.read(master_fd, 1 << 16).decode()
    os.close(master_fd)
    lines = [line.split("\r")[-1] for line in output.split("\r\n")]
    assert re.match(r"mle +100% \|.*\| 100/100, took 0:00:04", lines[0])
    assert re.match(r"rl +25% \|.*\| 100/400, ETA 0:00:06", lines[1])


def test_watcher_restores_state_without_reprinting_rows(fake_run, capsys):
    def capture_watcher_output(steps):
        with Watcher(fake_run.path, gauges=False):
            for stage_step in steps:
                fake_run.log_training("rl", stage_step, {"entropy": 0.0})
            fake_run.log_validation("rl", stage_step, 1 / stage_step)
        return capsys.readouterr().err

    first_output, second_output = (
        capture_watcher_output(range(10, 201, 10)),
        capture_watcher_output(range(210, 401, 10)),
    )
    assert first_output.count("Entropy has collapsed") == 1
    assert "Entropy" not in second_output and "200/400" not in second_output and "best so far" not in second_output
    assert "Time per stage: rl 0:01:20" in second_output


def test_watcher_escapes_control_characters_in_captions(fake_run, capsys):
    with Watcher(fake_run.path, gauges=False):
        fake_run.log_validation(
            "mle", 10, 0.1, "\x1b[2J\x9b1m\r\nWarning:\u202e 猫 \udcff", image_id="\x1b]0;title\x07"
        )
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 2 and all(line.isprintable() for line in lines)
    assert "猫" in lines[1]


def test_tensorboard_keeps_latest_value_of_repeated_step(fake_run):
    with Watcher(fake_run.path, gauges=False):
        for stage_step in (10, 20, 30):
            fake_run.log_training("rl", stage_step, {"entropy": 1.0})
    with Watcher(fake_run.path, gauges=False):
        for stage_step in (20, 30, 40):
            fake_run.log_training("rl", stage_step, {"entropy": 2.0})
        fake_run.log_validation("rl", 10, 0.5, "<b>a</b> *cat*")
    events = EventAccumulator(str(fake_run.path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("entropy")] == [
        (130, 1),
        (140, 2),
        (150, 2),
        (160, 2),
    ]
    assert [(event.step, event.value) for event in events.Scalars("val/CIDEr")] == [(130, pytest.approx(0.5))]
    assert events.Tensors("samples")[0].tensor_proto.string_val == [b"    7: <b>a</b> *cat*"]


def test_watcher_continues_after_tensorboard_write_error(fake_run, capsys):
    (fake_run.path / "tensorboard").touch()
    with Watcher(fake_run.path, gauges=False):
        fake_run.log_all_stages()
    stderr = capsys.readouterr().err
    assert stderr.count("TensorBoard events are no longer written") == 1 and "rl 400/400" in stderr
