"""Soak tests of `launch` on the sample scenes. Requires Linux and redis-server."""

import random
import statistics
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import batched
from pathlib import Path

import click
import psutil

from duelcap.runtime.control import stop_run
from duelcap.storage.run import Run
from tests.support.run_process import RunProcess

TIMEOUT_SECONDS = 1200
directory_argument = click.argument("directory", type=click.Path(path_type=Path))
set_option = click.option("--set", "overrides", multiple=True, help="Passed to `launch`.")
main = click.Group(help=__doc__)


@main.command("kills")
@directory_argument
@set_option
@click.option("--kills", "kill_count", default=50)
@click.option("--undisturbed", "control_count", default=4, help="Control runs without kills, on seeds 0, 1, ...")
def run_kill_test(directory: Path, overrides: tuple[str, ...], kill_count: int, control_count: int) -> None:
    """Kill actors, learners and Redis at random, and compare the run with control runs."""
    directory.mkdir(parents=True)
    settings = ["audit=true", "log_every=2", "checkpoint_seconds=2", *overrides]
    with RunProcess(directory / "disturbed", settings) as launcher:
        print("kills:", dict(kill_random_processes(launcher, kill_count)), flush=True)
        print(f"with kills, seed 0: {verify_run(launcher)}", flush=True)
    for seed in range(control_count):
        with RunProcess(directory / f"seed-{seed}", [*settings, f"seed={seed}"]) as launcher:
            print(f"control, seed {seed}: {verify_run(launcher)}", flush=True)


def kill_random_processes(launcher: RunProcess, kill_count: int) -> Counter[str]:
    """Kill at random steps, 80% of them in the RL stage, where all three roles are active. Return counts by role."""
    rng, role_counts, killed_pids = random.Random(0), Counter[str](), set()
    launcher.wait_until(lambda: launcher.get_pids("learner"), TIMEOUT_SECONDS)
    rl = Run(launcher.path).stages[-1]
    ranges = (range(rl.start) if rng.random() < 0.2 else range(rl.start, rl.end - 20) for _ in range(kill_count))
    for step in sorted(map(rng.choice, ranges)):
        launcher.wait_until(lambda step=step: launcher.get_status()["step"] >= step, TIMEOUT_SECONDS)
        role = rng.choice(["actor", "learner", "redis"])
        pids = launcher.wait_until(lambda role=role: set(launcher.get_pids(role)) - killed_pids, TIMEOUT_SECONDS)
        launcher.kill_descendant(pid := rng.choice(sorted(pids)))
        killed_pids.add(pid)
        role_counts[role] += 1
    return role_counts


def verify_run(launcher: RunProcess) -> str:
    """Wait for the run to finish, check its audit log and return a summary."""
    assert launcher.process.wait() == 0, launcher.read_log()
    run, status = Run(launcher.path), launcher.get_status()
    assert status["state"] == "finished"
    rl, learner_count = run.recipe.rl, len(list(launcher.path.glob("audit-*")))
    launcher.check_audit_log(run.open_corpus().splits["train"].tolist(), int(rl.epochs), rl.max_lag, learner_count)
    scores = {row["stage"]: 100 * row["val/CIDEr"] for row in launcher.read_metrics() if "val/CIDEr" in row}
    return (
        f"finished in {status['attempt']} attempt(s), audit passed, "
        f"largest lag {max(row['lag'] for row in launcher.read_audit_log())} of {rl.max_lag}, "
        f"CIDEr {scores['mle']:.1f} before RL and {scores['rl']:.1f} after"
    )


@main.command("memory")
@directory_argument
@set_option
@click.option("--minutes", default=30.0)
def run_memory_test(directory: Path, overrides: tuple[str, ...], minutes: float) -> None:
    """Sample the memory of every process and of Ray's object store during RL."""
    directory.mkdir(parents=True)
    samples: dict[str, list[float]] = defaultdict(list)
    with RunProcess(directory / "run", ["rl.epochs=100000", *overrides]) as launcher:
        launcher.wait_until(lambda: launcher.get_status().get("stage") == "rl", 3600)
        first_step, start_time = launcher.get_status()["step"], time.monotonic()
        for sample_index in range(1, 181):
            time.sleep(max(0, start_time + sample_index * minutes / 3 - time.monotonic()))
            for name, byte_count in measure_memory(launcher).items():
                samples[name].append(byte_count / 2**20)
        last_step = stop_run(launcher.path)["step"]
    print(f"{last_step - first_step} RL updates in {minutes:g} minutes. Median MiB in each sixth of that time:")
    for name, values in sorted(samples.items()):
        print(f"{name:45}", *(f"{statistics.median(window):8.1f}" for window in batched(values, 30)))


def measure_memory(launcher: RunProcess) -> dict[str, int]:
    """Return each process's anonymous resident bytes, and the bytes allocated to the object store's files."""
    byte_counts = {}
    for process in launcher.list_processes():
        with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):
            # Ray's processes set their titles (a worker's includes its current call). Others are named by their script.
            name, *arguments = " ".join(process.cmdline()).split()[:3]
            scripts = [argument for argument in arguments if argument.endswith(".py")]
            name = Path(scripts[0] if scripts and "python" in name else name).stem
            usage = process.memory_info()
            byte_counts[f"{name} {process.pid}"] = usage.rss - usage.shared
            if name == "raylet":
                files = [file for file in Path(f"/proc/{process.pid}/fd").iterdir() if "/plasma" in str(file.resolve())]
                byte_counts["object store"] = sum(512 * file.stat().st_blocks for file in files)
    return byte_counts


if __name__ == "__main__":
    main()
