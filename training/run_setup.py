"""Creating a run, or checking a request against the run that it resumes."""

import hashlib
import inspect
import json
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..configs.components import import_component
from ..configs.recipes import (
    apply_overrides,
    get_default_size,
    load_recipe,
    load_recipe_file_settings,
    load_user_settings,
)
from ..configs.schema import BUILT_IN_TERMS, Recipe
from ..configs.validation import validate_settings
from ..corpus.build.synthetic import prepare_sample_corpus
from ..corpus.store import Corpus, select_version
from ..envs.reward import build_term, is_reward_model
from ..errors import UserError
from ..files import remove_stale_staging_paths, replace_atomically
from ..formats import MODEL_FORMAT, RUN_FORMAT, read_tensor_header
from ..models.model_set import ModelSet
from ..monitor.terminal import log_message
from ..storage.checkpoints import save_tensors
from ..storage.retrieval_index import build_retrieval_index, needs_retrieval
from ..storage.run import RUN_MANIFEST, Run, extend_vocabulary
from .corpus_defaults import fit_epochs, fit_max_length, measure_caption_lengths, report_truncation
from .warm_start import WarmStart

# Settings that may change when a run is resumed. The others determine its checkpoint's contents.
ADJUSTABLE_SETTINGS = (
    "rl.epochs", "mle.rate", "warmup.rate", "rl.rate", "judges.rate", "gradient_clip", "rl.max_lag",
    "rl.validate_every", "mle.validate_every", "decoding.beam", "decoding.length_penalty", "select_by", "precision",
    "checkpoint_seconds", "log_every", "audit",
)  # fmt: skip


def open_run(path: Path, recipe: str | None, size: str | None, corpus: Path | None, overrides: Sequence[str]) -> Run:
    """Create a run, or check the request against the existing one. The caller holds the run's lock."""
    existing = Run(path) if (path / RUN_MANIFEST).exists() else None
    if existing:
        data = existing.open_corpus(corpus)
        _require_checkpoint(existing)
        current = select_version(data.path, None)
        if existing.fingerprint not in (current.fingerprint, current.format1_fingerprint):
            log_message(
                f"{data.path} has changed since this run started, and the run keeps the earlier version. "
                f"To train on the current one, name another --run; --set start_from={existing.path} keeps the weights."
            )
        settings = _resolve_resumed_recipe(existing, data, recipe, size, overrides)
    else:
        settings = load_recipe(recipe, size or get_default_size(corpus), overrides)
        if path.exists() and any(entry.name != "scenes" and entry.name[0] != "." for entry in path.iterdir()):
            raise UserError(f"{path} holds files and is not a run. Name a new or empty directory with --run.")
    if not (settings.mle.epochs or settings.rl.epochs):
        raise UserError("With mle.epochs=0 and rl.epochs=0 there is nothing to train.")
    settings = resolve_components(settings)
    reward_sources = _record_reward_sources(settings, existing)
    provided = load_user_settings(recipe, settings.size, overrides)
    if not existing:
        data = Corpus(corpus) if corpus else prepare_sample_corpus(path / "scenes")
        if "val" not in data.splits:
            log_message(
                f"{data.path} has no validation split, so the best weights are selected on the training images."
            )
        settings = fit_epochs(settings, data, provided)
    inherited_words, initial_weights = existing.inherited_words if existing else [], None
    if not (existing and _has_weights(existing)):
        if settings.start_from:
            warm_start = WarmStart(settings.start_from, data)
            warm_start.report_leakage()
            settings = warm_start.adopt_architecture(settings, provided)
            inherited_words = [*inherited_words, *warm_start.list_missing_words()]
            data = extend_vocabulary(data, inherited_words)
            initial_weights = warm_start.build_weights(settings, data)
        # Building the models checks their arguments before anything is written.
        lengths = measure_caption_lengths(
            data, ModelSet.for_corpus(settings, data, torch.device("cpu")).generator.tokenizer
        )
        settings = settings if "max_length" in provided else fit_max_length(settings, lengths)
        report_truncation(settings, lengths)

    is_inside = data.path.is_relative_to(path.resolve())  # then the directory can be moved as a whole
    manifest = {
        "format": RUN_FORMAT.version,
        "recipe": settings.model_dump(),
        "recipe_file": load_recipe_file_settings(recipe, settings.size) or (existing and existing.recipe_file),
        "corpus": {
            "path": os.path.relpath(data.path, path.resolve()) if is_inside else str(data.path),
            "fingerprint": data.fingerprint,
            "training_images": len(data.splits["train"]),
        },
        "reward_sources": reward_sources,
        "inherited_words": inherited_words,
    }
    with replace_atomically(path / RUN_MANIFEST) as temporary_path:
        temporary_path.write_text(json.dumps(manifest, indent=2))
    run = Run(path)
    for directory in (run.path, run.snapshot_directory.parent, run.snapshot_directory):
        remove_stale_staging_paths(directory)
    if needs_retrieval(settings) and not (_has_weights(run) and run.get_model_path("retrieval").exists()):
        save_tensors(
            run.get_model_path("retrieval"), build_retrieval_index(data, settings.max_length), {}, MODEL_FORMAT
        )
    if initial_weights:
        save_tensors(run.get_model_path("start"), initial_weights, {}, MODEL_FORMAT)
    return run


