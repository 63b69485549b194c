"""Statistics that detect repetitive or truncated captions."""

from collections.abc import Iterable, Sequence
from itertools import chain

from .tokenizer import tokenize

# English only. Words that often end a complete caption ("lying down", "looks on", "behind her") are excluded.
_BAD_ENDING_WORDS = frozenset(
    {"a", "an", "the", "their", "its", "and", "or", "but", "while", "as", "that", "is", "are"}
    | {"of", "with", "in", "at", "to", "for", "from", "into", "onto"}
)


def has_bad_ending(tokens: Sequence[str]) -> bool:
    """Return whether `tokens` is empty or ends with a function word that needs a complement, as in "with a"."""
    return not tokens or tokens[-1] in _BAD_ENDING_WORDS


def compute_diversity(captions: Sequence[Sequence[str]], training_captions: Iterable[str] | None) -> dict[str, float]:
    """Return statistics of tokenized `captions`. `distinct`, `novel` and `bad_endings` are fractions of them."""
    sentences = [tuple(caption) for caption in captions]
    diversity = {
        "vocabulary": len(set(chain.from_iterable(sentences))),
        "length": sum(map(len, sentences)) / len(sentences),
        "distinct": len(set(sentences)) / len(sentences),
        "bad_endings": sum(map(has_bad_ending, sentences)) / len(sentences),
    }
    if training_captions is not None:
        novel_sentences = set(sentences).difference(tuple(tokenize(text)) for text in training_captions)
        diversity["novel"] = sum(sentence in novel_sentences for sentence in sentences) / len(sentences)
    return diversity
