"""Trained reward terms: the interface, and the papers' classifiers and rankers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from ..configs.schema import Fraction, NonNegative, Positive, Width
from ..corpus.caption_batch import Captions
from ..corpus.vocabulary import PAD
from ..ops.device import move_to_device, trim_padding
from ..ops.functional import Dropout, compute_masked_mean, select_rows
from ..ops.linear import Linear
from .layers import FeatureNormalizer, TextLSTM, TokenEmbedding

KERNEL_SIZES = range(1, 6)
SCORING_BATCH_SIZE = 2048
MAX_RANKED_REFERENCES = 64  # of one image, that a ranker's reward compares a caption with
OBJECTIVES_MODULE = "duelcap.learner.reward_objectives"


class RewardModel(nn.Module, ABC):
    """A reward term that learners train and broadcast. Constructed as `cls(feature_dim, vocab_size, **arguments)`."""

    # For the stages "warmup" and "rl": an `Objective` subclass, or its `module:Name`.
    objectives: ClassVar[Mapping[str, type | str]]
    initialized_from: ClassVar[str | None] = None  # the reward model whose weights this one takes after warm-up
    supports_cuda_graphs = False  # whether its objectives' losses have static shapes and never synchronize

    @abstractmethod
    def compute_reward(self, captions: Captions) -> ArrayLike:
        """Return one number for each caption. It is called in evaluation mode, without gradients."""


class MeanLSTM(TextLSTM):
    """IDGAN's Eq. 14: the mean state over a caption."""

    def forward(self, tokens: Tensor) -> Tensor:  # type: ignore[override]
        return compute_masked_mean(select_rows(*super().forward(tokens)), tokens != PAD)


