"""The models of a recipe, built together on one device."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..configs.components import import_component, validate_arguments
from ..configs.schema import Recipe
from ..corpus.store import Corpus
from ..corpus.vocabulary import Vocabulary
from ..errors import UserError
from ..hardware import select_working_dtype
from ..ops.flat_parameters import FlatParameters
from ..ops.matmul_cache import MatmulCache
from .layers import FeatureNormalizer
from .protocols import CaptionPolicy
from .reward_models import RewardModel

POLICY_METHODS = "encode_images", "sample", "beam_search", "compute_log_probs"


def build_generator(recipe: Recipe, feature_dim: int, vocabulary: Vocabulary) -> Any:
    settings = recipe.generator
    cls = import_component(settings.kind, "generator")
    if not (isinstance(cls, type) and issubclass(cls, nn.Module) and all(hasattr(cls, key) for key in POLICY_METHODS)):
        raise UserError(f"The generator {settings.kind!r} must be an nn.Module class with {', '.join(POLICY_METHODS)}.")
    generator = cls(settings, feature_dim, vocabulary, **validate_arguments(settings.kind, cls, 3, settings.arguments))
    if generator.tokenizer is not vocabulary and (settings.guidance or recipe.selector):
        raise UserError(
            f"The generator {settings.kind!r} has its own tokenizer, but guidance and the selector use the corpus's "
            "word ids. Set generator.guidance=0, generator.copying=false and selector=false."
        )
    return generator


def build_reward_model(name: str, recipe: Recipe, feature_dim: int, vocab_size: int) -> RewardModel:
    cls = import_component(name, "reward model")
    arguments = validate_arguments(name, cls, 2, recipe.reward_arguments.get(name, {}), dict(recipe.judges))
    return cls(feature_dim, vocab_size, **arguments)


class ModelSet:
    def __init__(
        self, recipe: Recipe, feature_dim: int, vocabulary: Vocabulary, device: torch.device,
        reward_model_names: Iterable[str],
    ) -> None:  # fmt: skip
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(recipe.seed)
            generator = build_generator(recipe, feature_dim, vocabulary)
            self.reward_models = {
                name: build_reward_model(name, recipe, feature_dim, vocabulary.output_vocab_size)
                for name in reward_model_names
            }
        self.generator: CaptionPolicy = generator
        self.modules: dict[str, nn.Module] = {"generator": generator, **self.reward_models}
        self.device, self.dtype = device, select_working_dtype(recipe.precision, device)
        self.parameters = {name: FlatParameters(part.eval(), device, self.dtype) for name, part in self.modules.items()}
        self.matmul_cache = MatmulCache(self.parameters["generator"].flat)
        for name, module in self.modules.items():
            if any(getattr(layer, "track_running_stats", False) for layer in module.modules()):
                raise UserError(f"The {name} has running statistics, which actors would not receive. Use LayerNorm.")

    @classmethod
    def for_corpus(cls, recipe: Recipe, corpus: Corpus, device: torch.device) -> Self:
        """Build all of the recipe's models, with the feature statistics of `corpus`."""
        models = cls(recipe, corpus.feature_dim, corpus.vocabulary, device, recipe.reward_model_names)
        for layer in nn.ModuleList(models.modules.values()).modules():
            if isinstance(layer, FeatureNormalizer):
                layer.set_statistics(*corpus.load_statistics(layer.view))
        return models

    def get_state(self, name: str, flat: Tensor | None = None) -> dict[str, Tensor]:
        """Return views of a model's tensors by their stored keys. `flat` replaces its trainable parameters."""
        parameters = self.parameters[name]
        state = parameters.split_views(parameters.flat if flat is None else flat) | parameters.get_frozen_state()
        return {f"{name}.{key}": tensor for key, tensor in state.items()}

    def get_states(self, names: Iterable[str]) -> Mapping[str, Tensor]:
        return {key: tensor for name in names for key, tensor in self.get_state(name).items()}
