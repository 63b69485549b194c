"""Tables and a plot of experiments' validation scores: those of the final weights, averaged over seeds."""

import statistics

import numpy as np
from matplotlib.figure import Figure

from duelcap.files import replace_atomically
from duelcap.inference.evaluation import evaluate_run
from duelcap.metrics.bootstrap import compute_interval
from duelcap.monitor.log import LogReader, is_validation
from duelcap.storage.run import Run

COLUMNS = {  # heading: key, factor, decimals
    "BLEU-4": ("Bleu_4", 100, 1),
    "METEOR": ("METEOR", 100, 1),
    "CIDEr": ("CIDEr", 100, 1),
    "R@1": ("Retrieval_1", 100, 1),
    "R@10": ("Retrieval_10", 100, 1),
    "Vocabulary": ("vocabulary", 1, 0),
    "Length": ("length", 1, 1),
    "Distinct %": ("distinct", 100, 0),
    "Novel %": ("novel", 100, 0),
    "Bad endings %": ("bad_endings", 100, 1),
}
COMPARED_COLUMNS = ("CIDEr", "METEOR", "R@1", "R@10")


def load_scores(run_path, meteor):
    """Return each metric and, under `resampled/`, its bootstrap samples, which use the same images in every run."""
    cache_path = run_path / "results" / f"evidence{'-meteor' * meteor}.npz"
    if not cache_path.exists():
        scores, _ = evaluate_run(run_path, "val", "last", 3, False, meteor=meteor, self_retrieval=True)
        samples = {f"resampled/{key}": values for key, values in scores.resampled.items()}
        with replace_atomically(cache_path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, **scores.values, **scores.diversity, **samples)
    with np.load(cache_path) as file:
        return dict(file)


def read_run_curve(run_path):
    """Return (minutes, CIDEr x100) at each validation. Stages are timed at their median rate, which excludes pauses."""
    rows, minutes = list(LogReader(run_path).new_rows()), [0.0]
    for stage in Run(run_path).stages:
        rates = [row["images_per_second"] for row in rows if row["stage"] == stage.name and not is_validation(row)]
        images_per_minute = 60 * statistics.median(rates)
        for step in range(stage.start, stage.end):
            minutes.append(minutes[-1] + len(stage.get_batch(step)) / images_per_minute)
    scores = {row["step"]: 100 * row["val/CIDEr"] for row in filter(is_validation, rows)}
    return np.array([(minutes[step], scores[step]) for step in sorted(scores)])


def read_experiment_curve(experiments, experiment, results_directory):
    """Return the curve of seed 0, preceded by that of its pre-training."""
    curve = read_run_curve(experiment.get_run_path(results_directory, 0))
    if not experiment.start:
        return curve
    start_curve = read_run_curve(experiments[experiment.start].get_run_path(results_directory, 0))
    return np.concatenate([start_curve, curve + np.array([start_curve[-1, 0], 0])])


def average_seeds(seed_scores, key):
    return np.mean([scores[key] for scores in seed_scores], 0)


def format_table(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def format_scores(results, curves):
    rows = [["Experiment", "Minutes", *COLUMNS, "CIDEr by seed"]]
    for name, seed_scores in results.items():
        cells = [
            f"{factor * average_seeds(seed_scores, key):.{decimals}f}" if key in seed_scores[0] else ""
            for key, factor, decimals in COLUMNS.values()
        ]
        by_seed = ", ".join(f"{100 * scores['CIDEr']:.1f}" for scores in seed_scores) if len(seed_scores) > 1 else ""
        rows.append([f"`{name}`", f"{curves[name][-1, 0]:.0f}", *cells, by_seed])
    return format_table(rows)


def format_difference(seed_scores, baseline_scores, key):
    if key not in seed_scores[0] or key not in baseline_scores[0]:
        return ""
    difference, samples = (
        100 * (average_seeds(seed_scores, name) - average_seeds(baseline_scores, name))
        for name in (key, f"resampled/{key}")
    )
    low, high = compute_interval(samples)
    text = f"{difference:+.1f} ({low:.1f} to {high:.1f})"
    return f"**{text}**" if low > 0 or high < 0 else text


def format_comparisons(experiments, results):
    rows = [["Experiment", "Against", *COMPARED_COLUMNS]]
    for name, experiment in experiments.items():
        for baseline in experiment.against:
            # If pre-training differs by seed, compare only the seeds that both experiments have.
            baseline_scores = results[baseline][: experiment.seeds if experiment.start_seeds > 1 else None]
            cells = [format_difference(results[name], baseline_scores, COLUMNS[key][0]) for key in COMPARED_COLUMNS]
            rows.append([f"`{name}`", f"`{baseline}`", *cells])
    return format_table(rows)


def plot_curves(experiments, curves, path):
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name in (name for name, experiment in experiments.items() if experiment.plot):
        (line,) = axes.plot(*curves[name].T, marker=".", label=name)
        if start := experiments[name].start:
            axes.plot(*curves[start][-1], marker="o", color=line.get_color(), fillstyle="none", markersize=10)
    axes.set_xlabel("Minutes of training on one core (a ring marks the end of pre-training)")
    axes.set(ylabel="Validation CIDEr x100", xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def write_report(experiments, results_directory):
    """Write tables.md and cider-by-time.png, and return the tables."""
    results, curves = {}, {}
    for name, experiment in experiments.items():
        run_paths = [experiment.get_run_path(results_directory, seed) for seed in range(experiment.seeds)]
        results[name] = [load_scores(run_path, experiment.meteor) for run_path in run_paths]
        curves[name] = read_experiment_curve(experiments, experiment, results_directory)
    tables = f"{format_scores(results, curves)}\n{format_comparisons(experiments, results)}"
    (results_directory / "tables.md").write_text(tables)
    plot_curves(experiments, curves, results_directory / "cider-by-time.png")
    return tables
