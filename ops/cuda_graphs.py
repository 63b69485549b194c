"""Replaying work on a GPU as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

MAX_GRAPH_COUNT = 8  # for one function; further shapes run eagerly, since each graph keeps its own memory


class CudaGraphRunner:
    """Runs `function` eagerly on the CPU. On a GPU, the second call with the same shapes captures it for replay.

    The function takes and returns tensors, nested in any way, and must not synchronize with the host. The next
    call overwrites its outputs.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device, is_enabled: bool) -> None:
        self.function = function
        self.stream = torch.cuda.Stream(device) if is_enabled and device.type == "cuda" else None
        self.graphs: dict[Any, tuple[torch.cuda.CUDAGraph, list[Any], Any] | None] = {}

    def __call__(self, *args: Any) -> Any:
        if self.stream is None:
            return self.function(*args)
        leaves, structure = pytree.tree_flatten(args)
        key = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if key not in self.graphs:
            if len(self.graphs) < MAX_GRAPH_COUNT:
                self.graphs[key] = None
            # Libraries initialize on the first use of a stream, which is not allowed during capture.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                result = self.function(*args)
            torch.cuda.synchronize()
            return result
        entry = self.graphs[key]
        if entry is None:
            graph = torch.cuda.CUDAGraph()
            inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                result = self.function(*pytree.tree_unflatten(inputs, structure))
            entry = self.graphs[key] = graph, inputs, result
        graph, inputs, result = entry
        for static, leaf in zip(inputs, leaves):
            if isinstance(leaf, Tensor):
                static.copy_(leaf)
        graph.replay()
        return result
