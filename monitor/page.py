"""The web page of one run or several: its JSON data and its HTML."""

import base64
import io
import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .charts import CHARTS, find_chart
from .history import Curve, History
from .progress import format_duration

JsonObject = dict[str, Any]

SCORE_NAMES = ("Bleu_1", "Bleu_2", "Bleu_3", "Bleu_4", "METEOR", "ROUGE_L", "CIDEr", "SPICE")
MAX_SAMPLE_COUNT = 12
THUMBNAIL_SIZE = (320, 320)


def build_page_data(runs: Mapping[str, History]) -> JsonObject:
    """Return the content of the page for `runs`, which are keyed by name. It contains no file system path."""
    for history in runs.values():
        history.read_new_rows()
    return {
        "runs": [_summarize_run(name, history) for name, history in runs.items()],
        "charts": list(_build_charts(runs)),
        "scores": _build_score_table(runs),
        "pictures": _collect_samples(runs),
    }


def _summarize_run(name: str, history: History) -> JsonObject:
    progress, recipe, best_row = history.progress, history.read_recipe(), history.progress.best_validation_row
    stages = [
        {"name": stage.name, "start": stage.start_step, "done": stage.completed_steps, "total": stage.total_steps}
        | {"minute": _interpolate_minutes(history, [stage.start_step])[0]}
        | {"took": format_duration(stage.elapsed_seconds), "left": format_duration(stage.remaining_seconds)}
        for stage in progress.stages.values()
    ]
    return {
        "name": name,
        "recipe": ", ".join(str(recipe[key]) for key in ("name", "size") if recipe.get(key)),
        "stages": stages,
        "best": best_row and {"cider": 100 * best_row["val/CIDEr"], "step": best_row["step"]},
        "warnings": list(progress.alert_monitor.alerts.values()),
    }


def _build_charts(runs: Mapping[str, History]) -> Iterator[JsonObject]:
    """Yield one chart per group of related keys for a single run, and one chart per key for several runs."""
    curves = {name: history.training_curves | history.validation_curves for name, history in runs.items()}
    logged_keys = dict.fromkeys(key for run_curves in curves.values() for key in run_curves)
    for chart in CHARTS:
        keys = [key for key in logged_keys if find_chart(key) is chart]
        is_split_by_key = len(runs) > 1 or chart.name == "other"
        if not keys or (is_split_by_key and chart.name == "actor_throughput"):
            continue
        for group in [[key] for key in keys] if is_split_by_key else [keys]:
            lines = [
                {"label": name if len(runs) > 1 else chart.get_label(key), "run": run_index}
                | {"colour": run_index + key_index, "sparse": key in history.validation_curves}
                | _serialize_curve(history, curves[name][key], chart.scale)
                for run_index, (name, history) in enumerate(runs.items())
                for key_index, key in enumerate(group)
                if key in curves[name]
            ]
            title = chart.title
            if is_split_by_key and (len(keys) > 1 or chart.name == "other"):
                title += f": {chart.get_label(group[0])}"
            yield {"name": chart.name, "section": chart.section, "title": title, "note": chart.note, "lines": lines}


def _serialize_curve(history: History, curve: Curve, scale: int) -> JsonObject:
    steps, values = curve.compute_points()
    return {
        "steps": [round(step) for step in steps],
        "minutes": _interpolate_minutes(history, steps),
        "values": [float(f"{scale * value:.5g}") for value in values],
    }


def _interpolate_minutes(history: History, steps: list[float]) -> list[float]:
    logged_steps, seconds = history.elapsed_seconds.compute_points()
    return (np.interp(steps, [0, *logged_steps], [0, *seconds]) / 60).round(3).tolist()


def _build_score_table(runs: Mapping[str, History]) -> JsonObject:
    results = [(name, *result) for name, history in runs.items() for result in history.read_scores().items()]
    columns = [key for key in SCORE_NAMES if any(scores.get(key) is not None for *_, scores in results)]
    rows = [
        [name, label, *("" if scores.get(key) is None else f"{100 * scores[key]:.1f}" for key in columns)]
        for name, label, scores in results
    ]
    return {"columns": ["Run", "Results", *columns], "rows": rows}


def _collect_samples(runs: Mapping[str, History]) -> list[JsonObject]:
    """Return the sample images, each with one run's captions before and during RL, or with every run's latest."""
    images: dict[tuple[str, str], JsonObject] = {}
    for name, history in runs.items():
        rows = sorted(history.sample_rows.values(), key=lambda row: (row["step"], row["stage"] == "rl"))
        for row in rows[::-1] if len(runs) == 1 else rows[-1:]:
            label = name if len(runs) > 1 else f"{row['stage']}, step {row['step']:,}"
            for sample in row["samples"][:MAX_SAMPLE_COUNT]:
                # The key includes the reference, because different corpora may use one id for different images.
                image = images.setdefault(
                    (str(sample["image_id"]), sample["reference"]),
                    {"id": sample["image_id"], "reference": sample["reference"], "captions": []},
                )
                image["source"] = image.get("source") or (sample["picture"] and _encode_thumbnail(sample["picture"]))
                image["captions"].append([label, sample["caption"]])
    return list(images.values())


@lru_cache(maxsize=4 * MAX_SAMPLE_COUNT)
def _encode_thumbnail(path: str) -> str | None:
    """Return the image at `path` re-encoded as a data URL, so that the server needs no route to the file system."""
    buffer = io.BytesIO()
    try:
        with Image.open(path) as image:
            image.thumbnail(THUMBNAIL_SIZE)
            thumbnail = image.convert("RGBA")
        with suppress(Exception):  # Pillow raises many exception types for malformed EXIF
            ImageOps.exif_transpose(thumbnail, in_place=True)
        thumbnail.save(buffer, "WEBP")
    except (OSError, ValueError, Image.DecompressionBombError):
        return None  # the file is missing or unreadable; the page still displays its captions
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


def read_plotly_script() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")


def render_live_page() -> str:
    """Return the page that loads Plotly from its server and polls it for data."""
    return _render_template("page.html", library_source='src="/plotly.js"', library="", data="null")


def render_report(runs: Mapping[str, History]) -> str:
    """Return the page with Plotly and the data inlined."""
    data = json.dumps(build_page_data(runs), separators=(",", ":")).replace("<", "\\u003c")
    return _render_template("page.html", library_source="", library=read_plotly_script(), data=data)


def render_login_page(error_message: str = "") -> str:
    return _render_template("login.html", error_message=error_message)


def _render_template(template_name: str, **fields: str) -> str:
    directory = files(__package__) / "static"
    template, style, script = ((directory / name).read_text("utf-8") for name in (template_name, "page.css", "page.js"))
    return Template(template).substitute(fields, style=style, script=script, nonce=secrets.token_hex(16))
