"""Encoder specs: the JSON with which corpora and models record how their features were computed.

A spec has `name` and `grid` and, with detected regions, `detector` and `boxes`. Each pretrained network also has the
SHA-256 of its files and, if it is from the Hugging Face Hub, its commit. Specs of format 1 have neither, and lack
`preprocessing`, which selects the preprocessing of the network's own image processor.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import UserError
from .model_files import find_registered_directory, hash_model_files, locate_model_files, register_directory
from .pixel_encoder import PIXEL_ENCODER_NAME

type EncoderSpec = dict[str, Any]


class SpecKeys(NamedTuple):
    """The keys of a spec that describe one network."""

    name: str
    sha256: str
    revision: str


ROLES = {
    "encoder": SpecKeys("name", "sha256", "revision"),
    "detector": SpecKeys("detector", "detector_sha256", "detector_revision"),
}
# In an export, a local directory is recorded as this prefix and its base name.
LOCAL_PREFIX = "local:"


def list_pretrained_roles(spec: EncoderSpec) -> dict[str, SpecKeys]:
    return {role: keys for role, keys in ROLES.items() if spec.get(keys.name, PIXEL_ENCODER_NAME) != PIXEL_ENCODER_NAME}


def uses_format1_preprocessing(spec: EncoderSpec) -> bool:
    return bool(list_pretrained_roles(spec)) and "preprocessing" not in spec


def omit_keys(spec: EncoderSpec, *keys: str) -> EncoderSpec:
    return {key: value for key, value in spec.items() if key not in keys}


def get_encoder_identity(spec: EncoderSpec | None) -> EncoderSpec | None:
    """Return the part of `spec` that determines the features, for comparisons and the corpus fingerprint.

    It omits where the networks are stored. A format-1 spec keeps its original keys, and so its fingerprint.
    """
    if spec is None:
        return None
    for keys in list_pretrained_roles(spec).values():
        spec = omit_keys(spec, keys.revision, keys.name if "preprocessing" in spec else keys.sha256)
    return spec


def is_same_encoder(first: EncoderSpec | None, second: EncoderSpec | None) -> bool:
    """Return whether two specs use the same backbone weights, ignoring their grids and detectors."""
    if first is None or second is None:
        return first is second
    key = "sha256" if "sha256" in first and "sha256" in second else "name"
    return bool(first[key] == second[key])


def describe_encoder(spec: EncoderSpec) -> str:
    return f"{spec['name']} (SHA-256 {spec['sha256'][:12]})" if "sha256" in spec else str(spec["name"])


def resolve_encoder_spec(requested: EncoderSpec, stored: EncoderSpec | None = None) -> EncoderSpec:
    """Return `requested` with the hash and commit of each network, downloading the networks if necessary.

    `stored` is the spec of the features already in the output directory. Its commits and preprocessing are kept.
    """
    spec, stored = dict(requested), stored or {}
    is_format1 = uses_format1_preprocessing(stored)
    for role, keys in list_pretrained_roles(requested).items():
        if not is_format1:
            spec["preprocessing"] = "processor"
        name = spec[keys.name]
        has_same_name = stored.get(keys.name) == name
        if has_same_name and not Path(name).is_dir() and keys.sha256 in stored:
            spec |= {key: stored[key] for key in keys if key in stored}  # verified only if an image must be encoded
            continue
        try:
            files = locate_model_files(name, role)
        except UserError:
            if has_same_name and is_format1:  # correcting captions does not require the network
                continue
            raise
        spec[keys.sha256] = hash_model_files(files)
        if files.revision:
            spec[keys.revision] = files.revision
        if has_same_name and stored.get(keys.sha256, spec[keys.sha256]) != spec[keys.sha256]:
            raise UserError(
                f"the {role} {name} has changed since this corpus was prepared (SHA-256 {spec[keys.sha256][:12]}, "
                f"expected {stored[keys.sha256][:12]}). Pass the original files as --{role} DIR, or use another --out."
            )
    return spec


def relocate_encoder_spec(
    spec: EncoderSpec, encoder: str | Path | None = None, detector: str | Path | None = None
) -> EncoderSpec:
    """Return `spec` with its networks loaded from other directories or Hub names. Loading verifies their hashes."""
    for role, location in {"encoder": encoder, "detector": detector}.items():
        if location is None:
            continue
        if not (keys := list_pretrained_roles(spec).get(role)):
            raise UserError(f"--{role} {location} does not apply: this model uses no pretrained {role}.")
        if str(location) != spec[keys.name]:
            spec = omit_keys(spec, keys.revision) | {keys.name: str(location)}
    return spec


def make_portable_spec(spec: EncoderSpec | None) -> EncoderSpec | None:
    """Return `spec` without local paths. The user's cache records them, so the result still loads on this machine."""
    if spec is None:
        return None
    spec = dict(spec)
    for role, keys in list_pretrained_roles(spec).items():
        directory = Path(spec[keys.name])
        if directory.is_absolute():
            spec[keys.name] = LOCAL_PREFIX + directory.name
            with suppress(UserError, OSError):  # the directory was removed, or the cache is read-only
                if keys.sha256 not in spec:
                    spec[keys.sha256] = hash_model_files(locate_model_files(str(directory), role))
                register_directory(spec[keys.sha256], directory)
    return spec


def locate_verified_model(spec: EncoderSpec, role: str) -> str:
    """Return the argument for `from_pretrained` that loads the network that `spec` records for `role`."""
    keys = ROLES[role]
    name, expected = spec[keys.name], spec.get(keys.sha256)
    directory = find_registered_directory(expected) if name.startswith(LOCAL_PREFIX) and expected else Path(name)
    if name.startswith(LOCAL_PREFIX) or directory.is_absolute():
        if not directory.is_dir():
            raise UserError(f"cannot find the {role} {name}. Pass its directory as --{role} DIR.")
        name = str(directory.resolve())
    if expected is None:
        return name
    files = locate_model_files(name, role, spec.get(keys.revision))
    if (actual := hash_model_files(files)) != expected:
        raise UserError(
            f"the {role} {name} differs from the one that computed the stored features (SHA-256 {actual[:12]}, "
            f"expected {expected[:12]}). Pass the original files as --{role} DIR."
        )
    return str(files.directory)
