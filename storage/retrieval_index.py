"""The index from which a trained model retrieves guidance: one vector and one caption of each training image."""

import torch
from torch import Tensor

from ..configs.schema import Recipe
from ..corpus.store import Corpus


def needs_retrieval(recipe: Recipe) -> bool:
    return recipe.generator.guidance > 0 or recipe.selector


def build_retrieval_index(corpus: Corpus, max_length: int) -> dict[str, Tensor]:
    training_ids = corpus.splits["train"]
    return {
        "retrieval.pooled": corpus.pooled(training_ids),
        "retrieval.captions": torch.from_numpy(corpus.load_consensus_captions(training_ids, max_length)).int(),
    }
