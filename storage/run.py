"""A run's directory: its settings, the corpus version that it trains on, and the paths of its files."""

from pathlib import Path
from typing import Any

from ..configs.schedule import Stage, plan_stages
from ..configs.schema import Recipe
from ..configs.validation import validate_settings
from ..corpus.store import Corpus
from ..errors import UserError
from ..formats import CHECKPOINT_FORMAT, RUN_FORMAT, read_json_header, read_tensor_header

RUN_MANIFEST = "run.json"


class Run:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).resolve()
        manifest_path = self.path / RUN_MANIFEST
        if not manifest_path.is_file():
            raise UserError(f"{path} is not a run: it has no {RUN_MANIFEST}.")
        manifest = read_json_header(manifest_path, RUN_FORMAT)
        try:
            self.recipe = validate_settings(Recipe, manifest["recipe"])
            self.corpus_path = (self.path / manifest["corpus"]["path"]).resolve()
            self.fingerprint: str = manifest["corpus"]["fingerprint"]
            self.stages: list[Stage] = plan_stages(self.recipe, manifest["corpus"]["training_images"])
        except KeyError as error:
            raise UserError(f"{manifest_path} is damaged: it has no key {error}.") from error
        self.recipe_file: dict[str, Any] | None = manifest.get("recipe_file")
        # The words that `start_from` generates and the corpus alone would not.
        self.inherited_words: list[str] = manifest.get("inherited_words", [])
        # For each user-defined component, the hashes of its source and the steps from which they applied.
        self.reward_sources: dict[str, list[dict[str, Any]]] = manifest.get("reward_sources", {})
        self.checkpoint_path = self.path / "checkpoint.safetensors"
        self.snapshot_directory = self.path / "models" / "waiting"

    def open_corpus(self, moved_to: Path | None = None) -> Corpus:
        try:
            corpus = Corpus(moved_to or self.corpus_path, self.fingerprint)
        except UserError as error:
            raise UserError(
                f"Cannot open the corpus that {self.path} was started on: {error} Resume with --corpus if it has "
                f"moved, or continue on another corpus in a new run with --set start_from={self.path}."
            ) from error
        return extend_vocabulary(corpus, self.inherited_words)

    def get_model_path(self, name: str) -> Path:
        return self.path / "models" / f"{name}.safetensors"

    def list_snapshots(self) -> list[Path]:
        """Return the weights that are queued for validation, oldest first."""
        return sorted(self.snapshot_directory.glob("[0-9]*.safetensors"))

    @property
    def step(self) -> int:
        return (
            read_tensor_header(self.checkpoint_path, CHECKPOINT_FORMAT)["step"] if self.checkpoint_path.exists() else 0
        )

    @property
    def is_finished(self) -> bool:
        return self.step >= self.stages[-1].end and not self.list_snapshots()


def extend_vocabulary(corpus: Corpus, words: list[str]) -> Corpus:
    return corpus.with_vocabulary(corpus.vocabulary.extend(words)) if words else corpus