class TextCNN(nn.Module):
    """SC-GAN's Eq. 20 and 21. Windows end on a real token, so trailing padding cannot change the result."""

    def __init__(self, vocab_size: int, hidden_size: int, dropout: float) -> None:
        super().__init__()
        self.embedding, self.dropout = TokenEmbedding(vocab_size, hidden_size // 2), Dropout(dropout)
        self.filters = nn.ModuleList(
            Linear(size * (hidden_size // 2), (hidden_size + size - 1) // len(KERNEL_SIZES)) for size in KERNEL_SIZES
        )

    def forward(self, tokens: Tensor) -> Tensor:
        windows = functional.pad(tokens, (KERNEL_SIZES[-1] - 1, 0), value=PAD).unfold(-1, KERNEL_SIZES[-1], 1)
        feature_maps = [
            filters(self.dropout(self.embedding(windows[..., -size:]).flatten(-2)))
            for size, filters in zip(KERNEL_SIZES, self.filters)
        ]
        return (torch.cat(feature_maps, -1).relu() * (tokens != PAD)[..., None]).amax(-2)


class DualEncoder(RewardModel):
    """Embeds captions and images, and scores a pair by the inner product of its embeddings."""

    text_encoder_class: ClassVar[type[nn.Module]] = MeanLSTM
    supports_cuda_graphs = True

    def __init__(self, feature_dim: int, vocab_size: int, width: int, dropout: float) -> None:
        super().__init__()
        self.vocab_size, self.width = vocab_size, width
        self.encoder, self.dropout = self.text_encoder_class(vocab_size, width, dropout), Dropout(dropout)
        self.pooled_normalizer = FeatureNormalizer(feature_dim, "pooled", dropout)
        self.text_proj, self.image_proj = Linear(width, width), Linear(feature_dim, width)

    def embed_captions(self, tokens: Tensor) -> Tensor:
        """[..., T] -> float32 [..., width]."""
        return self.text_proj(self.dropout(self.encoder(trim_padding(tokens, tokens != PAD)))).float()

    def embed_images(self, pooled: Tensor) -> Tensor:
        """[..., D] -> float32 [..., width]."""
        return self.image_proj(self.pooled_normalizer(pooled, self.image_proj.weight.dtype)).float()

    def forward(self, pooled: Tensor, tokens: Tensor) -> Tensor:
        """[B, D] and [B, S, T] -> [B, S]."""
        return (self.embed_captions(tokens) * self.embed_images(pooled)[:, None]).sum(-1)

    def score_captions(self, captions: Captions) -> Tensor:
        device = self.image_proj.weight.device
        ids, inverse = np.unique(captions.images, return_inverse=True)
        images = self.embed_images(move_to_device(captions.corpus.pooled(ids), device))
        chunks = (move_to_device(array, device).split(SCORING_BATCH_SIZE) for array in (captions.tokens, inverse))
        return torch.cat([(self.embed_captions(tokens) * images[rows]).sum(1) for tokens, rows in zip(*chunks)]).cpu()


class Classifier(DualEncoder):
    """IDGAN's classifier. Its score is the logit that a person wrote the caption for this image."""

    objectives = dict.fromkeys(("warmup", "rl"), f"{OBJECTIVES_MODULE}:DiscriminatorObjective")

    def __init__(self, feature_dim: int, vocab_size: int, *, width: Width, dropout: Fraction, sees_image: bool) -> None:
        super().__init__(feature_dim, vocab_size, width, dropout)
        self.sees_image = sees_image

    def embed_images(self, pooled: Tensor) -> Tensor:
        """The first dimension is constant, so it scores the text alone."""
        embeddings = super().embed_images(pooled)[..., 1:] * (self.sees_image * self.width**-0.5)
        return functional.pad(embeddings, (1, 0), value=1.0)

    def compute_reward(self, captions: Captions) -> Tensor:
        return self.score_captions(captions).sigmoid()


class Discriminator(Classifier):
    """SC-GAN's convolutional discriminator."""

    text_encoder_class = TextCNN


class Ranker(DualEncoder):
    """IDGAN's discriminative ranker (Eq. 15 and 18). Its score is a cosine divided by `temperature`."""

    objectives: ClassVar[Mapping[str, str]] = {
        "warmup": f"{OBJECTIVES_MODULE}:TripletObjective",
        "rl": f"{OBJECTIVES_MODULE}:RankingObjective",
    }

    def __init__(
        self, feature_dim: int, vocab_size: int, *, width: Width, dropout: Fraction, temperature: Positive,
        margin: NonNegative,
    ) -> None:  # fmt: skip
        super().__init__(feature_dim, vocab_size, width, dropout)
        self.temperature, self.margin = temperature, margin

    def embed_captions(self, tokens: Tensor) -> Tensor:
        return functional.normalize(super().embed_captions(tokens), dim=-1)

    def embed_images(self, pooled: Tensor) -> Tensor:
        return functional.normalize(super().embed_images(pooled), dim=-1) / self.temperature

    def compute_reward(self, captions: Captions) -> Tensor:
        """IDGAN's Eq. 27, with the sign that rewards a caption for outscoring the references.

        The sigmoid takes plain cosines, as in Eq. 18. Divided by the temperature, this term lowers CIDEr.
        """
        ids, inverse = np.unique(captions.images, return_inverse=True)
        references = captions.corpus.load_references(ids, captions.tokens.shape[1], MAX_RANKED_REFERENCES)
        images = np.concatenate([captions.images, ids.repeat(references.shape[1])])
        tokens = np.concatenate([captions.tokens, references.reshape(-1, references.shape[2])])
        scores = self.score_captions(Captions(captions.corpus, images, tokens)) * self.temperature
        reference_scores = scores[len(inverse) :].view(references.shape[:2])[inverse]
        reference_mask = torch.from_numpy(references[inverse, :, 0] != PAD)
        return compute_win_probability(scores[: len(inverse), None], reference_scores, reference_mask)[:, 0]


class Selector(Ranker):
    """IDGAN's generative ranker. As in IRGAN, both rankers start from one pre-trained model."""

    objectives: ClassVar[Mapping[str, str]] = {"rl": f"{OBJECTIVES_MODULE}:SelectorObjective"}
    initialized_from = "ranker"


def compute_win_probability(scores: Tensor, reference_scores: Tensor, reference_mask: Tensor) -> Tensor:
    """[..., S] and [..., R] -> [..., S]: the probability that a caption outscores a random one of the references."""
    return compute_masked_mean((scores[..., None, :] - reference_scores[..., None]).sigmoid(), reference_mask)
