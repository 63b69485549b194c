"""A trained reward term from outside the package: a discriminator on a caption's mean word embedding.

PYTHONPATH=examples duelcap train --recipe scst --set reward.bag_of_words_discriminator:BagOfWords=0.2 \
    --set reward_arguments.bag_of_words_discriminator:BagOfWords.embedding_dim=16
"""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from duelcap.corpus.caption_batch import Captions
from duelcap.corpus.vocabulary import PAD
from duelcap.learner.losses import compute_binary_loss
from duelcap.learner.objectives import Loss
from duelcap.learner.reward_objectives import ReplayObjective
from duelcap.models.layers import TokenEmbedding
from duelcap.models.reward_models import RewardModel
from duelcap.ops.functional import compute_masked_mean


class RealOrFakeObjective(ReplayObjective):
    def compute_loss(self, pooled: Tensor, real: Tensor, fakes: Tensor) -> Loss:
        model = self.model.train()
        real_loss = compute_binary_loss(model(real), real[..., 0] != PAD, is_real=True)
        fake_loss = compute_binary_loss(model(fakes), fakes[..., 0] != PAD, is_real=False)
        return Loss(real_loss + fake_loss, size=len(pooled))


class BagOfWords(RewardModel):
    objectives = dict.fromkeys(("warmup", "rl"), RealOrFakeObjective)

    def __init__(self, feature_dim: int, vocab_size: int, embedding_dim: PositiveInt = 32) -> None:
        super().__init__()
        self.embedding, self.output = TokenEmbedding(vocab_size, embedding_dim), nn.Linear(embedding_dim, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        """[..., T] -> [...]: the logit that a person wrote the caption."""
        return self.output(compute_masked_mean(self.embedding(tokens), tokens != PAD))[..., 0].float()

    def compute_reward(self, captions: Captions) -> Tensor:
        return self(torch.as_tensor(captions.tokens, device=self.output.weight.device)).sigmoid()
