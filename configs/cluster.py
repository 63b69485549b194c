"""The cluster file: Ray's address, the queue backend, and the number and resources of the workers."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, field_validator

from ..errors import UserError
from .assignments import Assignment, apply_assignments, parse_overrides, read_assignments
from .documents import compose_file, list_entries
from .schema import Recipe, Settings
from .validation import format_location, format_value, validate_settings

GpuFraction = Annotated[float, Field(ge=0, le=1)] | Literal["auto"]
ALLOWED_ADDRESSES = "local, auto, the head's HOST:PORT or its dashboard's http://HOST:PORT, with PORT from 1 to 65535"
ALLOWED_REDIS = "auto, none or a URL such as redis://:PASSWORD@HOST:6379/0, with the password percent-encoded"


def get_default_threads() -> int | Literal["auto"]:
    """Return the user's OMP_NUM_THREADS, or "auto".

    Ray sets that variable for every job, so inside a job only a value in its `runtime_env` is the user's.
    """
    environment = dict(os.environ)
    if job_config := environment.get("RAY_JOB_CONFIG_JSON_ENV_VAR"):
        environment = (json.loads(job_config).get("runtime_env") or {}).get("env_vars") or {}
    value = environment.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() and int(value) else "auto"


def _expand_home(path: str) -> str:
    try:
        return str(Path(path).expanduser())
    except RuntimeError:
        raise ValueError("expected ~ or ~USER to name the home directory of a user of this machine") from None


def _has_valid_port(url: str) -> bool:
    try:
        return urlsplit(url).port != 0
    except ValueError:
        return False


class Cluster(Settings):
    """docs/clusters.md describes each setting."""

    address: str = Field(default="local", json_schema_extra={"allowed": ALLOWED_ADDRESSES})
    redis: str = Field(default="auto", repr=False, json_schema_extra={"allowed": ALLOWED_REDIS})
    actors: int = Field(default=2, ge=1, le=1024)
    learners: PositiveInt = 1
    actor_cpus: float = Field(default=0.25, ge=0.01)
    learner_cpus: float = Field(default=0.5, ge=0.01)
    actor_gpus: GpuFraction = "auto"
    learner_gpus: GpuFraction = "auto"
    threads: PositiveInt | Literal["auto"] = Field(default_factory=get_default_threads)
    curves_port: int = Field(default=0, ge=0, le=65535)
    runs: Path = Field(default=Path("runs"), json_schema_extra={"allowed": "the path of a directory"})

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str) -> str:
        is_dashboard = re.match(r"https?://[^\s:/]", address) and _has_valid_port(address)
        is_head = re.fullmatch(r"[^\s/@?#]+:\d+", address) and _has_valid_port(f"//{address}")
        if not (address in ("local", "auto") or is_dashboard or is_head):
            raise ValueError(f"expected {ALLOWED_ADDRESSES}")
        return address

    @field_validator("redis")
    @classmethod
    def _check_redis(cls, url: str) -> str:
        if url not in ("auto", "none") and not url.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError(f"expected {ALLOWED_REDIS}")
        return re.sub(r"^(unix://(?:[^/]*@)?)(~[^/]*)", lambda match: match[1] + _expand_home(match[2]), url)

    @field_validator("runs")
    @classmethod
    def _expand_runs(cls, path: Path) -> Path:
        return Path(_expand_home(str(path)))

    @field_validator("actor_cpus", "learner_cpus")
    @classmethod
    def _check_cpus(cls, cpus: float) -> float:
        if cpus > 1 and not cpus.is_integer():
            raise ValueError("above 1, Ray accepts only whole numbers of CPUs")
        return cpus


@dataclass(frozen=True)
class ClusterFile:
    settings: Cluster
    launcher_path: Path | None  # the file's path, if it is a Ray cluster-launcher file

    @property
    def has_dashboard_address(self) -> bool:
        return "://" in self.settings.address

    @property
    def uses_jobs_api(self) -> bool:
        """Whether the run is submitted to Ray's Jobs API instead of being supervised by this process."""
        return self.launcher_path is not None or self.has_dashboard_address


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Partition `overrides` into cluster settings and recipe settings."""
    cluster_overrides = [item for item in overrides if item.partition("=")[0].strip() in Cluster.model_fields]
    return cluster_overrides, [item for item in overrides if item not in cluster_overrides]


def load_cluster(path: Path | None, overrides: Sequence[str] = ()) -> ClusterFile:
    """Read a cluster file, or a cluster-launcher file with the settings under `metadata`, and apply `overrides`."""
    assignments, launcher_path = _read_cluster_file(path) if path else ([], None)
    assignments += parse_overrides(overrides, Cluster)
    for assignment in assignments:
        if (key := assignment.keys[0]).partition(".")[0] in Recipe.model_fields:
            raise UserError(f"{format_location(assignment)}{key!r} belongs in the recipe, not in the cluster file.")
    settings = validate_settings(Cluster, apply_assignments({}, assignments), assignments)
    if settings.redis.startswith("redis") and not _has_valid_port(settings.redis):
        assignment = next(item for item in reversed(assignments) if item.keys == ("redis",))
        raise UserError(
            f"{format_location(assignment)}Invalid setting redis={format_value(settings.redis)}: "
            f"malformed host or port; expected {ALLOWED_REDIS}."
        )
    return ClusterFile(settings, launcher_path)


def _read_cluster_file(path: Path) -> tuple[list[Assignment], Path | None]:
    """Return the assignments of `Cluster` fields, and the absolute path if it is a cluster-launcher file."""
    root, source = compose_file(path), str(path)
    entries = {key.value: value for key, value in list_entries(root, source)}
    if not entries.keys() & {"provider", "cluster_name"}:
        return read_assignments(root, Cluster, source), None
    if misplaced := sorted(entries.keys() & Cluster.model_fields.keys()):
        raise UserError(f"{path}: {misplaced[0]!r} was unexpected at the top level. Move it under `metadata`.")
    assignments = []
    if "metadata" in entries:
        for item in read_assignments(entries["metadata"], {"metadata": Cluster}, source, ("metadata",)):
            if len(item.keys) > 1:
                assignments.append(replace(item, keys=item.keys[1:]))
            elif item.value not in (None, {}):
                raise UserError(f"In {path}, `metadata` must be a mapping of `name: value` settings.")
    return assignments, path.absolute()
