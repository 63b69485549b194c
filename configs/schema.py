"""Every setting of a run, with its type, its limits and what may be combined."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_LENGTH = 512
STORED_NEIGHBOURS = 20
BUILT_IN_GENERATORS = {
    "updown": "duelcap.models.updown:UpDown",
    "glra": "duelcap.models.glra:GLRA",
    "transformer": "duelcap.models.transformer:Transformer",
}
BUILT_IN_REWARD_MODELS = {
    "classifier": "duelcap.models.reward_models:Classifier",
    "ranker": "duelcap.models.reward_models:Ranker",
    "discriminator": "duelcap.models.reward_models:Discriminator",
}
BUILT_IN_TERMS = {name: f"duelcap.envs.terms:compute_{name}_reward" for name in ("cider", "distinct", "coverage")}
BUILT_IN_TERMS |= BUILT_IN_REWARD_MODELS
BUILT_IN_COMPONENTS = BUILT_IN_GENERATORS | BUILT_IN_TERMS | {"selector": "duelcap.models.reward_models:Selector"}

Count = Annotated[int, Field(ge=1)]
Width = Annotated[int, Field(ge=8, le=8192)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]


def _check_component_name(name: str, role: str, built_ins: Collection[str]) -> str:
    if name not in built_ins and ":" not in name:
        raise ValueError(f"no {role} is called {name!r}: use {', '.join(built_ins)}, or 'module:Name'")
    return name


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class GeneratorSettings(Settings):
    kind: str = "updown"
    arguments: dict[str, Any] = {}
    view: Literal["grid", "regions"] = "regions"
    width: Width = 512
    embedding: Width = 512
    attention: Width = 512
    layers: Count = 3
    neighbours: Count = 15
    guidance: int = Field(default=0, ge=0, le=STORED_NEIGHBOURS)
    guidance_width: Width = 512
    copying: bool = False
    dropout: Fraction = 0.5
    feature_dropout: Fraction = 0.3

    @field_validator("kind")
    @classmethod
    def _check_kind(cls, kind: str) -> str:
        return _check_component_name(kind, "generator", BUILT_IN_GENERATORS)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.copying and not self.guidance:
            raise ValueError("copying needs captions to copy from: set generator.guidance or generator.copying=false")
        if self.kind == "transformer" and self.width % 64:
            raise ValueError("a transformer's width must be a multiple of 64, the width of a head")
        return self

    def select_views(self, stored: Collection[str]) -> list[str]:
        """Return the feature views to read. GLRA's global attention reads the grid, where there is one."""
        reads_both = self.kind == "glra" and self.view == "regions" and len(stored) > 1
        return ["regions", "grid"] if reads_both else [self.view]


class RewardModelSettings(Settings):
    width: Width = 512
    dropout: Fraction = 0.25
    sees_image: bool = True
    temperature: Positive = 0.1
    margin: NonNegative = 0.2
    rate: NonNegative = 1e-4
    updates_per_step: Count = 1
    retrieved: int = Field(default=20, ge=1, le=STORED_NEIGHBOURS)
    picks: Count = 5
    replay: Count = 2048


class StageSettings(Settings):
    epochs: NonNegative
    rate: NonNegative
    validate_every: Positive = 1


class MleSettings(StageSettings):
    epochs: NonNegative = 30
    rate: NonNegative = 5e-4
    smoothing: Fraction = 0.1
    weight_decay: NonNegative = 0.1


class WarmupSettings(StageSettings):
    epochs: NonNegative = 5
    rate: NonNegative = 2e-3
    validate_every: Positive = 1000


class RlSettings(StageSettings):
    epochs: NonNegative = 30
    rate: NonNegative = 5e-5
    samples: int = Field(default=5, ge=1, le=256)
    continuations: int = Field(default=0, ge=0, le=256)
    temperature: float = Field(default=1, ge=0.1, le=2)
    baseline: Literal["greedy", "others"] = "greedy"
    max_lag: int = Field(default=4, ge=0, le=256)
    clip: Positive = 0.2
    average: Fraction = 0


class DecodingSettings(Settings):
    beam: int = Field(default=3, ge=1, le=64)
    length_penalty: NonNegative = 1


class Recipe(Settings):
    name: str
    size: str
    seed: int = Field(default=0, ge=0, lt=2**32)
    batch_size: Count = 32
    references: Count = 5
    max_length: int = Field(default=20, ge=2, le=MAX_LENGTH)
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    gradient_clip: Positive = 5
    start_from: str | None = None
    generator: GeneratorSettings = GeneratorSettings()
    reward: dict[str, float] = {}
    reward_arguments: dict[str, dict[str, Any]] = {}
    # The `module:Name` terms that are reward models. Derived when a run is created, so that reading it imports none.
    trained_terms: list[str] = []
    selector: bool = False
    judges: RewardModelSettings = RewardModelSettings()
    mle: MleSettings = MleSettings()
    warmup: WarmupSettings = WarmupSettings()
    rl: RlSettings = RlSettings()
    decoding: DecodingSettings = DecodingSettings()
    select_by: Literal["auto", "cider", "reward"] = "auto"
    validation_images: Count = 5000
    checkpoint_seconds: NonNegative = 120
    log_every: Count = 10
    audit: bool = False

    @field_validator("reward")
    @classmethod
    def _check_term_names(cls, reward: dict[str, float]) -> dict[str, float]:
        for name in reward:
            _check_component_name(name, "term", BUILT_IN_TERMS)
        return {name: weight for name, weight in reward.items() if weight}

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.rl.epochs and not self.reward:
            raise ValueError("the RL stage needs a reward term with a weight other than 0")
        if self.selector and "ranker" not in self.reward:
            raise ValueError("the selector learns from the ranker: give reward.ranker a weight, or set selector=false")
        if self.rl.baseline == "others" and self.rl.samples < 2:
            raise ValueError("rl.baseline=others needs rl.samples of 2 or more")
        if not (self.mle.epochs or self.start_from):
            raise ValueError("an untrained generator cannot learn from rewards: set mle.epochs or start_from")
        return self

    def get_rate_group(self, stage: str, model_name: str) -> str:
        """Return the name of the group of settings that holds a model's learning rate in `stage`."""
        return "judges" if stage == "rl" and model_name != "generator" else stage

    @property
    def fixed_reward(self) -> dict[str, float]:
        """The weights of the terms that training does not change, whose values are comparable across steps."""
        return {name: weight for name, weight in self.reward.items() if name not in self.reward_model_names}

    @property
    def reward_model_names(self) -> list[str]:
        names = [name for name in (*BUILT_IN_REWARD_MODELS, *self.trained_terms) if name in self.reward]
        return names + ["selector"] * self.selector
