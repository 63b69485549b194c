"""GPU assignment and the validator's placement, against mocks of CUDA and of Ray's node table."""

import os
from unittest import mock

import pytest
import torch

from duelcap import hardware
from duelcap.runtime.gpu_assignment import UnusableGpuError, activate_assigned_gpu
from duelcap.runtime.resources import HEAD_RESOURCE, select_validator_labels

LEARNERS = [{"node": "a", "gpus": ["3"]}, {"node": "b", "gpus": ["0"]}, {"node": "a", "gpus": ["1"]}]


@pytest.fixture(autouse=True)
def four_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")


@pytest.mark.parametrize(("worker", "peers", "expected_ids", "expected_indices"), [
    (LEARNERS[0], LEARNERS, "1,3", [1]),
    (LEARNERS[1], LEARNERS, "0", [0]),
    (LEARNERS[2], LEARNERS, "1,3", [0]),
    (LEARNERS[0], [], "3", [0]),
    ({"node": "a", "gpus": []}, [], "", []),
])  # fmt: skip
def test_activation_keeps_gpus_of_local_peers_visible(worker, peers, expected_ids, expected_indices):
    with mock.patch.object(hardware, "try_cuda_device", return_value=None) as try_cuda_device:
        activate_assigned_gpu(worker, peers)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == expected_ids
    assert [call.args[0] for call in try_cuda_device.call_args_list] == expected_indices


@pytest.mark.parametrize(("is_built", "message", "expected_type", "expected_cause"), [
    (False, "", UnusableGpuError, "GPU 3 .* is a CPU build"),
    (True, "The NVIDIA driver on your system is too old (found version 12040).", UnusableGpuError, "driver .* too old"),
    (True, "CUDA error: no kernel image is available\nCompile with", UnusableGpuError, "no kernel image is available$"),
    (True, "CUDA error: out of memory", RuntimeError, "out of memory"),
])  # fmt: skip
def test_activation_error_names_cause_of_unusable_gpu(monkeypatch, is_built, message, expected_type, expected_cause):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=RuntimeError(message)))
    with pytest.raises(expected_type, match=expected_cause):
        activate_assigned_gpu(LEARNERS[0])


@pytest.mark.parametrize(("head", "worker", "num_gpus", "expected"), [
    ({}, {"CPU": 8}, 0, "!in(head)"),
    ({"CPU": 2}, {"CPU": 8}, 0, "!in(head)"),
    ({"CPU": 8, "GPU": 1}, {"CPU": 8}, 0.1, "!in(worker)"),
    ({"CPU": 1}, None, 0, None),
    ({}, None, 0, "!in(head)"),
])  # fmt: skip
def test_validator_labels_prefer_suitable_worker_nodes(head, worker, num_gpus, expected):
    nodes = [
        {"NodeID": "head", "Alive": True, "Resources": head | {HEAD_RESOURCE: 1}},
        {"NodeID": "worker", "Alive": worker is not None, "Resources": worker or {"CPU": 8}},
    ]
    assert select_validator_labels(nodes, num_gpus).get("ray.io/node-id") == expected
