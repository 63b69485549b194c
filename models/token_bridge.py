"""Conversion, through text, between a generator's token ids and the corpus's scoring vocabulary."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np

from ..corpus.store import Corpus
from ..corpus.vocabulary import END, PAD
from .protocols import PolicyTokenizer


class TokenBridge:
    def __init__(self, tokenizer: PolicyTokenizer, corpus: Corpus) -> None:
        self.tokenizer, self.corpus = tokenizer, corpus
        self.is_identity = tokenizer is corpus.vocabulary

    def encode_references(self, ids: np.ndarray, max_length: int, count: int, seed: int) -> np.ndarray:
        """Return [B, count, max_length] policy ids. `seed` selects among an image's references if it has more."""
        references = np.full((len(ids), count, max_length), self.tokenizer.pad_id)
        if self.is_identity:
            stored = self.corpus.load_references(ids, max_length, count, seed)
            references[:, : stored.shape[1]] = stored
            return references
        for rows, image in zip(references, ids):
            texts = self.corpus.texts(image)
            for row, index in zip(rows, np.random.default_rng([seed, image]).permutation(len(texts))):
                _write_row(row, [*self.tokenizer.encode(texts[index]), self.tokenizer.end_id])
        return references

    def convert_to_scoring_ids(self, tokens: np.ndarray) -> np.ndarray:
        """[..., T] -> [..., T]. Words outside the vocabulary get distinct ids after it, as CIDEr-D requires."""
        if self.is_identity:
            return tokens
        vocabulary, scoring_ids = self.corpus.vocabulary, np.full_like(tokens, PAD, order="C")
        unseen_ids: dict[str, int] = defaultdict(count(len(vocabulary)).__next__)
        for row, caption in zip(scoring_ids.reshape(-1, tokens.shape[-1]), tokens.reshape(-1, tokens.shape[-1])):
            words = vocabulary.tokenizer.tokenize(self.tokenizer.decode(caption.tolist()))
            word_ids = [vocabulary.ids.get(word) or unseen_ids[word] for word in words]
            _write_row(row, word_ids + [END] * (self.tokenizer.end_id in caption))
        return scoring_ids


def _write_row(row: np.ndarray, token_ids: Sequence[int]) -> None:
    row[: len(token_ids)] = token_ids[: len(row)]
