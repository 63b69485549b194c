"""Cluster-launcher files. Ray's launcher is real; its node provider and SSH connections are mocks."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jsonschema
import pytest
import ray
import yaml
from click.testing import CliRunner
from packaging.specifiers import SpecifierSet
from ray.autoscaler import tags
from ray.autoscaler._private import commands, providers
from ray.autoscaler._private.local.node_provider import LocalNodeProvider
from ray.autoscaler.node_provider import NodeProvider

from duelcap.commands import cli
from duelcap.runtime import jobs, jobs_client, provisioning
from duelcap.runtime.staging import PACKAGE_DIRECTORY

EXAMPLE_PATH = PACKAGE_DIRECTORY / "configs/clusters/aws-gpu.yaml"
LISTENER_SCRIPT = "import socket, sys, time; s = socket.create_server(('127.0.0.1', int(sys.argv[1]))); time.sleep(600)"


@pytest.fixture(autouse=True)
def node_provider(monkeypatch, tmp_path):
    """Replace Ray's AWS provider, so no boto3 client is created, and its SSH setup of a node."""

    class InMemoryProvider(NodeProvider):
        nodes = {}  # noqa: RUF012
        created_count = 0

        def non_terminated_nodes(self, tag_filters):
            return [node for node, node_tags in self.nodes.items() if tag_filters.items() <= node_tags.items()]

        def node_tags(self, node_id):
            return self.nodes[node_id]

        def set_node_tags(self, node_id, node_tags):
            self.nodes[node_id] |= node_tags

        def create_node(self, node_config, node_tags, count):
            InMemoryProvider.created_count += 1
            self.nodes[f"node-{self.created_count}"] = dict(node_tags)

        def terminate_node(self, node_id):
            del self.nodes[node_id]

    def set_up_node(node_id, provider, **_):
        provider.set_node_tags(node_id, {tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE})
        return mock.Mock(exitcode=0)

    monkeypatch.setitem(providers._NODE_PROVIDERS, "aws", lambda _: InMemoryProvider)
    monkeypatch.setattr(providers, "_provider_instances", {})
    monkeypatch.setattr(commands, "NodeUpdaterThread", mock.Mock(side_effect=set_up_node))
    monkeypatch.setattr(commands, "try_logging_config", mock.Mock())
    monkeypatch.setattr(commands, "_add_auth_token_file_mount", lambda *_: (None, None))
    monkeypatch.setattr(commands.usage_lib, "show_usage_stats_prompt", mock.Mock())
    monkeypatch.setattr(provisioning, "find_spec", mock.Mock())
    monkeypatch.setattr(jobs, "JobsClient", mock.MagicMock())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # Ray caches resolved configurations there
    for variable in ("HOME", "RAY_TMPDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    return InMemoryProvider


@pytest.fixture
def launcher_path(tmp_path):
    """Return the path of a copy of the AWS example with its placeholders replaced."""
    (tmp_path / "duelcap-wheels").mkdir()
    (tmp_path / "aws.yaml").write_text(EXAMPLE_PATH.read_text().replace("YOUR-ID", "0123abcd"))
    return tmp_path / "aws.yaml"


def invoke_launch(path, *arguments):
    return CliRunner().invoke(cli, ["launch", f"--cluster={path}", *arguments])


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(("old", "new"), [("VolumeSize: 200", "VolumeSize: 300"), ("ssh_user: ubuntu", "ssh_user: me")])
def test_launch_creates_head_only_once(node_provider, launcher_path, old, new):
    result = invoke_launch(launcher_path)
    assert result.exit_code == 0, result.output
    assert list(node_provider.nodes) == ["node-1"]
    replace_text(launcher_path, old, new)
    result = invoke_launch(launcher_path)
    assert result.exit_code == 0 and "`ray up`" in result.stderr
    assert list(node_provider.nodes) == ["node-1"] and commands.NodeUpdaterThread.call_count == 1
    assert jobs.JobsClient().__enter__().submit_job.call_count == 2
    # Control: Ray's own launcher does replace the head after this edit.
    provisioning.sdk.create_or_update_cluster(str(launcher_path), no_restart=True)
    assert list(node_provider.nodes) == ["node-2"]


def test_launch_reports_failed_head_without_replacing_it(node_provider, launcher_path):
    node_provider.nodes["head"] = {tags.TAG_RAY_NODE_KIND: "head", tags.TAG_RAY_NODE_STATUS: tags.STATUS_UPDATE_FAILED}
    result = invoke_launch(launcher_path)
    assert result.exit_code == 1 and "status update-failed" in result.stderr
    assert list(node_provider.nodes) == ["head"]


def test_failed_head_lookup_creates_no_node(node_provider, launcher_path):
    node_provider.non_terminated_nodes = mock.Mock(side_effect=LookupError("Unable to locate credentials"))
    result = invoke_launch(launcher_path)
    assert result.exit_code == 1 and "Unable to locate credentials" in result.stderr
    assert not node_provider.created_count


@pytest.mark.parametrize(("ssh_output", "exit_code", "setup_count"), [(b"", 0, 1), (b"71 gcs_server\r\n", 1, 0)])
def test_local_provider_does_not_restart_unrecorded_head(tmp_path, monkeypatch, ssh_output, exit_code, setup_count):
    runner = mock.Mock(**{"run.return_value": ssh_output})
    get_runner = mock.create_autospec(LocalNodeProvider.get_command_runner, return_value=runner)
    monkeypatch.setattr(LocalNodeProvider, "get_command_runner", get_runner)
    provider = {"type": "local", "head_ip": "127.0.0.1", "worker_ips": []}
    config = {"cluster_name": "lab", "provider": provider, "auth": {"ssh_user": "me"}, "metadata": {"address": "local"}}
    (tmp_path / "lab.yaml").write_text(yaml.safe_dump(config))
    result = invoke_launch(tmp_path / "lab.yaml", "--run=/shared/run")
    assert (result.exit_code, commands.NodeUpdaterThread.call_count) == (exit_code, setup_count), result.output
    assert "address=local is not used" in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ami-0123abcd", "ami-YOUR-ID", "aws ssm get-parameter --region us-west-2"),
        ("ImageId: *image", "", "'gpu' has no ImageId"),
        ("fs-0123abcd", "fs-YOUR-ID", "placeholder fs-YOUR-ID"),
        ("~/duelcap-wheels", "~/missing", "~/missing to /tmp/wheels, but it does not exist"),
        ("cluster_name:", "actors: 3\ncluster_name:", "'actors' was unexpected"),
        ("\nmax_workers: 1", "\nmax_workers: many", "at max_workers: 'many'"),
        ("  region:", "  region: eu-west-1\n  region:", "repeats the key 'provider.region'"),
    ],
)
def test_launch_rejects_invalid_launcher_file_before_provisioning(node_provider, launcher_path, old, new, message):
    replace_text(launcher_path, old, new)
    result = invoke_launch(launcher_path)
    assert result.exit_code == 1 and message in result.stderr and str(launcher_path) in result.stderr
    assert not node_provider.created_count


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--recipe=nothing", "Unknown recipe"),
        ("--set=sead=1", "Unknown setting 'sead'"),
        ("--corpus=coco", "must be absolute"),
        ("--set=start_from=runs/first", "start_from is runs/first"),
    ],
)
def test_launch_rejects_invalid_option_before_provisioning(node_provider, launcher_path, argument, message):
    assert message in invoke_launch(launcher_path, argument).stderr
    assert not node_provider.created_count


