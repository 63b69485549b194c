"""`report`: one HTML file for one run or several."""

from pathlib import Path

import click

from ..errors import sanitize_line
from .output import json_option, print_json

RUN_DIRECTORY_TYPE = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command("report")
@click.argument("run_paths", metavar="RUN...", nargs=-1, required=True, type=RUN_DIRECTORY_TYPE)
@click.option(
    "--out",
    "output_path",
    type=click.Path(dir_okay=False, path_type=Path),
    show_default="RUN/report.html, or comparison.html for several runs",
    help="The output file.",
)
@json_option
def report_runs(run_paths: tuple[Path, ...], output_path: Path | None, as_json: bool) -> None:
    """Write curves, scores and captions as one HTML file.

    Several runs are compared side by side. A run need not be finished.
    """
    from ..monitor.report import write_report

    output_path = output_path or (run_paths[0] / "report.html" if len(run_paths) == 1 else Path("comparison.html"))
    names = write_report(run_paths, output_path)
    if as_json:
        print_json({"report": str(output_path), "runs": names})
    else:
        click.echo(sanitize_line(f"Wrote {output_path}"))
