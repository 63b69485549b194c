"""Run the duelcap side of the benchmarks in docs/speed.md. Keep the machine otherwise idle.

A command whose data option is missing is skipped. Without caption files, updates are timed on synthetic captions.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

MLE_SCALING = "distributed.scaling {temporary} {claims}/scst.0 --stage=mle --learners={counts} --set=threads=1"
# Each part is a list of command templates. An argument that starts with "?" is omitted if its option is missing.
PARTS = {
    "updates": [
        "speed.updates {work} --shape=reference ?--captions={coco_captions}",
        "speed.updates {work} --shape=flickr8k ?--captions={flickr8k_captions}",
        "speed.updates {work} --shape=flickr8k --recipe=idgan",
        "speed.memory {work}",
    ],
    "no-bf16": ["speed.updates {work} --shape=flickr8k ?--captions={flickr8k_captions}"],
    "large-batches": ["speed.updates {work} --shape=reference --batch-size=256 --batch-size=512"],
    "stages": ["distributed.stages {temporary} {claims}/scst.0 {claims}/idgan.0 {claims}/scgan.0 {claims}/best.0"],
    "whole-runs": ["distributed.stages {temporary} {claims}/scst.0 --whole"],
    "commands": ["speed.commands {temporary} {claims}/best.0 {pictures}"],
    "continuations": ["speed.continuations {claims}/scgan.0"],
    "scaling": [
        "distributed.scaling {temporary} {claims}/scgan.0 --actors={counts} --set=threads=1 "
        "--set=rl.continuations=16 --set=rl.max_lag=8",
        MLE_SCALING + " --set=batch_size=128",
        MLE_SCALING + " --set=batch_size=256",
        "distributed.data_parallel {claims}/scst.0",
    ],
    "importing": ["speed.feature_import --directory={work}"],
    "scoring": ["speed.scoring {coco_results} {coco_references}"],
    "monitoring": ["speed.monitoring"],
}
ENVIRONMENTS = {"no-bf16": {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}}
EXISTING_PATH = click.Path(exists=True)


def expand_template(template, values):
    """Return the module and its arguments. Raise KeyError if `values` lacks a required option."""
    arguments = []
    for argument in template.split():
        try:
            arguments.append(argument.removeprefix("?").format_map(values))
        except KeyError:
            if not argument.startswith("?"):
                raise
    return f"benchmarks.{arguments[0]}", *arguments[1:]


@click.command(help=__doc__)
@click.argument("work_directory", type=click.Path(path_type=Path))
@click.option("--only", "parts", type=click.Choice(list(PARTS)), multiple=True, default=list(PARTS))
@click.option("--coco-captions", type=EXISTING_PATH, help="COCO's captions_val2017.json.")
@click.option("--flickr8k-captions", type=EXISTING_PATH, help="Flickr8k.token.txt.")
@click.option("--pictures", type=EXISTING_PATH, help="A directory of at least 1,000 images.")
@click.option("--claims", type=EXISTING_PATH, help="The RESULTS_DIRECTORY of benchmarks.quality.run_experiments.")
@click.option("--coco-results", type=EXISTING_PATH, help="Captions to score, in COCO's results format.")
@click.option("--coco-references", type=EXISTING_PATH, help="The references for --coco-results.")
def main(work_directory, parts, **options):
    work_directory.mkdir(parents=True, exist_ok=True)
    worker_counts = ",".join(str(count) for count in (1, 2, 4, 8) if count <= os.cpu_count())
    values = {key: value for key, value in options.items() if value} | {"work": work_directory, "counts": worker_counts}
    for part in parts:
        for template in PARTS[part]:
            with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
                try:
                    command = expand_template(template, values | {"temporary": Path(temporary_directory, "runs")})
                except KeyError as error:
                    print(f"\n# {part}: skipped, because --{error.args[0].replace('_', '-')} is missing")
                    continue
                print(f"\n# {part}:", *command, flush=True)
                environment = os.environ | ENVIRONMENTS.get(part, {})
                subprocess.run([sys.executable, "-m", *command], env=environment, check=True)


if __name__ == "__main__":
    main()
