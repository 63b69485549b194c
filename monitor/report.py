"""A self-contained HTML report of one run or several."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError
from ..files import replace_atomically
from .history import History
from .log import LOG_NAME
from .page import render_report

REPORT_TITLE = b"<title>duelcap</title>"


def write_report(run_paths: Sequence[Path], output_path: Path) -> list[str]:
    """Write the report and return the run names: directory names, or relative paths if those are not unique."""
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"A report is an HTML file, so --out must end in .html: {output_path}")
    if output_path.exists():
        with output_path.open("rb") as file:
            if REPORT_TITLE not in file.read(1024):
                raise UserError(f"{output_path} exists and is not a duelcap report. Pass another file to --out.")
    for path in run_paths:
        if not (path / LOG_NAME).is_file():
            raise UserError(f"{path} has no {LOG_NAME}: it is not a run directory, or its run has not started.")
    paths = list(dict.fromkeys(path.resolve() for path in run_paths))
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        common_parent = os.path.commonpath([path.parent for path in paths])
        names = [str(path.relative_to(common_parent)) for path in paths]
    html = render_report({name: History(path) for name, path in zip(names, paths)})
    with replace_atomically(output_path) as temporary_path:
        temporary_path.write_text(html, "utf-8")
    return names
