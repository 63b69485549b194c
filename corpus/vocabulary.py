"""Word ids, in order: special tokens, the `output_vocab_size` prefix that a model generates, then copy-only words."""

from collections import Counter
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, Self

from .tokenizers import PTB_TOKENIZER, Tokenizer, get_tokenizer

PAD, START, UNK, END = 0, 1, 2, 3
SPECIAL_TOKENS = ["<pad>", "<start>", "<unk>", "<end>"]
# An output word occurs at least MIN_COUNT times in training. That threshold decreases until MIN_COVERAGE is reached.
MIN_COUNT = 6
MIN_COVERAGE = 0.95


class Vocabulary:
    pad_id, end_id = PAD, END

    def __init__(self, words: list[str], output_vocab_size: int, tokenizer: Tokenizer = PTB_TOKENIZER) -> None:
        self.words, self.output_vocab_size, self.tokenizer = words, output_vocab_size, tokenizer
        # Special tokens are excluded, so the literal text "<pad>" in a caption is encoded as an ordinary word.
        self.ids = {word: index for index, word in enumerate(words) if index >= len(SPECIAL_TOKENS)}

    @classmethod
    def from_counts(cls, counts: Counter[str], all_words: Iterable[str], tokenizer: Tokenizer = PTB_TOKENIZER) -> Self:
        """Return the words of the training `counts` by descending count, followed by the rest of `all_words`."""
        for threshold in range(MIN_COUNT, 0, -1):
            output_counts = [count for count in counts.values() if count >= threshold]
            if sum(output_counts) >= MIN_COVERAGE * counts.total():
                break
        words = sorted(counts, key=lambda word: (-counts[word], word)) + sorted(set(all_words) - counts.keys())
        return cls(SPECIAL_TOKENS + words, len(SPECIAL_TOKENS) + len(output_counts), tokenizer)

    def __len__(self) -> int:
        return len(self.words)

    def truncate(self, size: int) -> Self:
        """Return a vocabulary of the first `size` words."""
        return type(self)(self.words[:size], min(self.output_vocab_size, size), self.tokenizer)

    def extend(self, words: Iterable[str]) -> Self:
        """Return a vocabulary whose output words include `words`. Only the ids of copy-only words change."""
        size = self.output_vocab_size
        added_words = dict.fromkeys(word for word in words if self.ids.get(word, size) >= size)
        copy_only_words = [word for word in self.words[size:] if word not in added_words]
        return type(self)([*self.words[:size], *added_words, *copy_only_words], size + len(added_words), self.tokenizer)

    def encode(self, text: str) -> list[int]:
        return [self.ids.get(word, UNK) for word in self.tokenizer.tokenize(text)]

    def decode(self, ids: Iterable[int]) -> str:
        word_ids = takewhile(lambda token_id: token_id not in (END, PAD), map(int, ids))
        return self.tokenizer.detokenize([self.words[word_id] for word_id in word_ids])

    def to_json(self) -> dict[str, Any]:
        return {"words": self.words, "frequent": self.output_vocab_size}

    @classmethod
    def from_json(cls, value: dict[str, Any], tokenizer_name: str = PTB_TOKENIZER.name) -> Self:
        return cls(value["words"], value["frequent"], get_tokenizer(tokenizer_name))
