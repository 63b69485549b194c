"""Locating and hashing the files of a pretrained network, in a local directory or the Hugging Face cache."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError

CONFIG, WEIGHTS, WEIGHT_INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
# These keys record how a configuration was saved, and do not affect the features.
PROVENANCE_KEYS = ("_name_or_path", "transformers_version")


class ModelFiles(NamedTuple):
    directory: Path
    revision: str | None  # the Hub commit; None for a local directory
    configs: dict[str, Any]  # parsed JSON by file name
    weights: list[Path]


def create_load_error(role: str, name: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    return UserError(f"cannot load the {role} {name}: {reason}")


def locate_model_files(name: str, role: str, revision: str | None = None) -> ModelFiles:
    """Return the files of the directory or Hub repository `name`, downloading those that are not cached."""
    try:
        return _locate_files(name, revision)
    except (OSError, ValueError, KeyError) as error:
        raise create_load_error(role, name, error) from error


def _locate_files(name: str, revision: str | None) -> ModelFiles:
    from transformers.utils import cached_file

    def find_file(file_name: str) -> Path | None:
        path = cached_file(name, file_name, revision=revision, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    is_local = Path(name).is_dir()
    if Path(name).is_absolute() and not is_local:
        raise OSError("no such directory")
    if not (config := find_file(CONFIG)):
        raise OSError(f"{CONFIG} is missing" if is_local else f"{CONFIG} is neither cached nor available from the Hub")
    directory, is_pinned = config.parent, revision is not None
    revision = None if is_local else directory.name
    if not (weights := find_file(WEIGHTS) or find_file(WEIGHT_INDEX)):
        if is_local or is_pinned:
            raise OSError(f"{WEIGHTS} is missing")
        return _locate_files(name, _find_conversion_commit(name))
    shards = sorted(set(_read_config(weights)["weight_map"].values())) if weights.name == WEIGHT_INDEX else [WEIGHTS]
    if missing := [shard for shard in shards if not find_file(shard)]:
        raise OSError(f"{missing[0]} is missing")
    configs = {path.name: _read_config(path) for path in (config, *map(find_file, PROCESSOR_CONFIGS)) if path}
    return ModelFiles(directory, revision, configs, [directory / shard for shard in shards])


def _find_conversion_commit(name: str) -> str:
    """Return the commit of the pull request in which the Hub converts the pickled weights of `name` to safetensors."""
    from transformers.safetensors_conversion import auto_conversion

    if not (converted := auto_conversion(name, ignore_errors_during_conversion=True)) or not converted[0]:
        raise OSError(f"{WEIGHTS} is neither cached nor available from the Hub")
    return Path(converted[0]).parent.name


def _read_config(path: Path) -> Any:
    return json.loads(
        path.read_bytes(),
        object_pairs_hook=lambda pairs: {key: value for key, value in pairs if key not in PROVENANCE_KEYS},
    )


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_model_files(files: ModelFiles) -> str:
    """Return the SHA-256 of the weights, configuration and preprocessing, which is the same in any directory."""
    # The Hugging Face cache names a large file by its SHA-256, so rehashing is unnecessary.
    digests = [
        path.name if files.revision and path.parent.name == "blobs" and len(path.name) == 64 else hash_file(path)
        for path in map(Path.resolve, files.weights)
    ]
    return hashlib.sha256(json.dumps([files.configs, digests], sort_keys=True).encode()).hexdigest()


def find_registered_directory(sha256: str) -> Path:
    """Return the symbolic link, which may not exist, to the local directory whose files have this hash."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "duelcap" / Path(sha256).name


def register_directory(sha256: str, directory: Path) -> None:
    link = find_registered_directory(sha256)
    if directory.is_dir():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(directory)
