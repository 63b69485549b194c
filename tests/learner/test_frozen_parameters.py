"""A generator with frozen `Linear` layers: one that is called once, and one that is packed for every time step."""

import numpy as np
import pytest
import torch

from duelcap import Captioner
from duelcap.learner.objectives import TrainingBatch
from duelcap.models.updown import UpDown
from duelcap.storage.saved_model import SavedModel

FROZEN_GENERATOR = f"generator.kind={__name__}:PartlyFrozenUpDown"
FROZEN_KEYS = {
    f"{layer}.{parameter}" for layer in ("context_proj", "language_lstm_proj") for parameter in ("weight", "bias")
}


class PartlyFrozenUpDown(UpDown):
    """The gradient of `pooled_proj` passes through both frozen layers."""

    def __init__(self, settings, feature_dim, vocabulary):
        super().__init__(settings, feature_dim, vocabulary)
        self.context_proj.requires_grad_(False)
        self.language_lstm_proj.requires_grad_(False)


@pytest.mark.parametrize("stage", ["mle", "rl"])
def test_frozen_linear_propagates_gradients_to_earlier_layers(make_components, ragged_corpus, stage):
    def compute_first_moments(*overrides):
        components = make_components(ragged_corpus, "scst", "gradient_clip=1e9", *overrides)
        image_ids, optimizer = np.arange(8), components.learner.optimizers["generator"]
        components.learner.begin_stage(stage, reset_state=True)
        components.learner.update_models(TrainingBatch(image_ids, components.generate_rollout(image_ids), 0), 0)
        return optimizer.parameters.split_views(optimizer.adamw.exp_avg)

    actual, unfrozen = compute_first_moments(FROZEN_GENERATOR), compute_first_moments()
    assert all(moment.any() for moment in actual.values())
    expected = {key: moment for key, moment in unfrozen.items() if key not in FROZEN_KEYS}
    torch.testing.assert_close(actual, expected, atol=1e-9, rtol=1e-5)


@pytest.mark.usefixtures("bfloat16_emulation")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_frozen_weights_are_stored_unchanged(tmp_path, make_components, train_run, ragged_corpus, precision):
    overrides = FROZEN_GENERATOR, f"precision={precision}", "rl.average=0.5"
    initial = make_components(ragged_corpus, "scst", *overrides).generator
    train_run(tmp_path / "run", "scst", ragged_corpus, *overrides)
    run = train_run(tmp_path / "run", "scst", ragged_corpus, *overrides, "rl.epochs=3")  # resumes from the checkpoint
    Captioner.load(run.path, "last").export(tmp_path / "export")
    for path in (run.get_model_path("last"), tmp_path / "export"):
        tensors = SavedModel(path).tensors
        unchanged = {key for key, value in initial.named_parameters() if tensors[f"generator.{key}"].eq(value).all()}
        assert unchanged == FROZEN_KEYS
