"""The criterion by which validation selects a run's best weights."""

from typing import Any

from ..configs.schema import Recipe
from ..storage.run import Run

# Official CIDEr weighs n-grams by their frequency in the images scored: one image always scores 0.
MIN_CIDER_IMAGES = 20


def select_validation_reward(recipe: Recipe) -> dict[str, float]:
    """Return the weights of `val/reward`. Reward models are omitted, because they change between validations."""
    return (recipe.fixed_reward if recipe.rl.epochs else {}) or {"cider": 1.0}


def select_metric(recipe: Recipe, image_count: int) -> str:
    """Return the key of the validation value to maximise."""
    weights = select_validation_reward(recipe)
    is_cider_enough = weights.keys() == {"cider"} and weights["cider"] > 0 and image_count >= MIN_CIDER_IMAGES
    if image_count > 1 and (recipe.select_by == "cider" or (recipe.select_by == "auto" and is_cider_enough)):
        return "val/CIDEr"
    return "val/reward"


def describe_criterion(run: Run, image_count: int) -> dict[str, Any]:
    """Return everything that a selection score depends on. Scores are comparable only when this is equal."""
    metric = select_metric(run.recipe, image_count)
    criterion: dict[str, Any] = {"metric": metric, "decoding": run.recipe.decoding.model_dump()}
    if metric == "val/reward":
        criterion["reward"] = select_validation_reward(run.recipe)
        criterion["sources"] = {term: versions[-1]["sha256"] for term, versions in run.reward_sources.items()}
    return criterion
