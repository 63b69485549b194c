"""The policy gradient against the exact gradient, which 3 tokens and max_length=3 make enumerable."""

import itertools

import numpy as np
import pytest
import torch

from duelcap.corpus.vocabulary import END, PAD
from duelcap.learner.objectives import PolicyGradientObjective, TrainingBatch


@pytest.fixture(scope="module")
def two_word_corpus(make_corpus):
    texts = ["dog", "cat", "dog cat", "cat dog", "dog dog", "cat cat", "dog cat cat", "cat dog dog"]
    return make_corpus([[texts[i % 8], texts[i * 3 % 8]] for i in range(20)])


def compute_flat_gradient(output, module):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(output, list(module.parameters()))])


@pytest.mark.parametrize(
    ("recipe", "continuation_count", "baseline"), [("scst", 0, "greedy"), ("scst", 0, "others"), ("scgan", 3, "greedy")]
)
def test_policy_gradient_is_unbiased(
    make_components, make_reward, two_word_corpus, recipe, continuation_count, baseline
):
    overrides = "max_length=3", f"rl={{samples: 256, continuations: {continuation_count}, baseline: {baseline}}}"
    components, image_ids = make_components(two_word_corpus, recipe, *overrides), np.array([2, 6])
    generator = components.generator
    assert generator.column_count == 3

    all_captions = {
        (*row[: row.index(END) + 1], PAD, PAD)[:3] if END in row else row
        for row in itertools.product(range(END, END + 3), repeat=3)
    }
    tokens = torch.tensor(sorted(all_captions)).expand(2, -1, -1)
    reward = make_reward(two_word_corpus, components.recipe.reward, components.models.reward_models)
    rewards = reward(image_ids.repeat(len(all_captions)), tokens.flatten(0, 1).numpy())[0].reshape(2, -1)
    context = generator.encode_images(components.loader.load_images(image_ids))
    probabilities = generator.compute_log_probs(context, tokens).log_probs.sum(2).exp()
    torch.testing.assert_close(probabilities.sum(1), torch.ones(2))
    exact_gradient = compute_flat_gradient((probabilities * torch.from_numpy(rewards)).sum(1).mean(), generator)

    objective = PolicyGradientObjective("generator", components.recipe, components.models, components.loader, None)
    estimates = []
    for seed in range(60):
        batch = TrainingBatch(image_ids, components.generate_rollout(image_ids, seed), seed)
        images, *arrays = objective.load_inputs(batch, None)
        loss = objective.compute_loss(images, *map(torch.from_numpy, arrays))
        estimates.append(compute_flat_gradient(-loss.total / loss.size, generator))
    estimates = torch.stack(estimates)
    standard_error = (estimates.var(0).sum() / len(estimates)).sqrt()
    assert standard_error < 0.05 * exact_gradient.norm(), "the sample count is too low to detect a bias"
    assert (estimates.mean(0) - exact_gradient).norm() < 3 * standard_error
