"""The GPU path, on a real GPU and on `fake_cuda`, against the CPU path, which other tests compare to the equations."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from fake_cuda import use_fake_cuda

from duelcap.learner.objectives import TrainingBatch
from duelcap.ops.cuda_graphs import CudaGraphRunner

RECIPES = pytest.mark.parametrize("recipe", ["scst", "idgan", "scgan", "best"])
NO_DROPOUT = ["generator.dropout=0", "judges.dropout=0"]
BATCHES = np.arange(24).reshape(4, 6)  # the first call is eager, the second captures a graph, and the others replay it


@pytest.fixture(params=["cuda", "fake_cuda"])
def gpu_context(request):
    """Return a context manager that yields the device name."""
    if request.param == "fake_cuda":
        return use_fake_cuda()
    return nullcontext("cuda") if torch.cuda.is_available() else pytest.skip("needs a CUDA GPU")


def generate_rollouts(components):
    return [components.generate_rollout(image_ids, seed) for seed, image_ids in enumerate(BATCHES)]


@RECIPES
def test_gpu_rollouts_match_cpu(make_components, ragged_corpus, gpu_context, recipe):
    with gpu_context as device:
        rollouts = generate_rollouts(make_components(ragged_corpus, recipe, device=device))
    for actual, expected in zip(rollouts, generate_rollouts(make_components(ragged_corpus, recipe)), strict=True):
        np.testing.assert_array_equal(actual.tokens, expected.tokens)
        np.testing.assert_array_equal(actual.greedy_tokens, expected.greedy_tokens)
        np.testing.assert_allclose(actual.log_probs, expected.log_probs, atol=1e-3)
        np.testing.assert_allclose(actual.advantages, expected.advantages, atol=1e-3)


def run_stage(learner, stage, rollouts):
    """Return the metrics of each update on `BATCHES` with learning rate 0, and each model's final first moment."""
    learner.begin_stage(stage, reset_state=True)
    metrics = []
    for seed, (image_ids, rollout) in enumerate(zip(BATCHES, rollouts)):
        batch = TrainingBatch(image_ids, None if stage == "mle" else rollout, seed)
        metrics.append({key: value.cpu() for key, value in learner.update_models(batch, lr_multiplier=0).items()})
    return metrics, {
        name: optimizer.adamw.exp_avg.to("cpu", copy=True) for name, optimizer in learner.optimizers.items()
    }


@RECIPES
def test_gpu_gradients_match_cpu(make_components, ragged_corpus, gpu_context, recipe):
    cpu_components = make_components(ragged_corpus, recipe, *NO_DROPOUT)
    rollouts = generate_rollouts(cpu_components)
    expected = {stage: run_stage(cpu_components.learner, stage, rollouts) for stage in ("mle", "warmup", "rl")}
    with gpu_context as device:
        learner = make_components(ragged_corpus, recipe, *NO_DROPOUT, device=device).learner
        for stage, (expected_metrics, expected_moments) in expected.items():
            metrics, moments = run_stage(learner, stage, rollouts)
            torch.testing.assert_close(metrics, expected_metrics, atol=2e-3, rtol=2e-3)
            torch.testing.assert_close(moments, expected_moments, atol=1e-4, rtol=1e-2)
            assert all(any(runner.graphs.values()) for _, runner in learner.objectives)


@torch.no_grad()
@RECIPES
def test_gpu_beam_search_matches_cpu(make_components, ragged_corpus, gpu_context, recipe):
    def run_beam_search(device):
        components = make_components(ragged_corpus, recipe, device=device)
        components.models.parameters["generator"].flat.mul_(3)
        context = components.generator.encode_images(components.loader.load_images(np.arange(8)))
        return components.generator.beam_search(context, 3, 10).cpu()

    with gpu_context as device:
        actual = run_beam_search(device)
    assert torch.equal(actual, run_beam_search("cpu"))


@RECIPES
def test_graph_replay_reads_updated_bfloat16_weights(make_components, scenes_corpus, gpu_context, recipe):
    with gpu_context as device:
        components, image_ids = make_components(scenes_corpus, recipe, "precision=bf16", device=device), np.arange(16)
        learner = components.learner
        learner.begin_stage("mle", reset_state=True)
        batches = [TrainingBatch(image_ids, None, seed) for seed in range(30)]
        losses = [learner.update_models(batch, lr_multiplier=1)["loss/generator"].item() for batch in batches]
        assert losses[-1] < 0.8 * losses[0]
        learner.begin_stage("rl", reset_state=True)
        for seed in range(8):
            batch = TrainingBatch(image_ids, components.generate_rollout(image_ids, seed), seed)
            assert learner.update_models(batch, lr_multiplier=10)["log_ratio"] < 0.02


@pytest.mark.parametrize("function", [
    lambda x: x.sum().item(),
    lambda x: x[x > 0],
    lambda x: x.unique(),
    lambda x: x.tolist(),
    lambda x: x + torch.tensor([1.0, 2.0]),
    lambda x, calls=iter(range(3)): x * next(calls),  # noqa: B008
])  # fmt: skip
def test_fake_cuda_rejects_uncapturable_function(function):
    runner = CudaGraphRunner(function, torch.device("cpu"), is_enabled=True)
    with use_fake_cuda(), pytest.raises(AssertionError, match=r"host|replay"):
        for _ in range(3):
            runner(torch.ones(2))
