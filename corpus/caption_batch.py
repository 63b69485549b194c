"""The input of a reward term."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .store import Corpus


@dataclass
class Captions:
    """N finished captions, none of which occurs twice for one image."""

    corpus: Corpus
    images: np.ndarray  # [N] the corpus index of each caption's image
    tokens: np.ndarray  # [N, T] ids in the corpus's vocabulary, then END unless the caption is truncated, then PAD
    decoded_texts: Sequence[str] | None = None  # set for a generator that has its own tokenizer

    def texts(self) -> list[str]:
        return list(self.decoded_texts or map(self.corpus.vocabulary.decode, self.tokens.tolist()))

    def references(self) -> list[list[str]]:
        return [self.corpus.texts(image) for image in self.images]