def test_missing_boto3_error_names_aws_extra(launcher_path):
    provisioning.find_spec.return_value = None
    result = invoke_launch(launcher_path)
    assert result.exit_code == 1 and "duelcap[aws]" in result.stderr


def test_aws_example_passes_ray_schema():
    jsonschema.validate(yaml.safe_load(EXAMPLE_PATH.read_text()), json.loads(provisioning.SCHEMA_PATH.read_text()))


def test_aws_example_image_matches_supported_versions():
    config = yaml.safe_load(EXAMPLE_PATH.read_text())
    ray_version, python_minor = re.fullmatch(r"rayproject/ray:(.*)-py3(\d+)-cu130", config["docker"]["image"]).groups()
    python_requires = re.search(r"python_requires = (.*)", (PACKAGE_DIRECTORY / "setup.cfg").read_text())[1]
    assert ray_version.split(".")[:2] == ray.__version__.split(".")[:2]
    assert f"3.{python_minor}" in SpecifierSet(python_requires)


def test_aws_example_mounts_absolute_paths():
    config = yaml.safe_load(EXAMPLE_PATH.read_text())
    assert all(Path(path).expanduser().is_absolute() for path in config["file_mounts"].values())


@pytest.fixture
def tunnel_mock(monkeypatch):
    """Replace `ray dashboard` with a process that runs `tunnel_mock.script`."""
    tunnel_mock = mock.Mock(script=LISTENER_SCRIPT, processes=[], commands=[])

    def start_tunnel(command, **options):
        tunnel_mock.commands.append(command)
        port = command[-1].removeprefix("--port=")
        tunnel_mock.processes.append(subprocess.Popen([sys.executable, "-c", tunnel_mock.script, port], **options))
        return tunnel_mock.processes[-1]

    monkeypatch.setattr(jobs_client, "subprocess", mock.Mock(Popen=start_tunnel, DEVNULL=subprocess.DEVNULL))
    monkeypatch.setattr(jobs_client, "create_submission_client", tunnel_mock.create_client)
    monkeypatch.setattr(jobs_client, "RECONNECT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(jobs, "JobsClient", jobs_client.JobsClient)
    return tunnel_mock


def test_jobs_client_reopens_closed_tunnel(tunnel_mock, launcher_path):
    client = tunnel_mock.create_client.return_value
    client.get_job_info.side_effect = [ConnectionResetError(), mock.Mock(status=jobs.JobStatus.SUCCEEDED)]
    client.get_job_logs.return_value = "Finished\n"
    result = invoke_launch(launcher_path)
    assert result.exit_code == 0 and result.stderr.endswith("Finished\n")
    assert [command[-3:-1] for command in tunnel_mock.commands] == [["dashboard", str(launcher_path)]] * 2
    port = tunnel_mock.commands[1][-1].removeprefix("--port=")
    assert tunnel_mock.create_client.call_args.args[0] == f"http://127.0.0.1:{port}"
    assert all(process.poll() is not None for process in tunnel_mock.processes)


def test_status_reports_unreachable_head_without_provisioning(node_provider, tunnel_mock, launcher_path):
    tunnel_mock.script = "pass"
    result = CliRunner().invoke(cli, ["status", "/mnt/shared/runs/a", f"--cluster={launcher_path}"])
    assert result.exit_code == 1 and "Is the cluster up?" in result.stderr
    assert not node_provider.created_count
