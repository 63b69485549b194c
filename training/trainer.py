"""The one training loop: every stage of every recipe, on one learner of one or several."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import distributed

from ..allocator import configure_allocator
from ..configs.schedule import Stage, select_balanced_shard
from ..contention import get_spin_throttle
from ..corpus.vocabulary import PAD
from ..errors import UserError
from ..formats import CHECKPOINT_FORMAT, MODEL_FORMAT
from ..hardware import get_default_device
from ..learner.learner import Learner
from ..learner.objectives import TrainingBatch
from ..models.batch import BatchLoader
from ..models.model_set import ModelSet
from ..monitor.log import MetricsLog
from ..replay.messages import Rollout, RolloutRequest
from ..storage.checkpoints import hash_tensors, load_tensors, save_tensors
from ..storage.run import Run
from ..storage.saved_model import build_model_metadata
from .dispatcher import Dispatcher
from .health import DivergenceError, HealthMonitor
from .metrics_accumulator import MetricsAccumulator
from .transport import Transport
from .weight_sync import WeightSynchronizer

LOAD_POLL_SECONDS = 0.01


class Trainer:
    def __init__(self, run: Run, transport: Transport, attempt: int, rank: int = 0, world_size: int = 1) -> None:
        configure_allocator()
        self.run, self.recipe, self.corpus = run, run.recipe, run.open_corpus()
        self.attempt, self.rank, self.world_size = attempt, rank, world_size
        if (min_batch_size := run.stages[0].image_count // run.stages[0].steps_per_epoch) < world_size:
            raise UserError(
                f"learners={world_size} exceeds the smallest batch, which has {min_batch_size} images. "
                "Increase batch_size or decrease learners."
            )
        self.models = ModelSet.for_corpus(self.recipe, self.corpus, get_default_device())
        self.loader = BatchLoader(self.corpus, self.recipe, self.models.device)
        self.learner = Learner(self.recipe, self.models, self.loader, rank, world_size)
        self.dispatcher, store = Dispatcher(transport, rank, self._is_valid_rollout), transport.weight_store
        self.synchronizer = WeightSynchronizer(store, self.models, self.recipe) if store else None
        self.log, self.metadata = MetricsLog(run.path), build_model_metadata(self.recipe, self.corpus)
        self.step, self.checkpoint_step, self.reward_baseline = 0, -1, list[list[float]]()
        if run.checkpoint_path.exists():
            self._load_checkpoint(run.checkpoint_path)
        elif self.recipe.start_from:
            path = run.get_model_path("start")
            self.learner.load_weights(load_tensors(path, MODEL_FORMAT)[0], path)

    def _load_checkpoint(self, path: Path) -> None:
        tensors, header = load_tensors(path, CHECKPOINT_FORMAT)
        self.learner.load_state(tensors, path)
        self.step = self.checkpoint_step = header["step"]
        self.reward_baseline = header.get("reward_baseline", [])
        try:
            HealthMonitor(self.run, self.models, header["stage"], []).check_state(self.step)
        except DivergenceError as error:  # format 1 stored diverged states too
            raise UserError(
                f"{path} holds diverged weights. Continue from the best weights with another --run, "
                f"a lower learning rate and --set start_from={self.run.path}"
            ) from error

    def train(
        self,
        should_stop: Callable[[], bool],
        set_thread_count: Callable[[bool], None] | None = None,
        on_snapshot: Callable[[], None] = lambda: None,
    ) -> bool:
        """Return True when every stage is complete, and False when stopped with a checkpoint.

        On a CPU, `set_thread_count` is told whether other workers are busy, before an update and in its backward pass.
        """
        self.on_snapshot, self.next_poll_time = on_snapshot, 0.0
        self.set_thread_count = set_thread_count if self.models.device.type == "cpu" else None
        for parameters in self.models.parameters.values() if self.set_thread_count else ():
            for parameter in parameters.parameters.values():
                parameter.register_hook(lambda _: self._update_thread_count())
        if self.step == 0 and not self.recipe.mle.epochs:
            self._save_snapshot("mle", is_stage_end=True)  # the weights that RL starts from are always validated
            on_snapshot()
        for stage in self.run.stages:
            if self.step < stage.end:
                self.learner.begin_stage(stage.name, reset_state=self.step == stage.start)
                self.health = HealthMonitor(self.run, self.models, stage.name, self.reward_baseline)
                try:
                    if not self._train_stage(stage, should_stop):
                        return False
                except BaseException as error:
                    self._save_after_error(stage, error)
                    raise
        return True

    def _save_after_error(self, stage: Stage, error: BaseException) -> None:
        """Checkpoint the updates since the last checkpoint, unless `error` left the state diverged or half updated."""
        is_usable = not (isinstance(error, DivergenceError | KeyboardInterrupt) or self.learner.has_uncommitted_step)
        if is_usable and self.step > max(self.checkpoint_step, 0):
            with suppress(UserError, RuntimeError):  # a full disk or a lost GPU must not mask `error`
                self._save_checkpoint(stage)

    def _train_stage(self, stage: Stage, should_stop: Callable[[], bool]) -> bool:
        def should_stop_waiting() -> bool:
            if self.synchronizer:
                self.synchronizer.is_publishing()  # raises if the publication failed
            return should_stop()

        uses_rollouts, accumulator, checkpoint_time = stage.name != "mle", MetricsAccumulator(), time.monotonic()
        self.issued_step, self.published_step, self.first_published_step = self.step - 1, -1, self.step
        while self.step < stage.end:
            rollout = None
            if uses_rollouts:
                self._issue_requests(stage)
                start_time = time.monotonic()
                rollout = self.dispatcher.wait_for_rollout(self.step, should_stop_waiting)
                accumulator.wait_seconds += time.monotonic() - start_time
            should_validate = stage.should_validate(self.step)
            # A checkpoint precedes the first snapshot, so a run that has models but no checkpoint has lost it.
            is_due = time.monotonic() - checkpoint_time >= self.recipe.checkpoint_seconds
            is_due |= should_validate and self.checkpoint_step < 0
            is_stopping, is_due = self._all_reduce_flags(should_stop() or (uses_rollouts and rollout is None), is_due)
            if is_stopping or is_due:
                self._save_checkpoint(stage)
                checkpoint_time = time.monotonic()
            if is_stopping:
                self._log_metrics(stage, accumulator)
                return False
            self._run_update(stage, rollout, accumulator)
            if self.step == stage.end:
                self.learner.end_stage()
            if should_validate or accumulator.update_count == self.recipe.log_every:
                self._log_metrics(stage, accumulator)
                self._check_health(stage)
                accumulator = MetricsAccumulator()
            if should_validate:
                self._save_snapshot(stage.name, is_stage_end=self.step == stage.end)
            self.learner.has_uncommitted_step = False
            if should_validate:
                self.on_snapshot()
        self._save_checkpoint(stage)
        return True

    def _select_images(self, stage: Stage, step: int) -> np.ndarray:
        ids = self.corpus.splits["train"][stage.get_batch(step)]
        if self.world_size == 1:
            return ids
        # All learners wait for the slowest, so their token counts are balanced.
        token_counts = (self.corpus.load_references(ids, self.recipe.max_length, self.recipe.references) != PAD).sum(
            (1, 2)
        )
        return ids[select_balanced_shard(token_counts, self.rank, self.world_size)]

    def _issue_requests(self, stage: Stage) -> None:
        """Publish weights, and issue requests only as far ahead as those weights are valid: the back-pressure."""
        max_lag, is_rl = self.recipe.rl.max_lag if self.synchronizer else 0, stage.name == "rl"
        # In warm-up the generator is constant. In RL, half of `max_lag` is spent on publishing less often, and the
        # other half while the previous publication is in progress.
        publish_interval = max_lag if self.synchronizer and self.synchronizer.is_publishing() else max_lag // 2
        if self.published_step < 0 or (is_rl and self.step - self.published_step >= publish_interval):
            self.published_step = self.step
            if self.synchronizer and self.rank == 0:
                self.synchronizer.publish_weights((self.attempt, self.step))
        while self.issued_step + 1 < min(stage.end, (self.published_step if is_rl else self.step) + max_lag + 1):
            step = self.issued_step = self.issued_step + 1
            request = RolloutRequest(
                id=(self.attempt, step, self.rank),
                images=self._select_images(stage, step),
                seed=stage.derive_seed(step, self.rank),
                min_policy_version=max(self.first_published_step, step - max_lag) if is_rl else self.published_step,
                compute_rewards=is_rl,
            )
            self.dispatcher.issue_request(request)

    def _update_thread_count(self) -> None:
        if self.set_thread_count and time.monotonic() > self.next_poll_time:
            self.set_thread_count(self.dispatcher.has_outstanding_requests() or bool(self.run.list_snapshots()))
            self.next_poll_time = time.monotonic() + LOAD_POLL_SECONDS

    def _is_valid_rollout(self, request: RolloutRequest, rollout: Rollout) -> bool:
        tokens, shape = rollout.tokens, (len(request.images), self.recipe.rl.samples, self.recipe.max_length)
        return tokens.shape == shape and 0 <= tokens.min() <= tokens.max() < len(self.models.generator.tokenizer)

    def _all_reduce_flags(self, *flags: bool) -> list[bool]:
        """Return the logical OR of each flag over all learners."""
        counts = torch.tensor(flags, dtype=torch.int32)
        if self.world_size > 1:
            distributed.all_reduce(counts)
        return counts.bool().tolist()

    def _run_update(self, stage: Stage, rollout: Rollout | None, accumulator: MetricsAccumulator) -> None:
        step, ids = self.step, self._select_images(stage, self.step)
        self._update_thread_count()
        get_spin_throttle().update_policy()
        batch = TrainingBatch(ids, rollout, stage.derive_seed(step))
        metrics = self.learner.update_models(batch, stage.compute_lr_multiplier(step))
        self.step += 1
        self.health.record_update(metrics["skipped_updates"], rollout.metrics if rollout else {})
        accumulator.add_update(len(stage.get_batch(step)), metrics)
        lag = step - rollout.policy_version if rollout and stage.name == "rl" else None
        if rollout:
            accumulator.add_rollout(rollout, lag, self.world_size)
        if self.recipe.audit:
            entry = {"attempt": self.attempt, "step": step, "stage": stage.name, "epoch": stage.get_epoch(step)}
            entry |= {"ticket": rollout and rollout.request_id, "lag": lag or 0, "images": ids.tolist()}
            with (self.run.path / f"audit-{self.rank}.jsonl").open("a") as file:
                file.write(json.dumps(entry) + "\n")

    def _log_metrics(self, stage: Stage, accumulator: MetricsAccumulator) -> None:
        if accumulator.update_count and self.rank == 0:
            step = self.step - stage.start
            row = {"stage_step": step, "stage_steps": stage.end - stage.start, "epoch": step / stage.steps_per_epoch}
            self.log.append_row(stage.name, self.step, row | accumulator.build_row() | self.dispatcher.event_counts)
            self.dispatcher.event_counts.clear()

    def _check_health(self, stage: Stage) -> None:
        if self.rank == 0:  # the learner that stores the state
            self.health.check_state(self.step, is_stage_end=self.step == stage.end)

    def _save_model(self, path: Path, stage: str) -> None:
        if self.rank == 0:
            tensors = self.learner.get_weights()
            header = self.metadata | {"stage": stage, "step": self.step, "weights_hash": hash_tensors(tensors)}
            save_tensors(path, tensors, header, MODEL_FORMAT)

    def _save_snapshot(self, stage: str, is_stage_end: bool) -> None:
        if stage == "mle" and is_stage_end:
            self._save_model(self.run.get_model_path("mle"), stage)
        self._save_model(self.run.snapshot_directory / f"{self.step:010}.safetensors", stage)

    def _save_checkpoint(self, stage: Stage) -> None:
        self._check_health(stage)
        # Wherever the process is killed, `last` exists only beside a checkpoint, and a finished run's is current.
        is_first = self.checkpoint_step < 0
        if not is_first:
            self._save_model(self.run.get_model_path("last"), stage.name)
        if self.rank == 0:
            header = {"stage": stage.name, "step": self.step, "reward_baseline": self.reward_baseline}
            save_tensors(self.run.checkpoint_path, self.learner.get_state(), header, CHECKPOINT_FORMAT)
        self.checkpoint_step = self.step
        if is_first:
            self._save_model(self.run.get_model_path("last"), stage.name)
