"""Checkpoints and models on disk: safetensors with a JSON header, replaced only by a complete file."""

import hashlib
import json
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ..errors import UserError
from ..files import replace_atomically
from ..formats import Header, StoredFormat, open_tensor_file


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: Header, stored_format: StoredFormat) -> None:
    metadata = {"duelcap": json.dumps(header | {"format": stored_format.version})}
    with replace_atomically(path) as temporary_path:
        try:
            save_file({key: tensor.detach().cpu() for key, tensor in tensors.items()}, temporary_path, metadata)
        except SafetensorError as error:
            raise OSError(error) from error


def load_tensors(path: Path, stored_format: StoredFormat) -> tuple[dict[str, Tensor], Header]:
    with open_tensor_file(path, "pt") as (file, header):
        migrated = stored_format.migrate_header(header, path)
        keys = file.keys()
        return {stored_format.migrate_key(key, header["format"]): file.get_tensor(key) for key in keys}, migrated


def select_modules(tensors: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if key.startswith(tuple(f"{name}." for name in names))}


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(key.encode())
        digest.update(tensors[key].detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def check_tensors(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], source: object) -> None:
    """Raise UserError unless `actual`, which was read from `source`, has exactly the keys and shapes of `expected`."""
    mismatches = {
        "missing": expected.keys() - actual.keys(),
        "unknown": actual.keys() - expected.keys(),
        "misshapen": {key for key in actual.keys() & expected.keys() if actual[key].shape != expected[key].shape},
    }
    if causes := [f"{len(keys)} {kind}, such as {min(keys)!r}" for kind, keys in mismatches.items() if keys]:
        raise UserError(f"The tensors in {source} do not match the model: {'; '.join(causes)}.")
