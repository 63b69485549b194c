"""Trained models on disk: inside a run, or exported to a directory of their own."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..configs.schema import Recipe
from ..configs.validation import validate_settings
from ..corpus.store import Corpus
from ..corpus.vocabulary import Vocabulary
from ..errors import UserError
from ..formats import MODEL_FORMAT, read_json_header
from ..models.model_set import ModelSet
from .checkpoints import check_tensors, load_tensors, select_modules
from .retrieval_index import build_retrieval_index, needs_retrieval
from .run import RUN_MANIFEST, Run

METADATA_FILE, WEIGHTS_FILE = "model.json", "model.safetensors"


def build_model_metadata(recipe: Recipe, corpus: Corpus) -> dict[str, Any]:
    """Return what is needed, besides the weights, to rebuild a model and compute its inputs."""
    return {
        "recipe": recipe.model_dump(),
        "features": {
            "width": corpus.feature_dim,
            "views": corpus.views,
            "encoder": corpus.encoder,
            "origin": corpus.origin,
        },
        "tokenizer": corpus.tokenizer,
        "vocabulary": corpus.vocabulary.to_json(),
    }


class SavedModel:
    def __init__(self, path: Path, checkpoint: str = "best") -> None:
        """`path` is an exported directory, a run, or one file from a run's `models` directory."""
        if path.name == WEIGHTS_FILE and path.with_name(METADATA_FILE).is_file():
            path = path.parent
        self.is_export = (path / METADATA_FILE).is_file() and not (path / RUN_MANIFEST).is_file()
        self.path = path / WEIGHTS_FILE if self.is_export else _find_run_weights(path, checkpoint)
        self.tensors, self.metadata = load_tensors(self.path, MODEL_FORMAT)
        if self.is_export:
            weights_hash, self.metadata = (
                self.metadata.get("weights_hash"),
                read_json_header(path / METADATA_FILE, MODEL_FORMAT),
            )
            if weights_hash != self.metadata.get("weights_hash"):
                raise UserError(
                    f"{path / METADATA_FILE} and {self.path} are from different exports. Export the run again."
                )
        if not {"recipe", "features", "tokenizer", "vocabulary", "stage", "step"} <= self.metadata.keys():
            raise UserError(f"{path} is not a model. Name its directory, or best, last or mle from a run's `models`.")
        self.recipe = validate_settings(Recipe, self.metadata["recipe"])
        self.vocabulary = Vocabulary.from_json(self.metadata["vocabulary"], self.metadata["tokenizer"])
        run_paths = [] if self.is_export else self.path.resolve().parents[1:3]
        self.run = next((Run(parent) for parent in run_paths if (parent / RUN_MANIFEST).is_file()), None)
        if self.run:  # run.json is the one source of the settings that can change after weights were stored
            current = {key: getattr(self.run.recipe, key) for key in ("decoding", "precision")}
            self.recipe = self.recipe.model_copy(update=current)

    @property
    def module_names(self) -> list[str]:
        """The modules that this file must hold. Reward models are stored once they have been trained."""
        names = [] if self.metadata["stage"] == "mle" else self.recipe.reward_model_names
        return ["generator", *(name for name in names if name == "selector" or not self.is_export)]

    def build_models(self, device: torch.device) -> ModelSet:
        """Build the generator and the selector. Inference needs no other reward model."""
        names = [name for name in self.module_names if name == "selector"]
        models = ModelSet(self.recipe, self.metadata["features"]["width"], self.vocabulary, device, names)
        self.load_into(models)
        return models

    def load_into(self, models: ModelSet) -> None:
        """Load each of `models` that this file holds. A missing, unknown or misshapen tensor is an error."""
        expected = models.get_states(name for name in self.module_names if name in models.modules)
        unused = select_modules(self.tensors, {"retrieval", *self.module_names} - models.modules.keys())
        check_tensors({key: value for key, value in self.tensors.items() if key not in unused}, expected, self.path)
        for key, tensor in expected.items():
            tensor.copy_(self.tensors[key])

    def load_retrieval_index(self) -> dict[str, Tensor]:
        """Return the index, which is empty for an export without training captions and a model that uses none."""
        if self.is_export or not needs_retrieval(self.recipe):
            index = select_modules(self.tensors, ["retrieval"])
            if (index or self.recipe.generator.guidance) and index.keys() != {"retrieval.pooled", "retrieval.captions"}:
                raise UserError(f"{self.path} is damaged: it lacks retrieval.pooled or retrieval.captions.")
            return index
        if not self.run:
            raise UserError(f"{self.path} retrieves training captions, which are in its run. Name the run instead.")
        if self.run.get_model_path("retrieval").exists():
            return load_tensors(self.run.get_model_path("retrieval"), MODEL_FORMAT)[0]
        return build_retrieval_index(self.run.open_corpus(), self.recipe.max_length)  # format 1 kept no copy

    def require_selector(self) -> None:
        if not self.recipe.selector:
            raise UserError(f"Reranking needs IDGAN's selector, which the recipe {self.recipe.name!r} does not train.")
        if "selector" not in self.module_names:
            raise UserError("These weights are from before the selector was trained. Try --checkpoint last.")


def _find_run_weights(path: Path, checkpoint: str) -> Path:
    weights_path = path if path.is_file() else path / "models" / f"{checkpoint}.safetensors"
    if weights_path.is_file():
        return weights_path
    if (path / RUN_MANIFEST).is_file():
        raise UserError(f"The run {path} has no {checkpoint!r} weights yet.")
    raise UserError(f"{path} is neither a run nor an exported model.")
