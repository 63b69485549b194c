"""The sign of each objective's update. Several of these signs are reversed in the IDGAN paper."""

import numpy as np
import pytest
import torch

from duelcap.corpus.vocabulary import PAD
from duelcap.learner import losses
from duelcap.learner.objectives import TrainingBatch

IMAGE_IDS = np.arange(16)
LOW_NOISE = ["judges.dropout=0", "generator.dropout=0", "judges.replay=16", "warmup.rate=1e-3", "judges.rate=1e-3"]


def measure_change(components, stage, compute_score, rollout=None, step_count=5):
    """Return the increase of `compute_score()` over `step_count` updates of `stage`."""
    with torch.no_grad():
        initial_score = compute_score()
    components.learner.begin_stage(stage, reset_state=True)
    for seed in range(step_count):
        components.learner.update_models(TrainingBatch(IMAGE_IDS, rollout, seed), lr_multiplier=1)
    with torch.no_grad():
        return float(compute_score() - initial_score)


def compute_log_probs(components, tokens):
    generator = components.generator.eval()
    context = generator.encode_images(components.loader.load_images(IMAGE_IDS))
    return generator.compute_log_probs(context, torch.as_tensor(tokens).long()).log_probs


def test_likelihood_objective_increases_reference_log_probs(make_components, scenes_corpus):
    components = make_components(scenes_corpus, "idgan", *LOW_NOISE)
    references = scenes_corpus.load_references(IMAGE_IDS, 10)
    assert measure_change(components, "mle", lambda: compute_log_probs(components, references).sum()) > 0


def test_policy_gradient_increases_advantage_weighted_log_probs(make_components, scenes_corpus):
    components = make_components(scenes_corpus, "idgan", *LOW_NOISE)
    rollout = components.generate_rollout(IMAGE_IDS)

    def compute_surrogate():
        return (compute_log_probs(components, rollout.tokens) * torch.from_numpy(rollout.advantages)).sum()

    assert measure_change(components, "rl", compute_surrogate, rollout, step_count=1) > 0


@pytest.mark.parametrize(
    ("name", "stage"), [("classifier", "warmup"), ("classifier", "rl"), ("discriminator", "rl"), ("ranker", "rl")]
)
def test_reward_model_learns_to_prefer_references(make_components, make_reward, scenes_corpus, name, stage):
    components = make_components(scenes_corpus, "idgan", "reward.discriminator=1", "rl.rate=0", *LOW_NOISE)
    reward = make_reward(scenes_corpus, {name: 1}, components.models.reward_models)
    rollout, references = components.generate_rollout(IMAGE_IDS), scenes_corpus.load_consensus_captions(IMAGE_IDS, 10)

    def compute_margin():
        return reward(IMAGE_IDS, references)[0].mean() - reward(IMAGE_IDS, rollout.tokens[:, 0])[0].mean()

    assert measure_change(components, stage, compute_margin, rollout) > 0


@pytest.mark.parametrize("name", ["classifier", "ranker", "discriminator"])
def test_warmup_increases_margin_over_mismatched_pairs(make_components, scenes_corpus, name):
    components = make_components(scenes_corpus, "idgan", "reward.discriminator=1", *LOW_NOISE)
    model, pooled = components.models.reward_models[name], scenes_corpus.pooled(IMAGE_IDS)
    references = torch.from_numpy(scenes_corpus.load_references(IMAGE_IDS, 10))

    def compute_margin():
        return model.eval()(pooled, references).mean() - model(pooled, references.roll(1, 0)).mean()

    assert measure_change(components, "warmup", compute_margin, components.generate_rollout(IMAGE_IDS)) > 0


def test_scgan_literal_discriminator_ignores_image(make_components, scenes_corpus):
    model = make_components(scenes_corpus, "scgan-literal").models.reward_models["discriminator"]
    references = torch.from_numpy(scenes_corpus.load_references(IMAGE_IDS, 10))
    assert torch.equal(*(model(scenes_corpus.pooled(ids), references) for ids in (IMAGE_IDS, IMAGE_IDS + 16)))


def test_selector_increases_expected_ranker_score(make_components, scenes_corpus):
    components = make_components(scenes_corpus, "idgan", *LOW_NOISE)
    components.learner.optimizers["ranker"].step = lambda *_: (torch.zeros(()),) * 3  # freezes the ranker
    rollout, pooled = components.generate_rollout(IMAGE_IDS), scenes_corpus.pooled(IMAGE_IDS)
    selector, ranker = (components.models.reward_models[name] for name in ("selector", "ranker"))
    candidates = np.concatenate([rollout.tokens, components.loader.retrieve_captions(IMAGE_IDS, 10)], 1)

    def compute_expected_score():
        tokens = torch.from_numpy(candidates)
        return (selector.eval()(pooled, tokens).softmax(1) * ranker.eval()(pooled, tokens)).sum()

    assert measure_change(components, "rl", compute_expected_score, rollout) > 0
    selected = components.learner.buffer.tokens[:, components.recipe.rl.samples :]
    assert (selected[:, :, None] == candidates[:, None]).all(3).any(2).all() and (selected[..., 0] != PAD).all()


def test_clipped_policy_loss_zeroes_gradient_only_beyond_clip_range():
    log_ratio = torch.tensor([0.0, 0.5, -0.5, 0.5, -0.5], requires_grad=True)
    losses.compute_clipped_policy_loss(log_ratio, torch.tensor([2.0, 1, 1, -1, -1]), clip=0.2).backward()
    assert log_ratio.grad.tolist() == pytest.approx([-2, 0, -np.exp(-0.5), np.exp(0.5), 0])
