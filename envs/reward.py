"""A weighted sum of named reward terms."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from ..configs.components import import_component, validate_arguments
from ..corpus.caption_batch import Captions
from ..errors import UserError
from ..models.reward_models import RewardModel
from ..models.token_bridge import TokenBridge

Term = Callable[[Captions], ArrayLike]


def is_reward_model(component: Any) -> bool:
    return isinstance(component, type) and issubclass(component, RewardModel)


def build_term(name: str, arguments: Mapping[str, Any]) -> Term:
    """Bind `arguments` to a function, or construct a class with them."""
    component = import_component(name, "reward term")
    if is_reward_model(component):
        raise UserError(f"The reward term {name!r} is a reward model, which only a training run has.")
    if isinstance(component, type):
        return component(**validate_arguments(name, component, 0, arguments))
    return partial(component, **validate_arguments(name, component, 1, arguments))


@torch.no_grad()
def _apply_reward_model(model: RewardModel, captions: Captions) -> ArrayLike:
    rewards = model.eval().compute_reward(captions)
    return rewards.float().cpu().numpy() if isinstance(rewards, torch.Tensor) else rewards


class Reward:
    def __init__(
        self, bridge: TokenBridge, weights: Mapping[str, float], arguments: Mapping[str, Mapping[str, Any]],
        reward_models: Mapping[str, RewardModel],
    ) -> None:  # fmt: skip
        self.bridge, self.weights, self.reward_models = bridge, weights, reward_models
        self.terms = {
            name: partial(_apply_reward_model, reward_models[name])
            if name in reward_models
            else build_term(name, arguments.get(name, {}))
            for name in weights
        }

    def __call__(self, images: np.ndarray, tokens: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Corpus indices [N] and policy ids [N, T] -> the total and each unweighted term, all [N].

        Each distinct caption is scored once. A diverged reward model raises `FloatingPointError`.
        """
        keys = np.column_stack([images, tokens]).astype(np.int32, order="C")
        rows = keys.view(f"V{keys.strides[0]}")[:, 0]  # compared as bytes, which is far faster than `axis=0`
        _, unique_rows, inverse = np.unique(rows, return_index=True, return_inverse=True)
        images, tokens, bridge = images[unique_rows], tokens[unique_rows], self.bridge
        texts = None if bridge.is_identity else tuple(map(bridge.tokenizer.decode, tokens.tolist()))
        scoring_ids, total, values = bridge.convert_to_scoring_ids(tokens), np.zeros(len(inverse), np.float32), {}
        for name, weight in self.weights.items():
            # Each term gets its own arrays, so one that modifies them cannot change another's values.
            values[name] = self._call_term(name, Captions(bridge.corpus, images.copy(), scoring_ids.copy(), texts))[
                inverse
            ]
            total += weight * values[name]
        return total, values

    def _call_term(self, name: str, captions: Captions) -> np.ndarray:
        """Return the term's values as float32 [N]. A failure is a `UserError` that names the term."""
        try:
            result = self.terms[name](captions)
        except (Exception, SystemExit) as error:
            raise UserError(f"The reward term {name!r} raised {type(error).__name__}: {error}") from error
        requirement = f"The reward term {name!r} must return one finite number for each caption, but returned"
        try:
            if np.asarray(result).dtype.kind in "SUc":  # NumPy would parse strings and discard imaginary parts
                raise TypeError("the values are not real numbers")
            with np.errstate(over="ignore"):
                values = np.asarray(result, np.float32)
        except Exception as error:
            raise UserError(f"{requirement} a {type(result).__name__} that is not numeric ({error}).") from error
        if values.shape != captions.images.shape:
            raise UserError(
                f"{requirement} a {type(result).__name__} of shape {values.shape}, not {captions.images.shape}."
            )
        if len(invalid_indices := np.flatnonzero(~np.isfinite(values))):
            if name in self.reward_models:
                raise FloatingPointError(f"The {name} produced non-finite rewards.")
            raise UserError(f"{requirement} {values[invalid_indices[0]]} for {captions.texts()[invalid_indices[0]]!r}.")
        return values
