"""Captioning as a batched environment on torch tensors. The dynamics are written here and nowhere else."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from ..corpus.build.synthetic import prepare_sample_corpus
from ..corpus.store import Corpus
from ..corpus.vision.image_io import open_image
from ..corpus.vocabulary import START, UNK
from ..models.layers import FeatureNormalizer
from ..models.protocols import PolicyTokenizer
from ..models.reward_models import RewardModel
from ..models.token_bridge import TokenBridge
from . import arguments
from .arguments import InvalidArgumentError
from .reward import Reward
from .tensors import NumpyCompatibleTensor, batch_tensor_space

FEATURE_LIMIT = 10.0  # standard deviations
RENDER_METADATA: dict[str, Any] = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}


class CaptionVectorEnv(VectorEnv):
    """An action is a token. Rows end together, when each has its end token or is full, and are scored in one call."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED, **RENDER_METADATA}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        corpus: Corpus | Path | str | None = None,
        reward: Mapping[str, float] | None = None,
        max_length: int = 20,
        split: str = "train",
        reward_models: Mapping[str, RewardModel] | None = None,
        render_mode: str | None = None,
        copy: bool = True,
        reward_arguments: Mapping[str, Mapping[str, Any]] | None = None,
        tokenizer: PolicyTokenizer | None = None,
    ) -> None:
        """With `copy=False`, observations share memory with the environment's state and must not be modified.

        Actions are ids of `tokenizer`, which defaults to the corpus's vocabulary.
        """
        self.num_envs = self.default_image_count = arguments.parse_count("num_envs", num_envs)
        self.max_length = arguments.parse_count("max_length", max_length)
        if render_mode not in (render_modes := [None, *RENDER_METADATA["render_modes"]]):
            raise InvalidArgumentError(f"render_mode must be one of {render_modes}, not {render_mode!r}.")
        self.render_mode, self.copy = render_mode, copy
        if corpus is None:
            self._scenes = TemporaryDirectory(prefix="duelcap-scenes-")
            corpus = prepare_sample_corpus(Path(self._scenes.name))
        self.corpus = corpus if isinstance(corpus, Corpus) else Corpus(Path(corpus))
        if not len(self.corpus.splits.get(split, ())):
            raise InvalidArgumentError(f"The corpus has no split {split!r}. It has: {', '.join(self.corpus.splits)}.")
        self.split_ids = self.corpus.splits[split]
        self.tokenizer = self.corpus.vocabulary if tokenizer is None else tokenizer
        bridge = TokenBridge(self.tokenizer, self.corpus)
        self.reward = Reward(bridge, reward or {"cider": 1.0}, reward_arguments or {}, reward_models or {})
        self.pad_id, self.end_id = self.tokenizer.pad_id, self.tokenizer.end_id
        # Padding and the start token are not words, so as actions they are replaced.
        self.start_id, self.replacement_id = (START, UNK) if bridge.is_identity else (self.pad_id, self.end_id)
        self.normalizer = FeatureNormalizer(self.corpus.feature_dim, "pooled")
        self.normalizer.set_statistics(*self.corpus.load_statistics("pooled"))
        self.vocab_size = len(self.tokenizer)
        self.single_action_space = spaces.Discrete(self.vocab_size)
        self.single_observation_space = spaces.Dict(
            image=spaces.Box(-FEATURE_LIMIT, FEATURE_LIMIT, (self.corpus.feature_dim,)),
            tokens=spaces.MultiDiscrete([self.vocab_size] * self.max_length),
            previous=spaces.Discrete(self.vocab_size),
        )
        self.images = np.empty(0, np.int64)
        self.needs_reset = np.ones(self.num_envs, bool)

    # Cached, so that a seeded space stays seeded. Lazy, because an actor changes `num_envs` often and reads neither.
    @cached_property
    def action_space(self) -> spaces.Space:  # type: ignore[override]
        return batch_tensor_space(self.single_action_space, self.num_envs)

    @cached_property
    def observation_space(self) -> spaces.Space:  # type: ignore[override]
        return batch_tensor_space(self.single_observation_space, self.num_envs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Options: `images` (corpus indices), `copies` (rows for each), `prefixes` ([rows, K], padded with PAD).

        They set `num_envs` until the next full reset. With `reset_mask` they describe only the selected rows.
        """
        super().reset(seed=seed)
        options = options or {}
        arguments.check_option_names(options, ("images", "copies", "prefixes", "reset_mask"))
        mask = arguments.parse_reset_mask(options["reset_mask"], self.num_envs) if "reset_mask" in options else None
        images, features, tokens = self._create_rows(options, None if mask is None else int(mask.sum()))
        if mask is None or mask.all():
            if len(images) != self.num_envs:
                vars(self).pop("action_space", None)
                vars(self).pop("observation_space", None)
            self.num_envs, self.images, self.features, self.tokens = len(images), images, features, tokens
            self.needs_reset, mask = np.zeros(self.num_envs, bool), np.ones(self.num_envs, bool)
        elif not len(self.images):
            raise ResetNeeded("The first reset() must reset every row, but reset_mask selects only some.")
        else:
            rows = torch.from_numpy(np.flatnonzero(mask))
            self.features = self.features.index_copy(0, rows, features)
            self.tokens = self.tokens.index_copy(0, rows, tokens)
            self.images[mask], self.needs_reset[mask] = images, False
        return self._get_observation(), {"images": self.images.copy(), "_images": mask.copy()}

    def _create_rows(self, options: Mapping[str, Any], row_count: int | None) -> tuple[np.ndarray, Tensor, Tensor]:
        """Return the images, features and tokens that `options` describe. `row_count` is that of a `reset_mask`."""
        copies = arguments.parse_count("copies", options.get("copies", 1))
        if "images" in options:
            ids = arguments.parse_images(options["images"], len(self.corpus))
        else:
            ids = self.np_random.choice(self.split_ids, row_count // copies if row_count else self.default_image_count)
        images = ids.repeat(copies)
        if row_count not in (None, len(images)):
            raise InvalidArgumentError(
                f"reset_mask selects {row_count} rows, but {len(ids)} images with copies={copies} make {len(images)}."
            )
        features = self.normalizer(self.corpus.pooled(ids), torch.float32).clamp(-FEATURE_LIMIT, FEATURE_LIMIT)
        tokens = torch.full((len(images), self.max_length), self.pad_id)
        if "prefixes" in options:
            prefixes = arguments.parse_words("prefixes", options["prefixes"], len(images), self.vocab_size)
            arguments.check_prefixes(prefixes, self.pad_id, self.start_id, self.max_length)
            tokens = self._append_tokens(tokens, torch.tensor(prefixes))
        return images, features.repeat_interleave(copies, 0), tokens

    def step(self, actions: Any) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor, dict[str, Any]]:
        """One word for each row, [N], or several in a row, [N, K]. Words after a row's end are ignored."""
        if self.needs_reset.any():
            raise ResetNeeded(
                f"{self.needs_reset.sum()} of {self.num_envs} rows are finished or not begun: call reset()."
            )
        token_ids = arguments.parse_words("actions", actions, self.num_envs, self.vocab_size)
        token_ids = np.where((token_ids == self.pad_id) | (token_ids == self.start_id), self.replacement_id, token_ids)
        tokens = self._append_tokens(self.tokens, torch.from_numpy(token_ids))
        is_finished = bool(((tokens == self.end_id).any(1) | (tokens[:, -1] != self.pad_id)).all())
        reward, info = np.zeros(self.num_envs, np.float32), {}
        terminated = np.full(self.num_envs, is_finished)
        if is_finished:
            reward, terms = self.reward(self.images, tokens.numpy())
            info = {
                "terms": {name: torch.from_numpy(values) for name, values in terms.items()},
                "_terms": terminated.copy(),
            }
        self.tokens, self.needs_reset = tokens, terminated.copy()
        rewards, terminations, truncations = (
            torch.from_numpy(array).as_subclass(NumpyCompatibleTensor)
            for array in (reward, terminated, np.zeros_like(terminated))
        )
        return self._get_observation(), rewards, terminations, truncations, info

    def render(self) -> tuple[Any, ...] | None:
        """Return each row's caption so far ("ansi") or its image ("rgb_array")."""
        if self.render_mode is None:
            return None
        if not len(self.images):
            raise ResetNeeded("There is nothing to render before the first reset().")
        if self.render_mode == "ansi":
            return tuple(map(self.tokenizer.decode, self.tokens.tolist()))
        paths = [path for image in self.images.tolist() if (path := self.corpus.picture(image))]
        if len(paths) < self.num_envs:
            raise InvalidArgumentError("render_mode='rgb_array' needs image files, but this corpus has only features.")
        return tuple(np.array(open_image(path)) for path in paths)

    def _get_observation(self) -> dict[str, Tensor]:
        lengths = (self.tokens != self.pad_id).sum(1)
        last = self.tokens[torch.arange(self.num_envs), lengths - 1]
        return {
            "image": self.features.clone() if self.copy else self.features,
            "tokens": self.tokens.clone() if self.copy else self.tokens,
            "previous": torch.where(lengths > 0, last, self.start_id),
        }

    def _append_tokens(self, tokens: Tensor, token_ids: Tensor) -> Tensor:
        """Return `tokens` [N, T] with `token_ids` [N, K] appended to each row, up to its end token or to T tokens."""
        positions = (tokens != self.pad_id).sum(1, keepdim=True) + torch.arange(token_ids.shape[1])
        padded = torch.cat([tokens, torch.full_like(token_ids, self.pad_id)], 1)
        tokens = padded.scatter(1, positions, token_ids)[:, : self.max_length]
        return tokens.masked_fill((tokens == self.end_id).cumsum(1) > (tokens == self.end_id), self.pad_id)
