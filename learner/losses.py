"""Losses as pure functions. Each is to be minimised, and is a sum so that learners can all-reduce it.

Shapes: B images, S captions of each, T tokens, R references, F fakes, K negatives.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..ops.functional import MASKED_LOGIT, compute_masked_mean


def _sum_image_means(values: Tensor, mask: Tensor) -> Tensor:
    """[B, ...] -> the sum over images of each image's masked mean."""
    values, mask = torch.broadcast_tensors(values, mask)
    return compute_masked_mean(values.flatten(1)[..., None], mask.flatten(1)).sum()


def compute_likelihood_loss(log_probs: Tensor, mean_log_probs: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy with label smoothing (GLRA's Eq. 9). Both inputs are [B, S, T], zero at padding."""
    return -((1 - smoothing) * log_probs + smoothing * mean_log_probs).sum()


def compute_clipped_policy_loss(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """[B, S, T]. At zero lag the ratio is 1, and the gradient is IDGAN's Eq. 26 and SC-GAN's Eq. 17."""
    ratio = log_ratio.clamp(max=2).exp()  # the clip alone leaves the ratio of a negative-advantage token unbounded
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).sum()


def compute_triplet_loss(real: Tensor, negative: Tensor, mask: Tensor, margin: float) -> Tensor:
    """IDGAN's Eq. 16, with the sign that prefers the real caption. Scores [B, R] and [B, K]; `mask` is [B, R, K]."""
    return _sum_image_means((margin - real[:, :, None] + negative[:, None]).relu(), mask)


def compute_pairwise_loss(real: Tensor, fake: Tensor, mask: Tensor) -> Tensor:
    """IDGAN's Eq. 21, with the sign that prefers the real caption. Scores [B, R] and [B, F]."""
    return _sum_image_means(softplus(fake[:, None] - real[:, :, None]), mask)


def compute_binary_loss(logits: Tensor, mask: Tensor, is_real: bool) -> Tensor:
    """One side of IDGAN's Eq. 20 and SC-GAN's Eq. 19."""
    return _sum_image_means(softplus(-logits if is_real else logits), mask)


def compute_matching_loss(positive: Tensor, negative: Tensor, mask: Tensor) -> Tensor:
    """A caption's own image [B, R] is the target of a softmax over it and other images [B, R, K]."""
    return _sum_image_means(softplus(torch.where(mask, negative, MASKED_LOGIT).logsumexp(2) - positive), mask.any(2))


def compute_selection_loss(scores: Tensor, rewards: Tensor, mask: Tensor) -> Tensor:
    """IDGAN's Eq. 28 as an exact expectation over the candidate pool. All are [B, P]."""
    return -(torch.where(mask, scores, MASKED_LOGIT).softmax(1) * rewards).sum()
