"""One caption at a time, in NumPy: the interface that RL libraries expect."""

from typing import Any

import gymnasium
from torch import Tensor

from .arguments import check_option_names
from .vector import RENDER_METADATA, CaptionVectorEnv


class CaptionEnv(gymnasium.Env):
    """A view of a `CaptionVectorEnv` with one row. It takes the same keywords."""

    metadata = RENDER_METADATA

    def __init__(self, **settings: Any) -> None:
        self.batch = CaptionVectorEnv(1, **settings)
        self.corpus, self.render_mode = self.batch.corpus, self.batch.render_mode
        self.action_space, self.observation_space = (
            self.batch.single_action_space,
            self.batch.single_observation_space,
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Options: `image` (a corpus index) and `prefix` (word ids)."""
        super().reset(seed=seed)
        provided = options or {}
        check_option_names(provided, ("image", "prefix"))
        image = provided["image"] if "image" in provided else self.np_random.choice(self.batch.split_ids)
        prefixes = {"prefixes": [provided["prefix"]]} if "prefix" in provided else {}
        observation, _ = self.batch.reset(options={"images": [image], **prefixes})
        return _select_first_row(observation), {"image": int(image)}

    def render(self) -> Any:
        frames = self.batch.render()
        return frames and frames[0]

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, _, info = self.batch.step([int(action)])
        if terminated:
            caption = self.batch.tokenizer.decode(observation["tokens"][0].tolist())
            info = {"caption": caption, "terms": {name: float(value) for name, value in info["terms"].items()}}
        return _select_first_row(observation), float(reward), bool(terminated), False, info


def _select_first_row(observation: dict[str, Tensor]) -> dict[str, Any]:
    return {key: value.numpy()[0].copy() for key, value in observation.items()}
