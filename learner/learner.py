"""One update of every objective of a stage. Pre-training is the same step with other objectives."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..configs.components import import_component
from ..configs.schema import Recipe
from ..models.batch import BatchLoader, ImageBatch
from ..models.model_set import ModelSet
from ..models.token_bridge import TokenBridge
from ..ops.cuda_graphs import CudaGraphRunner
from ..ops.device import move_to_device
from ..replay.buffer import ReplayBuffer
from ..storage.checkpoints import check_tensors, select_modules
from .objectives import LikelihoodObjective, Loss, Objective, PolicyGradientObjective, TrainingBatch
from .optimizer import Optimizer

GENERATOR_OBJECTIVES = {"mle": LikelihoodObjective, "rl": PolicyGradientObjective}


class Learner:
    def __init__(
        self, recipe: Recipe, models: ModelSet, loader: BatchLoader, rank: int = 0, world_size: int = 1
    ) -> None:
        self.recipe, self.models, self.loader, self.rank = recipe, models, loader, rank
        self.optimizers = {
            name: Optimizer(parameters, recipe.gradient_clip, world_size > 1)
            for name, parameters in models.parameters.items()
        }
        fake_count = recipe.rl.samples + recipe.judges.picks * recipe.selector
        self.buffer = ReplayBuffer(recipe.judges.replay, fake_count, recipe.max_length)
        self.bridge = TokenBridge(models.generator.tokenizer, loader.corpus)
        self.ema = self._get_master_weights("generator").clone() if recipe.rl.average else torch.empty(0)
        self.stage = ""
        self.has_uncommitted_step = False  # set by an optimizer step; the caller clears it once the update is counted
        self.objectives: list[tuple[Objective, CudaGraphRunner]] = []

    def begin_stage(self, stage: str, reset_state: bool) -> None:
        """`reset_state` is false when resuming from a checkpoint within `stage`."""
        self.stage, self.objectives = stage, []
        declared = {name: model.objectives for name, model in self.models.reward_models.items()}
        for name, objectives in ({"generator": GENERATOR_OBJECTIVES} | declared).items():
            if stage in objectives:
                cls: Any = objectives[stage]
                cls = import_component(cls, "objective") if isinstance(cls, str) else cls
                objective = cls(name, self.recipe, self.models, self.loader, self.buffer)
                backward = partial(self._compute_gradients, objective)
                runner = CudaGraphRunner(backward, self.models.device, objective.model.supports_cuda_graphs)
                self.objectives.append((objective, runner))
                if reset_state:
                    self.optimizers[name].reset_state()
        if reset_state and self.recipe.rl.average:
            self.ema.copy_(self._get_master_weights("generator"))

    def end_stage(self) -> None:
        for name, model in self.models.reward_models.items():
            if self.stage == "warmup" and model.initialized_from:
                self._assign_weights(
                    self.models.get_state(name, self._get_master_weights(model.initialized_from)), [name]
                )

    def _compute_gradients(self, objective: Objective, *inputs: Any) -> Loss:
        loss = objective.compute_loss(*inputs)
        self.optimizers[objective.name].backward(loss.total, loss.size)
        return loss._replace(total=loss.total.detach())

    def update_models(self, batch: TrainingBatch, lr_multiplier: float) -> dict[str, Tensor]:
        """Return the update's metrics, which stay on the device until they are read."""
        torch.manual_seed(batch.seed + self.rank)
        metrics: dict[str, Tensor] = {}
        step = partial(self._step_objective, batch, np.random.default_rng(batch.seed), lr_multiplier, metrics)
        selections = [step(objective, runner) for objective, runner in self.objectives if not objective.uses_replay]
        if batch.rollout and self.models.reward_models:
            parts = [self.bridge.convert_to_scoring_ids(batch.rollout.tokens)]
            fakes = np.concatenate(parts + [tokens.cpu().numpy() for tokens in selections if tokens is not None], 1)
            padding = self.buffer.tokens.shape[1] - fakes.shape[1]  # the selector does not run in warm-up
            self.buffer.append(batch.images, np.pad(fakes, ((0, 0), (0, padding), (0, 0))))
        for objective, runner in self.objectives * self.recipe.judges.updates_per_step:
            if objective.uses_replay:
                step(objective, runner)
        if self._uses_ema:
            self.optimizers["generator"].adamw.update_ema(self.ema, 1 - self.recipe.rl.average)
        metrics.setdefault("skipped_updates", torch.zeros(()))  # a stage may have no objective
        return metrics

    def _step_objective(
        self, batch: TrainingBatch, rng: np.random.Generator, lr_multiplier: float, metrics: dict[str, Tensor],
        objective: Objective, runner: CudaGraphRunner,
    ) -> Tensor | None:  # fmt: skip
        """Take one optimizer step, add to `metrics`, and return the captions that the objective selected."""
        name, inputs = objective.name, objective.load_inputs(batch, rng.spawn(1)[0])
        loss = runner(*(x if isinstance(x, ImageBatch) else move_to_device(x, self.models.device) for x in inputs))
        settings = getattr(self.recipe, self.recipe.get_rate_group(self.stage, name))
        self.has_uncommitted_step = True
        metrics[f"loss/{name}"], metrics[f"grad_norm/{name}"], is_skipped = self.optimizers[name].step(
            settings.rate * lr_multiplier, getattr(settings, "weight_decay", 0.0)
        )
        metrics |= {key: value.detach().clone() for key, value in loss.metrics.items()}
        metrics["skipped_updates"] = is_skipped + metrics.get("skipped_updates", 0)
        return loss.selected_captions

    @property
    def _uses_ema(self) -> bool:
        return self.stage == "rl" and self.recipe.rl.average > 0

    def _get_master_weights(self, name: str) -> Tensor:
        return self.optimizers[name].adamw.get_master_weights()

    def get_weights(self) -> dict[str, Tensor]:
        """Return the weights to validate and store. Reward models are omitted until they have been trained."""
        tensors: dict[str, Tensor] = {}
        for name in self.optimizers if self.stage in ("warmup", "rl") else ["generator"]:
            is_averaged = name == "generator" and self._uses_ema
            tensors |= self.models.get_state(name, self.ema if is_averaged else self._get_master_weights(name))
        return tensors

    def _get_optimizer_state(self) -> dict[str, Tensor]:
        ema = self.models.parameters["generator"].split_views(self.ema) if self.recipe.rl.average else {}
        tensors = {f"ema/{key}": value for key, value in ema.items()}
        for name, optimizer in self.optimizers.items():
            for moment in ("exp_avg", "exp_avg_sq"):
                views = optimizer.parameters.split_views(getattr(optimizer.adamw, moment))
                tensors |= {f"{moment}/{name}.{key}": value for key, value in views.items()}
            tensors[f"steps/{name}"] = optimizer.adamw.step_count
        return tensors

    def get_state(self) -> dict[str, Tensor]:
        """Return all that later updates depend on. Randomness is a function of the step, so it has no state."""
        tensors = self._get_optimizer_state()
        tensors |= {f"replay/{key}": torch.from_numpy(getattr(self.buffer, key)) for key in ("images", "tokens")}
        for name in self.optimizers:
            tensors |= self.models.get_state(name, self._get_master_weights(name))
        return tensors

    def load_state(self, tensors: Mapping[str, Tensor], source: object) -> None:
        """Load the result of `get_state`, which was read from `source`."""
        check_tensors(_clear_replay_rows(tensors), _clear_replay_rows(self.get_state()), source)
        for key, tensor in self._get_optimizer_state().items():
            tensor.copy_(tensors[key])
        self._assign_weights(tensors, self.optimizers)
        self.buffer.images, self.buffer.tokens = (
            tensors[f"replay/{key}"].numpy().copy() for key in ("images", "tokens")
        )

    def load_weights(self, tensors: Mapping[str, Tensor], source: object) -> None:
        """Load the generator, and each reward model that `tensors`, read from `source`, has keys for."""
        names = [name for name in self.optimizers if name == "generator" or select_modules(tensors, [name])]
        check_tensors(tensors, self.models.get_states(names), source)
        self._assign_weights(tensors, names)

    def _assign_weights(self, tensors: Mapping[str, Tensor], names: Iterable[str]) -> None:
        for name in names:
            optimizer = self.optimizers[name]
            for key, tensor in optimizer.parameters.get_frozen_state().items():
                tensor.copy_(tensors[f"{name}.{key}"])
            for key, indices in optimizer.parameters.slices.items():
                optimizer.adamw.assign_weights(indices, tensors[f"{name}.{key}"].flatten())


def _clear_replay_rows(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The replay buffer's length varies, so only the shape of its rows is checked."""
    return {key: tensor[:0] if key.startswith("replay/") else tensor for key, tensor in state.items()}
