"""Timing each phase of training with a run's own model and data."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import count, cycle
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ..actors.actor import Actor
from ..allocator import configure_allocator
from ..configs.schema import Recipe
from ..corpus.store import Corpus
from ..hardware import get_default_device
from ..inference.generation import generate_corpus_tokens, select_batch_size
from ..learner.learner import Learner
from ..learner.objectives import TrainingBatch
from ..models.batch import BatchLoader
from ..models.model_set import ModelSet
from ..replay.messages import Rollout, RolloutRequest
from .weight_sync import WeightSynchronizer

WARMUP_CALL_COUNT = 3  # which compile kernels and capture graphs
BEAM_WIDTH = 3


class Profiler:
    """Each `run_*` method processes one random batch. The learning rate is 0, so caption lengths are stationary."""

    def __init__(self, recipe: Recipe, corpus: Corpus, weights: Mapping[str, Tensor], batch_size: int) -> None:
        configure_allocator()
        self.recipe, self.corpus, self.batch_size = recipe, corpus, batch_size
        self.models = ModelSet.for_corpus(recipe, corpus, get_default_device())
        self.loader = BatchLoader(corpus, recipe, self.models.device)
        self.learner, self.actor = Learner(recipe, self.models, self.loader), Actor(recipe, self.models, self.loader)
        if weights:
            self.learner.load_weights(weights, "the model to time")
        self.rng, self.seeds = np.random.default_rng(0), count()
        self.beam_batch_size = select_batch_size(self.models.device, BEAM_WIDTH)

    def sample_images(self, image_count: int) -> np.ndarray:
        training_ids = self.corpus.splits["train"]
        return self.rng.choice(training_ids, image_count, replace=image_count > len(training_ids))

    def update_models(self, stage: str, ids: np.ndarray, rollout: Rollout | None) -> None:
        if self.learner.stage != stage:
            self.learner.begin_stage(stage, reset_state=True)
        self.learner.update_models(TrainingBatch(ids, rollout, next(self.seeds)), lr_multiplier=0)

    def run_mle(self) -> None:
        self.update_models("mle", self.sample_images(self.batch_size), None)

    def run_rollout(self) -> tuple[np.ndarray, Rollout]:
        ids, seed = self.sample_images(self.batch_size), next(self.seeds)
        request = RolloutRequest(id=(0, 0, 0), images=ids, seed=seed, min_policy_version=0, compute_rewards=True)
        return ids, self.actor.generate_rollout(request, 0)

    def run_rl(self) -> None:
        self.update_models("rl", *self.run_rollout())

    def run_beam_search(self) -> None:
        generate_corpus_tokens(self.models, self.loader, self.sample_images(self.beam_batch_size), BEAM_WIDTH)


def measure_seconds(function: Callable[[], object], min_seconds: float) -> float:
    """Return the median duration of a call, over at least five timings and `min_seconds`."""
    # On a GPU the host prepares the next call during this one, so calls are timed in groups.
    call_count, durations = 4 if torch.cuda.is_available() else 1, list[float]()
    while len(durations) < WARMUP_CALL_COUNT + 5 or sum(durations[WARMUP_CALL_COUNT:]) < min_seconds:
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[WARMUP_CALL_COUNT:]) / call_count


def measure_phases(profiler: Profiler, min_seconds: float) -> dict[str, float | int | str]:
    device, phases = (
        profiler.models.device,
        (profiler.run_mle, profiler.run_rl, profiler.run_rollout, profiler.run_beam_search),
    )
    mle, rl, rollout, beam = (measure_seconds(phase, min_seconds) for phase in phases)
    batches = [profiler.run_rollout() for _ in range(4)]
    batch_cycle, to_scoring_ids = cycle(batches), profiler.learner.bridge.convert_to_scoring_ids
    update = measure_seconds(lambda: profiler.update_models("rl", *next(batch_cycle)), min_seconds)
    captions = [
        (ids.repeat(part.tokens.shape[1]), to_scoring_ids(np.concatenate(part.tokens))) for ids, part in batches
    ]
    cider = measure_seconds(lambda: [profiler.corpus.cider.score(*batch) for batch in captions], min_seconds / 10)
    codec = measure_seconds(lambda: Rollout.from_bytes(batches[0][1].to_bytes()), min_seconds / 100)
    synchronizer = WeightSynchronizer(cast(Any, None), profiler.models, profiler.recipe)
    broadcast = measure_seconds(lambda: synchronizer.load_arrays(synchronizer.snapshot_weights()()), 0)
    return {
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{torch.get_num_threads()} CPU threads",
        "precision": str(profiler.models.dtype).removeprefix("torch."),
        "batch_size": profiler.batch_size,
        "mle_images_per_second": profiler.batch_size / mle,
        "rl_images_per_second": profiler.batch_size / rl,
        "beam_images_per_second": profiler.beam_batch_size / beam,
        "cider_captions_per_second": len(captions) * len(captions[0][0]) / cider,
        "caption_length": statistics.mean(part.metrics["length"] for _, part in batches),
        "rollout_seconds": rollout,
        "update_seconds": update,
        "broadcast_seconds": broadcast,
        "codec_seconds": codec,
        # An actor needs a rollout and at most one weight fetch per request; a learner needs one rollout per update.
        "actors_per_learner": math.ceil((rollout + broadcast + codec) / update),
    }
