"""A linear layer whose weight is packed once and then applied at every time step."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional

from .functional import concatenate_transposed, defer_gradients
from .matmul_cache import apply_cached

# On x86, oneDNN has twice the float32 throughput of torch's default BLAS, and accepts prepacked weights.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def count_padding_rows(row_count: int) -> int:
    """oneDNN compiles and caches a kernel per shape, so row counts are rounded up to a few sizes."""
    return -row_count % max(8, 1 << max(row_count.bit_length() - 4, 0))


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_cuda or not _HAS_ONEDNN:
        return functional.linear(x, weight, bias)
    padded = _concatenate_rows([x], count_padding_rows(len(x)))
    return torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")[: len(x)]


def _pack_weight(weight: Tensor) -> Tensor:
    if weight.is_cuda or not _HAS_ONEDNN:
        return weight
    contiguous = weight if weight.is_contiguous() else concatenate_transposed([weight.t()])
    return torch.ops.mkldnn._reorder_linear_weight(contiguous, 128)


def _concatenate_rows(parts: Sequence[Tensor], padding_row_count: int) -> Tensor:
    if padding_row_count:
        parts = [*parts, parts[0].new_zeros(padding_row_count, parts[0].shape[1])]
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


class _BackwardState:
    """The autograd graph references only this, so the forward pass's packed weight is freed."""

    def __init__(self, weight: Tensor, has_bias: bool, pack: bool) -> None:
        self.weight, self.has_bias, self.pack = weight.t(), has_bias, pack
        self.calls: list[tuple[Tensor, Tensor]] = []  # each call's input and output gradient
        self.packed_weight: Tensor | None = None

    def compute_input_gradient(self, grad: Tensor) -> Tensor:
        if self.packed_weight is None:
            self.packed_weight = _pack_weight(self.weight) if self.pack else self.weight
        return _apply_linear(grad, self.packed_weight)

    def compute_parameter_gradients(self) -> tuple[Tensor | None, ...]:
        """Use one matrix product over all time steps, which is far faster than one for each."""
        if not self.calls:
            return None, None
        inputs, grads = zip(*self.calls)
        self.calls, self.packed_weight = [], None
        if inputs[0].is_cuda:
            x, grad = _concatenate_rows(inputs, 0), _concatenate_rows(grads, 0).t()
        else:  # oneDNN is 20% slower when it transposes its left operand itself
            padding_row_count = count_padding_rows(sum(map(len, inputs)))
            x, grad = _concatenate_rows(inputs, padding_row_count), concatenate_transposed(grads, padding_row_count)
        del inputs, grads
        d_weight = _apply_linear(grad, x.t()) if x.dtype == torch.float32 else grad @ x
        return d_weight, grad.sum(1) if self.has_bias else None


class PackedLinear:
    """`x @ weight.T + bias`, valid for one batch. Set `pack` if it is called repeatedly."""

    def __init__(self, weight: Tensor, bias: Tensor | None, pack: bool) -> None:
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.pack, self.parameters = pack, (weight, bias)
        self.is_differentiable = torch.is_grad_enabled()
        self.backward_state = _BackwardState(self.weight, bias is not None, pack)

    @cached_property
    def gradient_placeholder(self) -> Tensor:
        """Created at the first call, so that autograd computes the gradients as soon as it returns to that call."""
        return defer_gradients(self.backward_state.compute_parameter_gradients, *self.parameters)

    @cached_property
    def forward_weight(self) -> Tensor:
        return _pack_weight(self.weight) if self.pack else self.weight

    def forward(self, x: Tensor) -> Tensor:
        return apply_cached(self.weight, x, lambda rows: _apply_linear(rows, self.forward_weight, self.bias))

    def __call__(self, x: Tensor) -> Tensor:
        if x.dim() != 2:
            return self(x.flatten(0, -2)).unflatten(0, x.shape[:-1])
        if self.is_differentiable and torch.is_grad_enabled():
            return _PackedLinearFunction.apply(x, self.gradient_placeholder, self)
        return self.forward(x)


class _PackedLinearFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, _: Tensor, layer: PackedLinear) -> Tensor:
        ctx.state = layer.backward_state
        ctx.save_for_backward(x)
        return layer.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        if ctx.needs_input_grad[1]:
            ctx.state.calls.append((ctx.saved_tensors[0].detach(), grad))
        return ctx.state.compute_input_gradient(grad) if ctx.needs_input_grad[0] else None, None, None


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return PackedLinear(self.weight, self.bias, pack=False)(input)

    def pack_weight(self) -> PackedLinear:
        """For a layer applied at every step, in teacher forcing as in decoding."""
        return PackedLinear(self.weight, self.bias, pack=True)

    def pack_for_decoding(self) -> PackedLinear:
        """For a layer that decoding applies at every step, but teacher forcing only once."""
        return PackedLinear(self.weight, self.bias, pack=not torch.is_grad_enabled())
