"""Both forms of AdamW against torch's, the learner's stored state, and data-parallel updates."""

import copy
import os
from functools import partial

import numpy as np
import pytest
import torch
from bfloat16_emulation import emulate_bfloat16
from torch import distributed, multiprocessing

from duelcap.configs.recipes import load_recipe
from duelcap.corpus.store import Corpus
from duelcap.errors import UserError
from duelcap.learner.adamw import Bf16AdamW, FusedAdamW
from duelcap.learner.learner import Learner
from duelcap.learner.objectives import TrainingBatch
from duelcap.learner.optimizer import Optimizer
from duelcap.models.batch import BatchLoader
from duelcap.models.model_set import ModelSet
from duelcap.ops.flat_parameters import FlatParameters

pytestmark = pytest.mark.usefixtures("bfloat16_emulation")

CPU = torch.device("cpu")
IMAGE_IDS = np.arange(4)
ADAMW_CLASSES = {"fp32": FusedAdamW, "bf16": Bf16AdamW}


def test_fused_adamw_matches_torch_with_clipping():
    torch.manual_seed(0)
    layer = torch.nn.Linear(5, 3)
    reference_layer = copy.deepcopy(layer)
    optimizer = Optimizer(FlatParameters(layer, CPU, torch.float32), max_grad_norm=1.0, is_distributed=False)
    reference = torch.optim.AdamW(reference_layer.parameters(), lr=0.01, betas=(0.9, 0.99), weight_decay=0.1)
    for scale in (0.1, 10, 0.3, 30):
        x = torch.randn(4, 5) * scale
        optimizer.backward(layer(x).square().sum(), 4)
        optimizer.step(0.01, 0.1)
        reference.zero_grad()
        (reference_layer(x).square().sum() / 4).backward()
        torch.nn.utils.clip_grad_norm_(reference_layer.parameters(), 1.0)
        reference.step()
    torch.testing.assert_close(layer.state_dict(), reference_layer.state_dict())


def make_bf16_optimizer(input_dim):
    torch.manual_seed(0)
    parameters = FlatParameters(torch.nn.Linear(input_dim, 3), CPU, torch.bfloat16)
    optimizer = Optimizer(parameters, max_grad_norm=50.0, is_distributed=False)
    assert isinstance(optimizer.adamw, Bf16AdamW)
    return parameters, optimizer


def test_bf16_adamw_splits_master_weights_losslessly():
    parameters, optimizer = make_bf16_optimizer(5000)
    master = torch.randn(len(parameters.flat)) * 10.0 ** torch.randint(-20, 20, (len(parameters.flat),))
    master[:4] = torch.tensor([0.0, -0.0, 1 + 2**-8, -1 - 2**-8])  # the last two are rounding ties
    optimizer.adamw.assign_weights(slice(None), master)
    assert torch.equal(optimizer.adamw.get_master_weights().view(torch.int32), master.view(torch.int32))
    assert torch.equal((parameters.flat - master).abs(), (master.bfloat16() - master).abs())


@pytest.mark.parametrize("learning_rate", [1e-2, 1e-6])  # steps of 1e-6 are far below bfloat16's resolution
def test_bf16_adamw_tracks_torch(learning_rate):
    parameters, optimizer = make_bf16_optimizer(1500)
    initial = parameters.split_views(optimizer.adamw.get_master_weights())
    reference_weights = {name: value.double().requires_grad_() for name, value in initial.items()}
    reference = torch.optim.AdamW(reference_weights.values(), lr=learning_rate, betas=(0.9, 0.99), weight_decay=0.1)
    for step in range(300):
        scale = 10 if step % 50 == 0 else 0.1
        gradients = {name: ((torch.randn_like(value) + 0.3) * scale).bfloat16() for name, value in initial.items()}
        optimizer.backward(sum((parameters.parameters[name] * gradients[name]).sum() for name in gradients), 2)
        _, norm, _ = optimizer.step(learning_rate, 0.1)
        for name, value in reference_weights.items():
            value.grad = gradients[name].double() / 2
        assert norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(reference_weights.values(), 50.0)), rel=1e-5)
        reference.step()
    actual = parameters.split_views(optimizer.adamw.get_master_weights())["weight"]
    expected = reference_weights["weight"].detach()
    assert (actual - expected).norm() < 0.01 * (expected - initial["weight"]).norm()
    exp_avg_sq = parameters.split_views(optimizer.adamw.exp_avg_sq)["weight"]
    ratios = exp_avg_sq / reference.state[reference_weights["weight"]]["exp_avg_sq"]
    assert ratios.mean() == pytest.approx(1, abs=0.002) and ratios.std() < 0.03


