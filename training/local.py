"""A whole run in one process: the trainer, an actor and the validator run alternately."""

from collections.abc import Callable

from ..actors.actor import Actor
from ..replay.queues import MemoryQueue
from ..storage.run import Run
from .rollout_worker import RolloutWorker
from .trainer import Trainer
from .transport import Transport
from .validator import Validator


class _OnDemandQueue(MemoryQueue):
    """Generates a rollout whenever the learner reads one, so the policy lag is always 0."""

    worker: RolloutWorker

    def get(self, timeout: float) -> bytes | None:
        self.worker.process_request(0)
        return super().get(0)


def train_locally(run: Run, should_stop: Callable[[], bool]) -> bool:
    """Return True when the run is finished, and False when it was stopped."""
    rollout_queue = _OnDemandQueue()
    transport = Transport(MemoryQueue(), [rollout_queue], weight_store=None, count_message_losses=lambda: 0)
    trainer, validator = Trainer(run, transport, attempt=1), Validator(run)
    rollout_queue.worker = RolloutWorker(run, transport, "local", Actor(run.recipe, trainer.models, trainer.loader))

    def validate_snapshots() -> None:
        while validator.validate_next_snapshot():
            pass

    validate_snapshots()
    return trainer.train(should_stop, on_snapshot=validate_snapshots)
