"""Makes torch use the GPU that Ray assigned to a worker."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import UserError


class UnusableGpuError(UserError):
    """Ray assigned a GPU that torch cannot use."""


def activate_assigned_gpu(worker: Mapping[str, Any], peers: Sequence[Mapping[str, Any]] = ()) -> None:
    """Select the worker's GPU, before CUDA is initialised. `worker` and `peers` have the keys `node` and `gpus`.

    As in Ray Train, the GPUs of the peers on this node stay visible, because NCCL's peer-to-peer transport needs them.
    """
    local_peers = [peer for peer in (worker, *peers) if peer["node"] == worker["node"]]
    # Ray leaves every GPU visible to a worker that was assigned none.
    visible_ids = sorted({gpu_id for peer in local_peers for gpu_id in peer["gpus"]}) if worker["gpus"] else []
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible_ids)
    if not visible_ids:
        return
    from ..hardware import try_cuda_device

    gpu_id = worker["gpus"][0]
    if cause := try_cuda_device(visible_ids.index(gpu_id)):
        raise UnusableGpuError(f"Ray assigned GPU {gpu_id} of {socket.gethostname()}, but it is unusable: {cause}")
