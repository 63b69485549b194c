"""Run the GPU branches on a CPU, and check each captured function against the constraints of a CUDA graph."""

from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from duelcap.ops import functional
from duelcap.ops.cuda_graphs import CudaGraphRunner

aten = torch.ops.aten
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def get_signature(values):
    """Return the leaves of `values`, with each tensor replaced by its shape."""
    return tuple(leaf.shape if isinstance(leaf, torch.Tensor) else leaf for leaf in pytree.tree_leaves(values))


class OperationRecorder(TorchDispatchMode):
    """Record operations as graph capture would, and reject those that synchronize with the host."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (aten.index.Tensor, aten.index_put_.default):
            is_synchronizing = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_host_copy = operation is aten.lift_fresh.default and args[0].dim()
            is_synchronizing = is_host_copy or SYNCHRONIZING_TAGS & set(operation.tags)
        assert not is_synchronizing, f"{operation} synchronizes with the host"
        self.operations.append((operation, get_signature((args, kwargs))))
        return operation(*args, **kwargs or {})


def compute_lstm_cell(input_gates, recurrent_gates, cell):
    """Replace `_thnn_fused_lstm_cell`, which torch implements only for CUDA."""
    input_gate, forget_gate, candidate, output_gate = (input_gates + recurrent_gates).chunk(4, 1)
    next_cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * next_cell.tanh(), next_cell


@contextmanager
def use_fake_cuda():
    """Yield the name of the device on which to build models."""
    traces_by_graph = defaultdict(list)

    def trace_call(runner, *args):
        host_read = mock.Mock(side_effect=AssertionError("the function copies a tensor to the host"))
        with (
            mock.patch.multiple(torch.Tensor, numpy=host_read, tolist=host_read, cpu=host_read),
            OperationRecorder() as recorder,
        ):
            result = runner.function(*args)
        signature = get_signature(args)
        traces = traces_by_graph[runner, signature]
        traces.append(recorder.operations)
        assert traces[-1] == traces[min(1, len(traces) - 1)], "a replay of the second call would run other operations"
        runner.graphs[signature] = len(traces) > 1
        return result

    with (
        mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False),
        mock.patch.object(aten, "_thnn_fused_lstm_cell", compute_lstm_cell),
        mock.patch.object(functional, "_to_array", side_effect=AssertionError("a Numba kernel received a GPU tensor")),
        mock.patch.object(CudaGraphRunner, "__call__", trace_call),
    ):
        yield "cpu"
