"""Creates the cluster of a cluster-launcher file if it has no head node. An existing cluster is never modified."""

import json
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
import jsonschema
from ray.autoscaler import sdk, tags

from ..configs.documents import read_yaml
from ..errors import UserError
from ..monitor.terminal import log_message
from .ray_compat import get_node_provider

SCHEMA_PATH = Path(sdk.__file__).parents[1] / "ray-schema.json"
PLACEHOLDER = re.compile(r"(\w+)-YOUR-ID")
GPU_INSTANCE_TYPE = re.compile(r"(gr?|p)\d")
AMI_PARAMETER = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"


def read_launcher_config(path: Path) -> dict[str, Any]:
    """Return the cluster-launcher file at `path`, checked without contacting its provider."""
    config = read_yaml(path)
    try:
        jsonschema.validate(config, json.loads(SCHEMA_PATH.read_bytes()))
    except jsonschema.ValidationError as error:
        # The message for some keywords quotes the whole mapping, which may contain credentials.
        is_mapping = isinstance(error.instance, dict)
        reason = error.message.replace(repr(error.instance), "{...}") if is_mapping else error.message
        key = ".".join(map(str, error.absolute_path)) or "the top level"
        raise UserError(f"{path} violates Ray's cluster-launcher schema at {key}: {reason}") from None
    if config["provider"]["type"] == "aws" and find_spec("boto3") is None:
        raise UserError(f"{path} has provider.type=aws, which needs boto3. Install the extra `aws`: duelcap[aws].")
    if placeholder := PLACEHOLDER.search(repr(config)):
        advice = _format_ami_advice(config) if placeholder[1] == "ami" else ["Replace it with the id of your resource."]
        raise UserError(f"{path} still contains the placeholder {placeholder[0]}.", *advice)
    return config


def ensure_cluster(path: Path, has_dashboard_address: bool) -> None:
    """Create the cluster of `path` unless it has a head node.

    Ray's `create_or_update_cluster` terminates a head whose node configuration or SSH key differs from the file's,
    even with `no_restart`, which ends every run on the cluster.
    """
    config = read_launcher_config(path)
    try:
        # Resolved as `ray up` does, so that both query the head in the same project or resource group.
        resolved = sdk.bootstrap_config(read_yaml(path))
        provider = get_node_provider(resolved)
        if heads := provider.non_terminated_nodes({tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_HEAD}):
            statuses = [provider.node_tags(head).get(tags.TAG_RAY_NODE_STATUS) for head in heads]
            if tags.STATUS_UP_TO_DATE not in statuses and not has_dashboard_address:
                raise UserError(
                    f"The head node of {path} has status {statuses[0]}. Wait for its setup to finish, "
                    f"or repeat the setup with `ray up {path}`, which ends any run on the cluster."
                )
            log_message(f"Using the existing cluster. Changes to its nodes in {path} apply only after `ray up`.")
        elif not _is_unrecorded_head_running(resolved, provider):
            _check_node_requirements(path, config)
            sdk.create_or_update_cluster(str(path), no_restart=True)
        elif not has_dashboard_address:
            raise UserError(
                f"Ray is running on {config['provider']['head_ip']}, but this machine has no record of starting it. "
                f"Set metadata.address in {path} to its dashboard's http://HOST:PORT, or restart it with `ray up`."
            )
    except (UserError, click.ClickException):
        raise
    except Exception as error:  # each provider's SDK has its own exception types
        raise UserError(f"Ray's cluster launcher failed on {path}: {type(error).__name__}: {error}") from error


def _is_unrecorded_head_running(config: dict[str, Any], provider: Any) -> bool:
    """Query the head of a `local` provider over SSH, since Ray records its nodes only in a temporary local file."""
    if config["provider"]["type"] != "local" or "head_ip" not in config["provider"]:
        return False
    use_internal_ip = config["provider"].get("use_internal_ips", False)
    runner = provider.get_command_runner(
        "", config["provider"]["head_ip"], config["auth"], config["cluster_name"], subprocess, use_internal_ip
    )
    output = runner.run("pgrep -lx gcs_server || true", with_output=True)
    return bool(re.search(rb"\d+ gcs_server", output))


def _check_node_requirements(path: Path, config: dict[str, Any]) -> None:
    """Raise UserError for a missing `file_mounts` source or `ImageId`, before any instance is started."""
    for remote_path, local_path in config.get("file_mounts", {}).items():
        if not Path(local_path).expanduser().exists():
            raise UserError(f"{path}: file_mounts copies {local_path} to {remote_path}, but it does not exist.")
    if config["provider"]["type"] != "aws":
        return
    for name, node_type in config.get("available_node_types", {}).items():
        node = node_type.get("node_config", {})
        has_image = node.get("ImageId", "").lower() not in ("", "latest_dlami") or "LaunchTemplate" in node
        if GPU_INSTANCE_TYPE.match(node.get("InstanceType", "")) and not has_image:
            raise UserError(
                f"{path}: node type {name!r} has no ImageId, and the driver in Ray's default AMI cannot run CUDA 13.",
                *_format_ami_advice(config),
            )


def _format_ami_advice(config: dict[str, Any]) -> list[str]:
    region = config["provider"].get("region", "REGION")
    return [
        "Set ImageId to an AMI with Docker and NVIDIA driver 580 or later. To look up AWS's Deep Learning AMI:",
        f"  aws ssm get-parameter --region {region} --name {AMI_PARAMETER} --query Parameter.Value --output text",
    ]
