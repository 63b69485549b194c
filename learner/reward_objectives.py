"""The objectives of reward models. All captions here are ids in the corpus's vocabulary."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..corpus.vocabulary import PAD
from ..models.reward_models import compute_win_probability
from ..ops.functional import MASKED_LOGIT
from . import losses
from .objectives import Loss, Objective, TrainingBatch

NEGATIVE_COUNT = 64  # random training images, shared by a batch


def _is_caption(tokens: Tensor) -> Tensor:
    return tokens[..., 0] != PAD


def _compare_captions(left: Tensor, right: Tensor) -> Tensor:
    """[B, M, T] and [B, N, T] -> bool [B, M, N], true where they are equal."""
    return (left[:, :, None] == right[:, None]).all(3)


def _compute_accuracy(is_correct: Tensor, mask: Tensor) -> Tensor:
    return (is_correct & mask).sum() / mask.sum().clamp(min=1)


class ReplayObjective(Objective):
    """`compute_loss` gets `pooled` features [B, D], `real` captions [B, R, T] and replayed `fakes` [B, F, T]."""

    uses_replay = True

    def load_inputs(self, batch: TrainingBatch, rng: np.random.Generator) -> tuple[Any, ...]:
        replay_rng, negative_rng = rng.spawn(2)  # independent, so that all learners draw the same negatives
        ids, fakes = self.buffer.sample_batch(len(batch.images), replay_rng)
        return *self.load_real_inputs(ids, batch.seed, negative_rng), fakes

    def load_real_inputs(self, ids: np.ndarray, seed: int, rng: np.random.Generator) -> tuple[Any, ...]:
        return self.loader.corpus.pooled(ids), self.load_references(ids, seed, self.loader.corpus.vocabulary)


class ContrastiveObjective(ReplayObjective):
    """`compute_loss` first gets K `negatives` and `is_unrelated` [B, K], which is false for an image's neighbours."""

    def load_real_inputs(self, ids: np.ndarray, seed: int, rng: np.random.Generator) -> tuple[Any, ...]:
        corpus = self.loader.corpus
        negative_ids = rng.choice(corpus.splits["train"], NEGATIVE_COUNT)
        # In a small corpus all images are neighbours, and some must remain as negatives.
        neighbours = corpus.neighbours[ids, : min(self.recipe.judges.retrieved, len(corpus.splits["train"]) // 4)]
        is_unrelated = (np.column_stack([ids, neighbours])[:, :, None] != negative_ids).all(1)
        return self.load_negatives(negative_ids), is_unrelated, *super().load_real_inputs(ids, seed, rng)

    def load_negatives(self, ids: np.ndarray) -> Tensor | np.ndarray:
        return self.loader.corpus.load_consensus_captions(ids, self.recipe.max_length)

    def mask_comparable(self, real: Tensor, fakes: Tensor) -> tuple[Tensor, Tensor]:
        """Exclude captions with a rare word, which would reveal their source, and fakes that equal a reference."""
        real_mask, fake_mask = (_is_caption(part) & (part < self.model.vocab_size).all(2) for part in (real, fakes))
        return real_mask, fake_mask & ~_compare_captions(fakes, real).any(2)

    def score_captions(self, negatives: Tensor, pooled: Tensor, captions: Tensor) -> tuple[Tensor, Tensor]:
        """Score each image against its `captions` [B, S] and against the captions in `negatives` [B, K]."""
        embeddings = self.model.train().embed_captions(torch.cat([negatives, captions.flatten(0, 1)]))
        negative_embeddings, embeddings = embeddings.tensor_split([len(negatives)])
        images = self.model.embed_images(pooled)
        return (embeddings.unflatten(0, captions.shape[:2]) * images[:, None]).sum(2), images @ negative_embeddings.T


class DiscriminatorObjective(ContrastiveObjective):
    """Classify real captions against generated ones, and against real captions paired with another image."""

    def load_negatives(self, ids: np.ndarray) -> Tensor:
        return self.loader.corpus.pooled(ids)

    def compute_loss(
        self, negatives: Tensor, is_unrelated: Tensor, pooled: Tensor, real: Tensor, fakes: Tensor
    ) -> Loss:
        model, real_count = self.model.train(), real.shape[1]
        fakes = fakes[:, : self.recipe.rl.samples]  # without the selector's captions, which may be references
        captions = model.embed_captions(torch.cat([real, fakes], 1))
        images, negative_images = model.embed_images(torch.cat([pooled, negatives])).tensor_split([len(pooled)])
        real_logits, fake_logits = (captions * images[:, None]).sum(2).tensor_split([real_count], 1)
        real_mask, fake_mask = self.mask_comparable(real, fakes)
        real_loss = losses.compute_binary_loss(real_logits, real_mask, is_real=True)
        fake_loss = losses.compute_binary_loss(fake_logits, fake_mask, is_real=False)
        if model.sees_image:
            mismatched = captions[:, :real_count] @ negative_images.T
            mask = _is_caption(real)[:, :, None] & is_unrelated[:, None]
            fake_loss = (fake_loss + losses.compute_binary_loss(mismatched, mask & real_mask[..., None], False)) / 2
            real_loss = real_loss + losses.compute_matching_loss(real_logits, mismatched, mask)
        accuracy = (_compute_accuracy(real_logits > 0, real_mask) + _compute_accuracy(fake_logits < 0, fake_mask)) / 2
        return Loss(real_loss + fake_loss, len(pooled), {f"accuracy/{self.name}": accuracy})


class TripletObjective(ContrastiveObjective):
    """The ranker's pre-training."""

    def compute_hinge(self, real_scores: Tensor, negative_scores: Tensor, real: Tensor, is_unrelated: Tensor) -> Tensor:
        mask = _is_caption(real)[:, :, None] & is_unrelated[:, None]
        return losses.compute_triplet_loss(
            real_scores, negative_scores, mask, self.model.margin / self.model.temperature
        )

    def compute_loss(self, negatives: Tensor, is_unrelated: Tensor, pooled: Tensor, real: Tensor, _: Tensor) -> Loss:
        return Loss(self.compute_hinge(*self.score_captions(negatives, pooled, real), real, is_unrelated), len(pooled))


class RankingObjective(ContrastiveObjective):
    """Rank references above the generator's samples, the selector's captions and other images' captions."""

    def compute_loss(
        self, negatives: Tensor, is_unrelated: Tensor, pooled: Tensor, real: Tensor, fakes: Tensor
    ) -> Loss:
        scores, negative_scores = self.score_captions(negatives, pooled, torch.cat([real, fakes], 1))
        real_scores, fake_scores = scores.tensor_split([real.shape[1]], 1)
        real_mask, fake_mask = self.mask_comparable(real, fakes)
        mask, negative_mask = (
            real_mask[:, :, None] & fake_mask[:, None],
            _is_caption(real)[:, :, None] & is_unrelated[:, None],
        )
        total = losses.compute_pairwise_loss(real_scores, fake_scores, mask)
        total = total + losses.compute_pairwise_loss(real_scores, negative_scores, negative_mask)
        accuracy = _compute_accuracy(real_scores[:, :, None] > fake_scores[:, None], mask)
        return Loss(total, len(pooled), {f"accuracy/{self.name}": accuracy})


class SelectorObjective(TripletObjective):
    """Select, among sampled and retrieved captions, those that the ranker would score above a reference.

    The triplet loss is added, because every candidate matches the image and the selector would learn to ignore it.
    """

    uses_replay = False

    def load_inputs(self, batch: TrainingBatch, rng: np.random.Generator) -> tuple[Any, ...]:
        assert batch.rollout
        ids, settings = batch.images, self.recipe.judges
        candidates = np.concatenate([batch.rollout.tokens, self.loader.retrieve_captions(ids, settings.retrieved)], 1)
        # Seeded by image, so that the selection does not depend on how the batch is sharded.
        uniforms = np.stack([np.random.default_rng([batch.seed, i]).random(settings.picks, np.float32) for i in ids])
        return *self.load_real_inputs(ids, batch.seed, rng), candidates, uniforms

    def compute_loss(  # type: ignore[override]
        self,
        negatives: Tensor,
        is_unrelated: Tensor,
        pooled: Tensor,
        real: Tensor,
        candidates: Tensor,
        uniforms: Tensor,
    ) -> Loss:
        captions, boundary = torch.cat([real, candidates], 1), [real.shape[1]]
        with torch.no_grad():
            real_scores, scores = self.models.reward_models["ranker"].eval()(pooled, captions).tensor_split(boundary, 1)
            rewards = 2 * compute_win_probability(scores, real_scores, _is_caption(real)) - 1  # Eq. 30
        scores, negative_scores = self.score_captions(negatives, pooled, captions)
        real_scores, scores = scores.tensor_split(boundary, 1)
        is_unique = ~_compare_captions(candidates, candidates).tril(-1).any(2)
        cumulative = torch.where(is_unique, scores.detach(), MASKED_LOGIT).softmax(1).cumsum(1)
        selected = (cumulative[:, None, :-1] <= uniforms[..., None]).sum(2)
        total = losses.compute_selection_loss(scores, rewards, is_unique)
        total = total + self.compute_hinge(real_scores, negative_scores, real, is_unrelated)
        return Loss(total, len(pooled), {}, candidates.take_along_dim(selected[..., None], 1))
