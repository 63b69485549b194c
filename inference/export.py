"""Writing a model that can be shared: by default it holds no training text, held-out word or local path."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..corpus.vision.encoder_specs import make_portable_spec
from ..errors import UserError
from ..files import STAGING_SUFFIX, replace_atomically
from ..formats import MODEL_FORMAT, read_json_header, read_tensor_header
from ..storage.checkpoints import hash_tensors, save_tensors, select_modules
from ..storage.saved_model import METADATA_FILE, WEIGHTS_FILE, SavedModel


def write_export(model: SavedModel, retrieval_index: Mapping[str, Tensor], output_directory: Path) -> None:
    _check_output_directory(output_directory)
    if model.recipe.generator.guidance and not retrieval_index:
        raise UserError(
            f"This model (generator.guidance={model.recipe.generator.guidance}) retrieves training captions, "
            "so its export would hold one caption and one feature vector of every training image. If they may be "
            "shared, add --include-training-captions (in Python, include_training_captions=True). "
            "The recipe `best` needs none."
        )
    tensors = select_modules(model.tensors, ["generator", "selector"]) | dict(retrieval_index)
    # Rare training words follow the generated ones, and held-out words come last.
    last_id = int(retrieval_index["retrieval.captions"].max()) if retrieval_index else 0
    vocabulary = model.vocabulary.truncate(max(model.vocabulary.output_vocab_size, last_id + 1))
    features = model.metadata["features"]
    if encoder := make_portable_spec(features["encoder"]):
        features = features | {"encoder": encoder, "origin": encoder["name"]}
    header = {"weights_hash": hash_tensors(tensors)}
    metadata: dict[str, Any] = {
        key: model.metadata[key] for key in ("stage", "step", "val/CIDEr", "tokenizer") if key in model.metadata
    }
    metadata |= {"format": MODEL_FORMAT.version, "recipe": _describe_training(model), "features": features}
    with replace_atomically(output_directory / METADATA_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(metadata | header | {"vocabulary": vocabulary.to_json()}, indent=1))
        save_tensors(output_directory / WEIGHTS_FILE, tensors, header, MODEL_FORMAT)


def _describe_training(model: SavedModel) -> dict[str, Any]:
    """Return the recipe without the path in `start_from`, and without rewards that these weights never saw."""
    recipe = model.recipe.model_dump()
    recipe["start_from"] = recipe["start_from"] and "another model"
    if model.metadata["stage"] != "rl":
        recipe["rl"]["epochs"] = 0
        recipe["reward"] = {
            name: weight for name, weight in recipe["reward"].items() if name in model.recipe.reward_model_names
        }
    return recipe


def _check_output_directory(directory: Path) -> None:
    """Only an earlier export may be replaced."""
    for path in directory.iterdir() if directory.exists() else ():
        try:
            is_exported_file = (
                (
                    path.name == WEIGHTS_FILE
                    and read_tensor_header(path, MODEL_FORMAT).keys() <= {"format", "weights_hash"}
                )
                or (
                    path.name == METADATA_FILE
                    and {"recipe", "vocabulary"} <= read_json_header(path, MODEL_FORMAT).keys()
                )
                or path.name in (f".{METADATA_FILE}{STAGING_SUFFIX}", f".{WEIGHTS_FILE}{STAGING_SUFFIX}")
            )
        except UserError:
            is_exported_file = False
        if not is_exported_file:
            raise UserError(f"{directory} holds other files than an export, such as {path.name}. Name a new directory.")
