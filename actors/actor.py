"""Generates a rollout: greedy and sampled captions, their rewards from the environment, and the advantages."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..configs.schema import Recipe
from ..envs.vector import CaptionVectorEnv
from ..models.batch import BatchLoader, ImageBatch
from ..models.model_set import ModelSet
from ..models.protocols import GREEDY
from ..ops.cuda_graphs import CudaGraphRunner
from ..ops.device import move_to_device
from ..ops.ragged import RaggedIndex
from ..replay.messages import Rollout, RolloutRequest
from .monte_carlo import sample_continuations


class Actor:
    def __init__(self, recipe: Recipe, models: ModelSet, loader: BatchLoader) -> None:
        self.recipe, self.models, self.loader, self.generator = recipe, models, loader, models.generator
        self.env = CaptionVectorEnv(
            corpus=loader.corpus,
            reward=recipe.reward,
            reward_arguments=recipe.reward_arguments,
            reward_models=models.reward_models,
            tokenizer=self.generator.tokenizer,
            max_length=recipe.max_length,
            copy=False,
        )
        self.sample_runner = CudaGraphRunner(self._sample_captions, models.device, self.generator.supports_cuda_graphs)

    def _sample_captions(self, images: ImageBatch, uniforms: Tensor) -> tuple[Any, Tensor, Tensor]:
        context = self.generator.encode_images(images, self.recipe.rl.temperature)
        rows = RaggedIndex.create_uniform(len(uniforms), uniforms.shape[1], uniforms.device)
        tokens, log_probs = self.generator.sample(context, rows, uniforms.flatten(0, 1))
        return context, tokens.view(uniforms.shape), log_probs.view(uniforms.shape)

    def _compute_rewards(self, ids: np.ndarray, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """[B, S, T] -> the total reward and its terms, each [B, S]."""
        self.env.reset(options={"images": ids, "copies": tokens.shape[1]})
        _, rewards, _, _, info = self.env.step(tokens)
        terms = {name: values.view(len(ids), -1) for name, values in info["terms"].items()}
        return rewards.as_subclass(Tensor).view(len(ids), -1), terms

    @torch.no_grad()
    def generate_rollout(self, request: RolloutRequest, policy_version: int) -> Rollout:
        """Raise `FloatingPointError` if diverged weights give a non-finite log-probability, reward or advantage."""
        settings, ids, device, tokenizer = self.recipe.rl, request.images, self.models.device, self.generator.tokenizer
        self.models.modules["generator"].eval()
        rng = np.random.default_rng(request.seed)
        uniforms = rng.random((len(ids), 1 + settings.samples, self.recipe.max_length), np.float32)
        uniforms[:, 0] = GREEDY
        with self.models.matmul_cache.record_outputs():
            context, tokens, log_probs = self.sample_runner(
                self.loader.load_images(ids), move_to_device(uniforms, device)
            )
        tokens, log_probs = tokens.cpu(), log_probs.cpu()
        _check_finite({"log-probabilities": log_probs}, policy_version)
        sampled, log_probs = tokens[:, 1:], log_probs[:, 1:]
        mask, advantages = sampled != tokenizer.pad_id, torch.zeros_like(log_probs)
        lengths = (mask & (sampled != tokenizer.end_id)).sum(2)
        metrics = {"entropy": -log_probs.sum() / mask.sum(), "length": lengths.float().mean()}
        if request.compute_rewards:
            rewards, terms = self._compute_rewards(ids, tokens)
            values = rewards[:, 1:, None]  # IDGAN's Eq. 26
            if settings.continuations:  # SC-GAN's Eq. 13
                completed = sample_continuations(self.generator, context, sampled, settings.continuations, rng, device)
                means = self._compute_rewards(ids, completed.flatten(1, 3))[0].view(completed.shape[:4]).mean(3)
                values = torch.cat([means, values.expand_as(sampled)], 2)[..., : sampled.shape[2]]
            advantages = (values - compute_baseline(rewards, settings.baseline)[..., None]) * mask
            metrics |= _compute_reward_metrics(rewards, terms, advantages[mask])
            _check_finite({"advantages": advantages, **metrics}, policy_version)
        return Rollout(
            request_id=request.id,
            policy_version=policy_version,
            tokens=sampled.int().numpy(),
            log_probs=log_probs.numpy(),
            advantages=advantages.numpy(),
            greedy_tokens=tokens[:, 0].int().numpy(),
            metrics={name: float(value) for name, value in metrics.items()},
        )


def _check_finite(tensors: dict[str, Tensor], policy_version: int) -> None:
    for name, tensor in tensors.items():
        if not np.isfinite(tensor.numpy()).all():
            raise FloatingPointError(f"The weights of step {policy_version} produced non-finite {name}.")


def compute_baseline(rewards: Tensor, kind: str) -> Tensor:
    """`rewards` is [B, 1 + S], with the greedy caption's first. The `kind` "others" is the leave-one-out mean."""
    greedy, sampled = rewards[:, :1], rewards[:, 1:]
    return greedy if kind == "greedy" else (sampled.sum(1, keepdim=True) - sampled) / (sampled.shape[1] - 1)


def _compute_reward_metrics(rewards: Tensor, terms: dict[str, Tensor], advantages: Tensor) -> dict[str, Tensor]:
    metrics = {
        "reward/sampled": rewards[:, 1:].mean(),
        "reward/greedy": rewards[:, 0].mean(),
        "advantage/mean": advantages.mean(),
        "advantage/zero_share": (advantages.abs() < 1e-6).float().mean(),
    }
    for name, values in terms.items():
        metrics |= {f"reward/{name}": values[:, 1:].mean(), f"reward_spread/{name}": values.std(1).mean()}
    return metrics
