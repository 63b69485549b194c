"""Only healthy states are stored, and an error loses no completed update."""

import shlex

import pytest
import torch

from duelcap import Captioner, UserError
from duelcap.formats import CHECKPOINT_FORMAT
from duelcap.learner.optimizer import Optimizer
from duelcap.storage.checkpoints import load_tensors
from duelcap.storage.run import Run

FAILING_TERM = """
call_count, failing_call = 0, None

def compute_reward(captions):
    global call_count
    if captions.images[0] in captions.corpus.splits["train"]:
        call_count += 1
        if call_count == failing_call:
            raise OSError("the scoring service is down")
    return [0.1 * len(text) for text in captions.texts()]
"""


@pytest.mark.parametrize("key", ["mle.rate", "warmup.rate", "rl.rate", "judges.rate"])
def test_diverged_run_finishes_with_suggested_override(tmp_path, ragged_corpus, train_run, key):
    overrides = [f"{key}=1e6", "checkpoint_seconds=0"]
    with pytest.raises(UserError, match=rf"diverged.*{key}=1e\+06") as failure:
        train_run(tmp_path, "idgan", ragged_corpus, *overrides)
    state = load_tensors(Run(tmp_path).checkpoint_path, CHECKPOINT_FORMAT)[0]
    assert max(float(value.abs().max()) for name, value in state.items() if name.endswith("weight")) < 5
    _, run_path, _, suggested_override = shlex.split(str(failure.value).rpartition(": ")[2])
    assert (
        run_path == str(tmp_path)
        and train_run(tmp_path, "idgan", ragged_corpus, *overrides, suggested_override).is_finished
    )


def test_reward_collapse_fails_run(tmp_path, scenes_corpus, train_run):
    with pytest.raises(UserError, match=r"diverged.*rl\.rate=1: the samples' CIDEr-D fell"):
        train_run(tmp_path, "scst", scenes_corpus, "mle.epochs=10", "mle.validate_every=10", "rl.rate=1", "rl.epochs=4")
    assert Run(tmp_path).step == Run(tmp_path).stages[0].end


@pytest.mark.parametrize(("finite_interval", "should_fail"), [(13, True), (1.2, False)])
def test_run_fails_when_most_updates_are_skipped(
    tmp_path, ragged_corpus, train_run, monkeypatch, finite_interval, should_fail
):
    backward, calls = Optimizer.backward, iter(range(1000))

    def inject_nan_loss(self, total, count):
        backward(self, total * (1 if next(calls) % finite_interval < 1 else torch.nan), count)

    monkeypatch.setattr(Optimizer, "backward", inject_nan_loss)
    overrides = ["mle.epochs=20", "mle.validate_every=20", "rl.epochs=0"]
    if should_fail:
        with pytest.raises(UserError, match=r"not finite in 1[0-9] of the last"):
            train_run(tmp_path, "scst", ragged_corpus, *overrides)
    else:
        assert train_run(tmp_path, "scst", ragged_corpus, *overrides).is_finished


def test_reward_term_error_checkpoints_completed_updates(tmp_path, ragged_corpus, train_run, write_reward_module):
    term = write_reward_module(FAILING_TERM.replace("0, None", "0, 4"))
    overrides = [f"reward.{term}=1", "rl.epochs=3", "rl.validate_every=3"]
    with pytest.raises(UserError, match="scoring service is down"):
        train_run(tmp_path / "interrupted", "scst", ragged_corpus, *overrides)
    run = Run(tmp_path / "interrupted")
    assert run.step == run.stages[-1].start + 3
    states = [
        load_tensors(train_run(tmp_path / name, "scst", ragged_corpus, *overrides).checkpoint_path, CHECKPOINT_FORMAT)[
            0
        ]
        for name in ("interrupted", "uninterrupted")
    ]
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_partial_update_is_not_checkpointed(tmp_path, ragged_corpus, train_run, monkeypatch):
    step, calls = Optimizer.step, iter(range(1000))

    def raise_in_second_rl_update(self, *arguments):
        if next(calls) == 4 + 2 * 2 + 4 + 1:  # optimizer steps: mle, warm-up, one RL update, one generator step
            raise MemoryError
        return step(self, *arguments)

    monkeypatch.setattr(Optimizer, "step", raise_in_second_rl_update)
    with pytest.raises(MemoryError):
        train_run(tmp_path, "idgan", ragged_corpus)
    assert Run(tmp_path).step == Run(tmp_path).stages[-1].start


def test_constant_zero_reward_fails_run(tmp_path, ragged_corpus, train_run, write_reward_module):
    term = write_reward_module("def compute_reward(captions):\n    return [0] * len(captions.images)")
    overrides = [f"reward={{cider: 0, '{term}': 1}}", "rl.epochs=30", "rl.validate_every=30"]
    with pytest.raises(UserError, match="Every reward was 0"):
        train_run(tmp_path / "run", "scst", ragged_corpus, *overrides)


def test_missing_checkpoint_error_suggests_valid_overrides(tmp_path, ragged_corpus, train_run, copy_trained_run):
    run = copy_trained_run(tmp_path / "first", "scst", ragged_corpus)
    run.checkpoint_path.unlink()
    weights = run.get_model_path("last").read_bytes()
    with pytest.raises(UserError, match=r"checkpoint\.safetensors is missing") as failure:
        train_run(run.path, "scst", ragged_corpus)
    suggested_overrides = [part.strip() for part in str(failure.value).split("--set")[1:]]
    continued = train_run(tmp_path / "second", "scst", ragged_corpus, *suggested_overrides)
    assert run.get_model_path("last").read_bytes() == weights
    features = ragged_corpus.load_features(range(8), "regions")
    expected = Captioner.load(run.path, "last").caption_features(features)
    assert Captioner.load(continued.path, "mle").caption_features(features) == expected


def test_run_resumes_after_interrupt_at_first_validation(tmp_path, ragged_corpus, train_run):
    def interrupt_after_validation():
        if (tmp_path / "models" / "best.safetensors").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_run(tmp_path, "scst", ragged_corpus, "mle.validate_every=1", should_stop=interrupt_after_validation)
    assert Run(tmp_path).step > 0 and train_run(tmp_path, "scst", ragged_corpus).is_finished