def test_fused_adamw_matches_bf16_adamw_on_first_step():
    """A GPU updates bfloat16 weights with `FusedAdamW`."""
    results = []
    for adamw_class in (FusedAdamW, Bf16AdamW):
        parameters = make_bf16_optimizer(100)[0]
        adamw, (initial, gradient) = adamw_class(parameters), torch.randn(2, len(parameters.flat))
        adamw.assign_weights(slice(None), initial)
        adamw.step([gradient], grad_scale=torch.tensor(3.0), is_skipped=torch.tensor(0.0), lr=0.1, decay=0.1)
        assert (adamw.get_master_weights() - initial).abs().min() > 0.05
        results.append((adamw.get_master_weights(), parameters.flat))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("precision", ADAMW_CLASSES)
def test_ema_averages_master_weights(make_components, scenes_corpus, precision):
    components = make_components(scenes_corpus, "scst", f"precision={precision}", "rl.average=0.75")
    learner, adamw = components.learner, components.learner.optimizers["generator"].adamw
    assert isinstance(adamw, ADAMW_CLASSES[precision])
    learner.begin_stage("rl", reset_state=True)
    expected = adamw.get_master_weights().clone()
    for step in range(3):
        rollout = components.generate_rollout(IMAGE_IDS, seed=step)
        learner.update_models(TrainingBatch(IMAGE_IDS, rollout, step), lr_multiplier=1)
        expected = 0.75 * expected + 0.25 * adamw.get_master_weights()
    assert (expected - adamw.get_master_weights()).abs().max() > 1e-4
    torch.testing.assert_close(learner.ema, expected, atol=1e-6, rtol=0)


def test_bf16_second_moment_converges_for_constant_gradient():
    """With round-to-nearest instead of stochastic rounding, it would stop 20% below its limit."""
    parameters, optimizer = make_bf16_optimizer(300)
    for _ in range(600):
        optimizer.backward(parameters.parameters["weight"].sum(), 1)
        optimizer.step(0, 0)
    exp_avg_sq = parameters.split_views(optimizer.adamw.exp_avg_sq)["weight"].float()
    assert exp_avg_sq.mean() == pytest.approx(1 - 0.99**600, abs=0.005)


@pytest.mark.parametrize("precisions", [("fp32", "bf16"), ("bf16", "fp32"), ("bf16", "bf16")], ids="-".join)
def test_load_state_preserves_master_weights_across_precisions(make_components, scenes_corpus, precisions):
    source, resumed = (make_components(scenes_corpus, "idgan", f"precision={name}").learner for name in precisions)
    source.begin_stage("mle", reset_state=True)
    source.update_models(TrainingBatch(IMAGE_IDS, None, 0), lr_multiplier=0.01)
    expected = source.get_state()
    resumed.load_state(expected, "state")
    for key, value in resumed.get_state().items():
        assert torch.equal(value, expected[key].to(value.dtype)), key
        assert value.dtype != torch.bfloat16 or key.startswith(("exp_avg/", "exp_avg_sq/"))


