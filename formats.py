"""Versions of stored formats, and the migrations between them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .errors import UserError

Header = dict[str, Any]


@dataclass(frozen=True)
class StoredFormat:
    """One kind of stored JSON header. `migrations[i]` converts version `i + 1` to version `i + 2`, in memory."""

    name: str
    migrations: tuple[Callable[[Header], Header], ...] = ()
    # For a version: the conversion of its tensor keys to those of the next.
    key_migrations: Mapping[int, Callable[[str], str]] = field(default_factory=dict)

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def migrate_header(self, header: Any, path: Path) -> Header:
        """Return `header`, which was read from `path`, in the current version."""
        version = header.get("format") if isinstance(header, dict) else None
        if type(version) is not int or version < 1:
            raise UserError(f"{path} is damaged: its {self.name} format is {version!r}, not a positive integer.")
        if version > self.version:
            raise UserError(
                f"{path} has {self.name} format {version}, and this duelcap reads formats up to {self.version}. "
                "Upgrade duelcap."
            )
        for migration in self.migrations[version - 1 :]:
            header = migration(header)
        return header | {"format": self.version}

    def migrate_key(self, key: str, version: int) -> str:
        for source_version in range(version, self.version):
            key = self.key_migrations.get(source_version, str)(key)
        return key


def _add_selection_metric(header: Header) -> Header:
    """Format 1 always selected the best weights by CIDEr."""
    return header | {"recipe": header["recipe"] | {"select_by": "cider"}} if "recipe" in header else header


# Whole components of a tensor key, before and after the standard names were introduced.
RENAMED_KEY_PARTS = {
    "first/": "exp_avg/", "second/": "exp_avg_sq/", "average/": "ema/", "pool/": "replay/",
    "words.vectors": "embedding.weight", "positions": "position_embedding", "stack": "layers",
    "linears.own": "qkv_proj", "linears.own_out": "self_out_proj", "memory": "cross_kv_proj",
    "linears.ask": "cross_q_proj", "linears.answer": "cross_out_proj", "linears.grow": "up_proj",
    "linears.shrink": "down_proj", "guided.weight": "guidance_proj.weight", "guided.bias": "guidance_proj.bias",
    "guided": "guidance_attention", "constant": "context_proj", "summary": "pooled_proj", "word_gates": "input_proj",
    "top_down": "attention_lstm_proj", "language": "language_lstm_proj", "whole": "global_lstm_proj",
    "local": "local_lstm_proj", "fuse": "pool_proj", "score": "pool_score_proj", "value": "pool_value_proj",
    "query": "q_proj", "key": "k_proj", "scorer": "score_weight", "copier": "copy_head", "pointer": "pointer_proj",
    "input": "input_proj", "hidden": "hidden_proj", "picture": "image_proj", "text": "text_proj",
    "pooled": "pooled_normalizer", "grid": "grid_normalizer", "regions": "region_proj", "standardise": "normalizer",
    "deviation": "std",
}  # fmt: skip


def _rename_key(key: str) -> str:
    pattern = "|".join(rf"\b{re.escape(part)}\b" for part in RENAMED_KEY_PARTS)
    return key if key.startswith("retrieval.") else re.sub(pattern, lambda match: RENAMED_KEY_PARTS[match[0]], key)


RUN_FORMAT = StoredFormat("run", (_add_selection_metric,))
MODEL_FORMAT = StoredFormat("model", (_add_selection_metric, dict), {2: _rename_key})
CHECKPOINT_FORMAT = StoredFormat("checkpoint", (dict,), {1: _rename_key})


@contextmanager
def open_tensor_file(path: Path, framework: str) -> Iterator[tuple[Any, Header]]:
    """Yield a safetensors file and its header, which is not yet migrated."""
    try:
        with safe_open(path, framework) as file:
            yield file, json.loads((file.metadata() or {})["duelcap"])
    except (SafetensorError, KeyError, ValueError) as error:
        raise UserError(f"{path} is damaged, or was not written by duelcap ({error}).") from error


def read_tensor_header(path: Path, stored_format: StoredFormat) -> Header:
    with open_tensor_file(path, "numpy") as (_, header):
        return stored_format.migrate_header(header, path)


def read_json_header(path: Path, stored_format: StoredFormat) -> Header:
    try:
        return stored_format.migrate_header(json.loads(path.read_bytes()), path)
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged, or was not written by duelcap ({error}).") from error
