"""Scoring a run's weights on a split of its corpus."""

import json
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import replace_atomically
from ..hardware import get_default_device
from ..metrics.results import write_results
from ..metrics.scores import Scores, score
from ..models.batch import BatchLoader
from ..storage.run import Run
from ..storage.saved_model import SavedModel
from .generation import generate_corpus_tokens


def evaluate_run(
    path: Path, split: str, checkpoint: str, beam: int | None, rerank: bool, **scorers: bool
) -> tuple[Scores, dict[str, Any]]:
    """Write a COCO results file and its scores into the run's `results` directory."""
    run = Run(path)
    corpus, beam, model = run.open_corpus(), beam or run.recipe.decoding.beam, SavedModel(run.path, checkpoint)
    if (ids := corpus.splits.get(split)) is None:
        raise UserError(f"The corpus has no split {split!r}. It has: {', '.join(corpus.splits)}.")
    if rerank:
        model.require_selector()
    models = model.build_models(get_default_device())
    tokens = generate_corpus_tokens(models, BatchLoader(corpus, run.recipe, models.device), ids, beam, rerank)
    captions = {
        corpus.get_image_id(image): models.generator.tokenizer.decode(row) for image, row in zip(ids, tokens.tolist())
    }
    results = run.path / "results" / f"{split}-{checkpoint}-beam{beam}{'-reranked' * rerank}.json"
    scores_path = results.with_suffix(".scores.json")
    scores_path.unlink(missing_ok=True)  # they belong to the captions that are replaced next
    with replace_atomically(results) as temporary_path:
        write_results(temporary_path, captions)
    scores = score(
        captions,
        {corpus.get_image_id(image): corpus.texts(image) for image in ids},
        training_captions=(text for image in corpus.splits["train"] for text in corpus.texts(image)),
        **scorers,
    )
    if missing_count := corpus.missing_counts.get(split, 0):
        scores.warnings.append(
            f"{missing_count:,} of the {len(ids) + missing_count:,} images of the split {split!r} are missing: "
            "`prepare` skipped them."
        )
    details = {
        "split": split,
        "checkpoint": checkpoint,
        "stage": model.metadata["stage"],
        "step": model.metadata["step"],
        "weights_hash": model.metadata.get("weights_hash"),
        "missing_images": missing_count,
    }
    details |= {"beam": beam, "features": corpus.origin, "results": str(results)}
    with replace_atomically(scores_path) as temporary_path:
        temporary_path.write_text(json.dumps(scores.to_json() | details, indent=2))
    return scores, details
