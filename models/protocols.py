"""What training and inference require of a generator. Shapes: B images, S captions of each, N rows, T tokens."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..ops.ragged import RaggedIndex
from .batch import ImageBatch

GREEDY = -1.0  # in place of a uniform number, selects the most probable token


class PolicyTokenizer(Protocol):
    """A generator's own token ids. A caption is its tokens, `end_id` unless it is truncated, and then `pad_id`."""

    pad_id: int
    end_id: int

    def __len__(self) -> int: ...

    def encode(self, text: str) -> list[int]:
        """Return the tokens of `text`, without `end_id`."""

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`, up to the first `end_id` or `pad_id`."""


class LogProbs(NamedTuple):
    log_probs: Tensor  # float32 [B, S, T], zero where `mask` is false
    mask: Tensor  # the tokens that the generator can produce
    mean_log_probs: Tensor  # over the whole vocabulary, for label smoothing


class CaptionPolicy(Protocol):
    """An `nn.Module` constructed as `cls(settings, feature_dim, vocabulary, **generator.arguments)`."""

    tokenizer: PolicyTokenizer
    supports_cuda_graphs: bool  # whether `sample` and `compute_log_probs` have static shapes and never synchronize

    def encode_images(self, images: ImageBatch, temperature: float = 1) -> Any:
        """Return the context that the other methods take. Their logits are divided by `temperature`."""

    def sample(
        self, context: Any, rows: RaggedIndex, uniforms: Tensor, prefixes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return one caption for each of `rows`: its tokens and their log-probabilities, both [N, T].

        `uniforms` [N, T] holds a number in [0, 1), or `GREEDY`, for each token. Tokens of `prefixes` [N, T] other
        than padding are kept, with log-probability 0.
        """

    def beam_search(self, context: Any, beam_width: int, max_length: int, length_penalty: float) -> Tensor:
        """Return each image's best caption, [B, T], by log-probability over length ** `length_penalty`."""

    def compute_log_probs(self, context: Any, tokens: Tensor) -> LogProbs:
        """Apply teacher forcing to `tokens` [B, S, T]."""
