"""The schema and loader of experiments.yaml."""

from pathlib import Path
from typing import Literal

import click

from duelcap.configs.documents import read_yaml
from duelcap.configs.schema import Count, Settings
from duelcap.configs.validation import validate_settings

EXPERIMENTS_PATH = Path(__file__).with_suffix(".yaml")
LIKELIHOOD_ONLY = ["rl.epochs=0", "reward={classifier: 0, ranker: 0, discriminator: 0}", "selector=false"]


class Experiment(Settings):
    name: str
    recipe: str
    size: str = "small"
    set: tuple[str, ...] = ()
    start: str | None = None  # the experiment whose pre-trained generator RL starts from; None disables RL
    start_seeds: Count = 1  # the seed count of `start`, set by `read_experiments`; seed s starts from s % start_seeds
    against: tuple[str, ...] = ()
    seeds: Count = 1
    command: Literal["train", "launch"] = "train"
    meteor: bool = False
    plot: bool = False

    def get_run_path(self, results_directory: Path, seed: int) -> Path:
        return results_directory / f"{self.name}.{seed}"

    def build_overrides(self, results_directory: Path, seed: int) -> list[str]:
        start_path = results_directory / f"{self.start}.{seed % self.start_seeds}" / "models" / "mle.safetensors"
        stages = [f"start_from={start_path}", "mle.epochs=0"] if self.start else LIKELIHOOD_ONLY
        return ["generator.view=grid", f"seed={seed}", *stages, *self.set]


def read_experiments(path: Path, names: tuple[str, ...]) -> dict[str, Experiment]:
    """Return the experiments in `names` (all, if it is empty) and their dependencies."""
    defined = {
        name: validate_settings(Experiment, {"name": name, **fields}) for name, fields in read_yaml(path).items()
    }
    required = list(names or defined)
    for name in required:
        if name not in defined:
            raise click.ClickException(f"{path} has no experiment named {name!r}.")
        required += {*defined[name].against, defined[name].start} - {None, *required}
    return {
        name: entry.model_copy(update={"start_seeds": defined[entry.start].seeds}) if entry.start else entry
        for name, entry in defined.items()
        if name in required
    }
