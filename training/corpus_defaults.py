"""The defaults that depend on the corpus. A setting that the user provided is never changed."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..configs.schema import MAX_LENGTH, Recipe
from ..corpus.store import Corpus
from ..errors import UserError
from ..models.protocols import PolicyTokenizer
from ..monitor.terminal import log_message

MIN_MLE_UPDATES = 240  # of pre-training. With far fewer, a generator only repeats the most frequent words.
MAX_SAMPLED_CAPTIONS = 20  # of one image, for the length statistics
MAX_LENGTH_DEFICIT = 24  # tokens: four standard deviations of CIDEr-D's length penalty


def measure_caption_lengths(corpus: Corpus, tokenizer: PolicyTokenizer) -> np.ndarray:
    """Return the token counts, end token included, of the captions of about 1,000 training images."""
    training_ids = corpus.splits["train"]
    texts = (
        text
        for image in training_ids[:: len(training_ids) // 1000 + 1]
        for text in corpus.texts(image)[:MAX_SAMPLED_CAPTIONS]
    )
    return np.array([len(tokenizer.encode(text)) + 1 for text in texts])


def fit_max_length(recipe: Recipe, lengths: np.ndarray) -> Recipe:
    """Raise the default `max_length` to hold 95% of captions: truncated ones teach no ending."""
    required_length = int(np.percentile(lengths, 95, method="higher"))
    if required_length > MAX_LENGTH:
        raise UserError(
            f"It takes max_length={required_length} to hold 95% of the training captions, and the limit is "
            f"{MAX_LENGTH} tokens. Shorten them, or truncate them with --set max_length={MAX_LENGTH}."
        )
    return recipe.model_copy(update={"max_length": max(recipe.max_length, required_length)})


def report_truncation(recipe: Recipe, lengths: np.ndarray) -> None:
    """Print how many captions `max_length` truncates, and refuse a value at which CIDEr-D rewards nothing."""
    median_length = int(np.median(lengths))
    if recipe.rl.epochs and "cider" in recipe.reward and median_length > recipe.max_length + MAX_LENGTH_DEFICIT:
        raise UserError(
            f"With max_length={recipe.max_length} and a median caption of {median_length} tokens, CIDEr-D's length "
            f"penalty makes every reward 0. Raise max_length (at most {MAX_LENGTH}), or set rl.epochs=0."
        )
    if fraction := (lengths > recipe.max_length).mean():
        log_message(f"max_length={recipe.max_length} truncates {fraction:.1%} of the training captions.")


def fit_epochs(recipe: Recipe, corpus: Corpus, provided: Mapping[str, Any]) -> Recipe:
    """Give a small corpus more epochs of pre-training, with no more validations. `provided` is what the user set."""
    stage, provided = recipe.mle, provided.get("mle", {})
    epochs = math.ceil(MIN_MLE_UPDATES / math.ceil(len(corpus.splits["train"]) / recipe.batch_size))
    if recipe.start_from or "epochs" in provided or epochs <= stage.epochs:
        return recipe
    log_message(
        f"mle.epochs={epochs}, not {stage.epochs:g}, so this corpus gets {MIN_MLE_UPDATES} updates of pre-training."
    )
    interval = stage.validate_every * (1 if "validate_every" in provided else math.ceil(epochs / stage.epochs))
    stage = stage.model_copy(update={"epochs": float(epochs), "validate_every": float(interval)})
    return recipe.model_copy(update={"mle": stage})