def test_load_weights_rejects_transposed_weight(make_components, scenes_corpus):
    learner, key = make_components(scenes_corpus, "scst").learner, "generator.language_lstm_proj.weight"
    with pytest.raises(UserError, match=f"1 misshapen, such as '{key}'"):
        learner.load_weights(learner.get_weights() | {key: learner.get_weights()[key].T}, "transposed")


@pytest.mark.parametrize("precision", ADAMW_CLASSES)
@pytest.mark.parametrize("advantage", [float("nan"), float("inf")])
def test_non_finite_update_leaves_state_unchanged(make_components, scenes_corpus, precision, advantage):
    components = make_components(scenes_corpus, "scst", f"precision={precision}")
    learner = components.learner
    learner.begin_stage("rl", reset_state=True)
    rollout = components.generate_rollout(IMAGE_IDS)
    learner.update_models(TrainingBatch(IMAGE_IDS, rollout, 0), lr_multiplier=1)
    expected = {key: value.clone() for key, value in learner.get_state().items()}
    rollout.advantages[0, 0, 0] = advantage
    assert learner.update_models(TrainingBatch(IMAGE_IDS, rollout, 1), lr_multiplier=1)["skipped_updates"] == 1
    torch.testing.assert_close(learner.get_state(), expected, atol=0, rtol=0)


def compute_first_moments(corpus_path, overrides, rollout, precision, rank, world_size):
    """Return each model's first moment after one update of each stage, on the shard `rank` of 9 images."""
    recipe, corpus = load_recipe("idgan", "tiny", [*overrides, f"precision={precision}"]), Corpus(corpus_path)
    learner = Learner(
        recipe, ModelSet.for_corpus(recipe, corpus, CPU), BatchLoader(corpus, recipe, CPU), rank, world_size
    )
    assert isinstance(learner.optimizers["generator"].adamw, ADAMW_CLASSES[precision])
    # Replaying exactly the latest batch makes the replayed captions independent of `world_size`.
    buffer, shard = learner.buffer, slice(rank, None, world_size)
    buffer.sample_batch = lambda count, _: (buffer.images[-count:], buffer.tokens[-count:].astype(np.int64))
    arrays = {key: getattr(rollout, key)[shard] for key in ("tokens", "log_probs", "advantages")}
    moments = {}
    for stage in ("mle", "warmup", "rl"):
        learner.begin_stage(stage, reset_state=True)
        shard_rollout = None if stage == "mle" else rollout.model_copy(update=arrays)
        learner.update_models(TrainingBatch(np.arange(9)[shard], shard_rollout, seed=5), lr_multiplier=0)
        for objective, _ in learner.objectives:
            moments[stage, objective.name] = learner.optimizers[objective.name].adamw.exp_avg.clone()
    return moments


def check_distributed_update(rank, directory, compute_moments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{directory}/group", rank=rank, world_size=2)
    with emulate_bfloat16():
        results = {name: (compute_moments(name, rank, 2), compute_moments(name, 0, 1)) for name in ADAMW_CLASSES}
    distributed.destroy_process_group()
    torch.testing.assert_close(*results["fp32"], atol=1e-6, rtol=1e-3)
    for precision, tolerance in [("fp32", 1e-4), ("bf16", 0.03)]:
        actual, expected = results[precision]
        assert len(expected) == 7
        for key, moment in expected.items():
            assert (actual[key].float() - moment).norm() < tolerance * moment.float().norm(), (precision, key)


def test_two_learners_match_one_learner_on_concatenated_batch(make_components, ragged_corpus, quick_settings, tmp_path):
    overrides = [*quick_settings, "max_length=10", "generator.dropout=0", "judges.dropout=0"]
    rollout = make_components(ragged_corpus, "idgan", *overrides).generate_rollout(np.arange(9))
    compute_moments = partial(compute_first_moments, ragged_corpus.path, overrides, rollout)
    multiprocessing.spawn(check_distributed_update, (tmp_path, compute_moments), nprocs=2)
