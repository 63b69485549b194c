"""Under contention, threads stop spinning and results do not change."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from duelcap import contention
from duelcap.formats import CHECKPOINT_FORMAT
from duelcap.storage.checkpoints import load_tensors

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")

# Prints the scheduler state of the main thread's OpenMP worker after a parallel region: R if it spins, S if it sleeps.
WORKER_STATE_PROGRAM = """
import os, pathlib, time, torch
from duelcap import contention
torch.set_num_threads(2)
threads = set(os.listdir("/proc/self/task"))
torch.ones(2**20)
[worker] = set(os.listdir("/proc/self/task")) - threads
throttle = contention.SpinThrottle()
for foreign_seconds in (1e6, 1e6):
    throttle._measure_foreign_seconds = lambda: foreign_seconds
    throttle.sample_time -= 1
    throttle.update_policy()
    time.sleep(0.5)
    torch.ones(2**20)
    time.sleep(0.2)
    print(pathlib.Path(f"/proc/self/task/{worker}/stat").read_text().split()[2])
"""


def test_openmp_threads_sleep_only_under_contention():
    environment = os.environ | {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "INFINITE"}
    output = subprocess.check_output([sys.executable, "-c", WORKER_STATE_PROGRAM], env=environment, text=True)
    assert output.split() == ["S", "R"]


def test_contention_does_not_change_checkpoint(tmp_path, ragged_corpus, train_run, monkeypatch):
    thread_count, states, serial_flags = torch.get_num_threads(), [], set()
    monkeypatch.setattr(contention, "SAMPLE_SECONDS", 0)
    throttle = contention.get_spin_throttle()

    def record_serial_flag():
        serial_flags.add(throttle.has_one_free_core)

    torch.set_num_threads(2)
    try:
        for increment in (1e3, 0):
            foreign_seconds = itertools.count(1e6 * increment, increment)
            monkeypatch.setattr(throttle, "_measure_foreign_seconds", foreign_seconds.__next__)
            run = train_run(tmp_path / str(increment), "idgan", ragged_corpus, should_stop=record_serial_flag)
            states.append(load_tensors(run.checkpoint_path, CHECKPOINT_FORMAT)[0])
    finally:
        torch.set_num_threads(thread_count)
    assert serial_flags == {False, True}
    torch.testing.assert_close(*states, atol=0, rtol=0)
