"""An actor's loop: take a request, synchronize the weights, generate the rollout and send it."""

import time

from ..actors.actor import Actor
from ..allocator import configure_allocator
from ..contention import get_spin_throttle
from ..formats import MODEL_FORMAT
from ..hardware import get_default_device
from ..models.batch import BatchLoader
from ..models.model_set import ModelSet
from ..replay.messages import MalformedMessageError, RolloutRequest
from ..storage.checkpoints import load_tensors
from ..storage.run import Run
from .health import DivergenceError, HealthMonitor
from .transport import Transport
from .weight_sync import WeightSynchronizer


def build_actor(run: Run) -> Actor:
    corpus, device = run.open_corpus(), get_default_device()
    models = ModelSet.for_corpus(run.recipe, corpus, device)
    if run.recipe.start_from:  # its buffers and frozen parameters are not broadcast
        initial_weights = load_tensors(run.get_model_path("start"), MODEL_FORMAT)[0]
        for key, tensor in models.get_state("generator").items():
            tensor.copy_(initial_weights[key])
    return Actor(run.recipe, models, BatchLoader(corpus, run.recipe, device))


class RolloutWorker:
    def __init__(self, run: Run, transport: Transport, name: str, actor: Actor | None = None) -> None:
        configure_allocator()
        self.run, self.transport, self.name, self.actor = run, transport, name, actor or build_actor(run)
        store = transport.weight_store
        self.synchronizer = WeightSynchronizer(store, self.actor.models, run.recipe) if store else None
        self.idle_since: float | None = None

    def process_request(self, timeout: float) -> bool:
        """Return whether a request arrived within `timeout` seconds and its rollout was sent."""
        if (message := self.transport.request_queue.get(timeout)) is None:
            return False
        get_spin_throttle().update_policy()
        start_time = time.monotonic()
        try:
            request = RolloutRequest.from_bytes(message)
        except MalformedMessageError:
            return False  # the learner reissues it
        attempt, step, rank = request.id
        if self.synchronizer:
            # Weights change only here, so a sample and its baseline see the same policy and reward models.
            if not self.synchronizer.wait_for_version((attempt, request.min_policy_version), start_time + timeout):
                self.transport.request_queue.put(message)
                return False
            if self.synchronizer.version > (attempt, step):
                return False  # the learners have restarted, or have trained on a duplicate of this request
            step = self.synchronizer.version[1]
        try:
            rollout = self.actor.generate_rollout(request, step)
        except FloatingPointError as error:
            stage = "rl" if request.compute_rewards else "mle"  # the last stage that trained the generator
            HealthMonitor(self.run, self.actor.models, stage, []).check_state(step)  # names the diverged model
            raise DivergenceError(self.run, stage, step, str(error).rstrip(".")) from error
        end_time, rollout.actor_name = time.monotonic(), self.name
        rollout.busy_seconds, rollout.idle_seconds = end_time - start_time, start_time - (self.idle_since or start_time)
        self.transport.rollout_queues[rank].put(rollout.to_bytes())
        self.idle_since = end_time
        return True
