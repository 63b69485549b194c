"""Starting a run from another model's generator, which supplies its architecture, words and weights."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..configs.schema import Recipe
from ..configs.validation import validate_settings
from ..corpus.store import Corpus
from ..corpus.vision.encoder_specs import describe_encoder, is_same_encoder
from ..corpus.vocabulary import END
from ..errors import UserError
from ..models.model_set import ModelSet
from ..monitor.terminal import log_message
from ..storage.checkpoints import check_tensors, select_modules
from ..storage.saved_model import SavedModel

# Generator settings that determine no weight's shape.
SHAPE_INDEPENDENT_SETTINGS = {"dropout", "feature_dropout", "neighbours", "view"}


class WarmStart:
    def __init__(self, path: str, corpus: Corpus) -> None:
        self.path, self.corpus, self.source = path, corpus, SavedModel(Path(path).expanduser())
        self.source.build_models(torch.device("cpu"))  # checks every key and shape
        self.source_words = self.source.vocabulary.words[: self.source.vocabulary.output_vocab_size]
        features = self.source.metadata["features"]
        if features["width"] != corpus.feature_dim or not is_same_encoder(features["encoder"], corpus.encoder):
            source_origin, corpus_origin = (
                describe_encoder(encoder) if encoder else origin
                for encoder, origin in ((features["encoder"], features["origin"]), (corpus.encoder, corpus.origin))
            )
            raise UserError(
                f"{path} was trained on features from {source_origin} ({features['width']} wide), "
                f"and this corpus has {corpus_origin} ({corpus.feature_dim} wide)."
            )

    def adopt_architecture(self, recipe: Recipe, provided: Mapping[str, Any]) -> Recipe:
        """Return `recipe` with the source's generator. A setting in `provided`, the user's own, must agree with it."""
        architecture = self.source.recipe.generator.model_dump(exclude=SHAPE_INDEPENDENT_SETTINGS)
        changes = {key: value for key, value in architecture.items() if value != getattr(recipe.generator, key)}
        for key in sorted(changes.keys() & provided.get("generator", {}).keys()):
            raise UserError(
                f"{self.path} has generator.{key}={changes[key]}, not {getattr(recipe.generator, key)}. "
                "Remove that setting: the architecture comes from start_from."
            )
        if changes:
            log_message(f"From {self.path}: {', '.join(f'generator.{key}={value}' for key, value in changes.items())}")
        return validate_settings(
            Recipe, recipe.model_dump() | {"generator": recipe.generator.model_dump() | architecture}
        )

    def report_leakage(self) -> None:
        """Print how many held-out images the source trained on, if its corpus still exists."""
        if not self.source.run:
            return
        with suppress(UserError):
            source_corpus = self.source.run.open_corpus()
            trained = set(source_corpus.get_content_digests(source_corpus.splits["train"]))
            for split, ids in self.corpus.splits.items():
                if split != "train" and (count := len(trained.intersection(self.corpus.get_content_digests(ids)))):
                    log_message(
                        f"Warning: {self.path} trained on {count:,} images of the split {split}, inflating its scores."
                    )

    def list_missing_words(self) -> list[str]:
        """Return the words that the source generates and a model of the corpus alone would not."""
        generated = set(self.corpus.vocabulary.words[: self.corpus.vocabulary.output_vocab_size])
        return [word for word in self.source_words if word not in generated]

    def build_weights(self, recipe: Recipe, corpus: Corpus) -> dict[str, Tensor]:
        """Return the source's generator, with its words in the order of `corpus`. New rows are freshly initialised."""
        source_ids = {word: index for index, word in enumerate(self.source_words) if index > END}
        words = corpus.vocabulary.words[END + 1 : corpus.vocabulary.output_vocab_size]
        rows = torch.tensor([*range(END + 1), *(source_ids.get(word, -1) for word in words)])
        models = ModelSet.for_corpus(recipe, corpus, torch.device("cpu"))
        initial = models.get_state("generator")
        tensors = select_modules(self.source.tensors, ["generator"])
        for key, value in tensors.items() if models.generator.tokenizer is corpus.vocabulary else ():
            if key.endswith("embedding.weight"):
                source_rows = rows
            elif key in ("generator.output.weight", "generator.output_bias"):
                source_rows = rows[END:] - END
            else:
                continue
            tensors[key] = initial[key].float().clone()
            tensors[key][source_rows >= 0] = value[source_rows[source_rows >= 0]]
        check_tensors(tensors, initial, self.path)
        return tensors