def resolve_components(recipe: Recipe) -> Recipe:
    """Import every reward term, check its arguments, and return `recipe` with `trained_terms` filled in."""
    if unused := recipe.reward_arguments.keys() - {*recipe.reward, *BUILT_IN_TERMS, *recipe.reward_model_names}:
        raise UserError(f"reward_arguments names {min(unused)!r}, which has no weight under `reward`.")
    trained_terms = [name for name in recipe.reward if is_reward_model(import_component(name, "reward term"))]
    for name in recipe.reward.keys() - trained_terms:
        build_term(name, recipe.reward_arguments.get(name, {}))
    return recipe.model_copy(update={"trained_terms": [name for name in trained_terms if name not in BUILT_IN_TERMS]})


def _has_weights(run: Run) -> bool:
    """Whether stored weights depend on the run's settings."""
    return run.checkpoint_path.exists() or any(
        run.get_model_path(name).exists() for name in ("start", "best", "last", "mle")
    )


def _require_checkpoint(run: Run) -> None:
    """Refuse to train from step 0 over the weights of a run that has lost its checkpoint."""
    if run.checkpoint_path.exists():
        return
    for name in ("last", "best", "mle"):
        step = (
            read_tensor_header(run.get_model_path(name), MODEL_FORMAT)["step"]
            if run.get_model_path(name).exists()
            else 0
        )
        # Format 1 could validate before its first checkpoint. Only better weights replace those.
        if step > 0 and (name == "last" or step >= run.stages[0].end):
            raise UserError(
                f"{run.checkpoint_path} is missing, and starting again would overwrite the weights of step {step:,}. "
                f"Restore it, or continue from them with another --run and --set start_from={run.get_model_path(name)}"
                f"{' --set mle.epochs=0' * (step >= run.stages[0].end and run.recipe.rl.epochs > 0)}"
            )


def _record_reward_sources(recipe: Recipe, existing: Run | None) -> dict[str, list[dict[str, Any]]]:
    """Return the run's history of each user-defined term's source hash, extended if the source has changed."""
    sources = {}
    for term in sorted(recipe.reward.keys() - BUILT_IN_TERMS.keys()):
        # The named module may only re-export the term from the module that defines it.
        modules = sys.modules[term.partition(":")[0]], inspect.getmodule(pkgutil.resolve_name(term))
        paths = dict.fromkeys(Path(name) for module in modules if (name := getattr(module, "__file__", None)))
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths if path.is_file())).hexdigest()[:16]
        versions = sources[term] = [*(existing.reward_sources.get(term, []) if existing else [])]
        if not versions or versions[-1]["sha256"] != digest:
            step = existing.step if existing else 0
            if versions:
                log_message(f"The source of the reward term {term} has changed. It applies from step {step:,} on.")
            versions.append({"step": step, "sha256": digest})
    return sources


def _resolve_resumed_recipe(
    run: Run, corpus: Corpus, name: str | None, size: str | None, overrides: Sequence[str]
) -> Recipe:
    old = run.recipe
    # A recipe file or --set may give the recipe another name than its file's.
    requested_name = name and load_user_settings(name, old.size, overrides).get("name", Path(name).stem)
    for option, requested, stored in (("recipe", requested_name, old.name), ("size", size, old.size)):
        if requested and requested != stored:
            raise UserError(f"{run.path} is a run of {option} {stored!r}, not {requested!r}. Name another --run.")
    if load_recipe_file_settings(name, old.size) in (None, run.recipe_file):
        new = validate_settings(Recipe, apply_overrides(old.model_dump(), overrides))
    else:  # the file has been edited: apply the changes or refuse them
        new, provided = load_recipe(name, old.size, overrides), load_user_settings(name, old.size, overrides)
        if "max_length" not in provided:
            new = new.model_copy(update={"max_length": old.max_length})
        if new.mle.epochs != old.mle.epochs:
            new = fit_epochs(new, corpus, provided)
        if old.start_from:  # its architecture came from that model
            generator = old.generator.model_dump() | provided.get("generator", {})
            new = validate_settings(Recipe, new.model_dump() | {"generator": generator})
    before, after = _flatten_settings(old.model_dump()), _flatten_settings(new.model_dump())
    for key in sorted((before.keys() | after.keys()) - {*ADJUSTABLE_SETTINGS, "trained_terms"}):
        if before.get(key) != after.get(key) and _has_weights(run):
            raise UserError(
                f"{run.path} was started with {key}={before.get(key)}, which cannot change now. Name another --run; "
                f"--set start_from={run.path} keeps what this one has learned."
            )
    return new


def _flatten_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = {key: value for key, value in settings.items() if not isinstance(value, dict)}
    for group in settings.keys() - flat.keys():
        flat |= {f"{group}.{key}": value for key, value in settings[group].items()}
    return flat
