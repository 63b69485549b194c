"""Measure the time and memory of the training curves page as the metrics log grows to ROW_COUNT rows."""

import json
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import click
import psutil

from duelcap.monitor.history import History
from duelcap.monitor.log import MetricsLog
from duelcap.monitor.page import build_page_data

GROUPS = ("loss", "grad_norm", "accuracy", "reward", "reward_spread")
KEYS = [f"{group}/{index}" for group in GROUPS for index in range(8)]


@click.command(help=__doc__)
@click.argument("row_count", type=click.IntRange(100), default=300_000)
def main(row_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        log, histories = MetricsLog(Path(directory)), {"run": History(Path(directory))}
        for start, end in pairwise((0, row_count // 100, row_count // 10, row_count)):
            start_time = time.perf_counter()
            for step in range(start + 1, end + 1):
                values = {key: random.random() for key in KEYS}
                log.append_row("rl", step, {"stage_step": step, "stage_steps": row_count, "seconds": 1.0} | values)
            append_time = time.perf_counter()
            build_page_data(histories)
            read_time = time.perf_counter()
            page = json.dumps(build_page_data(histories), separators=(",", ":"))
            refresh_time = time.perf_counter()
            print(
                f"{end:>9,} rows of {len(KEYS)} values:"
                f" append {1e6 * (append_time - start_time) / (end - start):.0f} µs per row,"
                f" read {(end - start) / (read_time - append_time):,.0f} rows/s,"
                f" refresh {1e3 * (refresh_time - read_time):.0f} ms, page data {len(page) / 1e3:.0f} kB,"
                f" process {psutil.Process().memory_info().rss / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
