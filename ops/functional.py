"""Differentiable operations: a fused kernel on the CPU, and plain torch on a GPU, where CUDA graphs hide launches."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function

from ..contention import get_spin_throttle
from . import kernels

MASKED_LOGIT = -1e4  # replaces log 0, because minus infinity gives NaN gradients


def launch_kernel(kernel: Callable[..., None], *args: Any) -> None:
    """Call a Numba kernel on tensors, with torch's thread count. Outputs must be contiguous."""
    thread_count = torch.get_num_threads()
    limit = 1 if get_spin_throttle().has_one_free_core else numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    numba.set_num_threads(min(thread_count, limit))
    if torch.get_num_threads() != thread_count:  # starting Numba's pool resets the OpenMP setting that both share
        torch.set_num_threads(thread_count)
    kernel(*[_to_array(arg) if isinstance(arg, Tensor) else arg for arg in args])


def _to_array(tensor: Tensor) -> Any:
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def create_length_mask(lengths: Tensor, max_length: int) -> Tensor:
    """[B] -> bool [B, max_length], true at the first `lengths` positions."""
    return torch.arange(max_length, device=lengths.device) < lengths[:, None]


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """[..., N, D] and [..., N] -> [..., D], which is zero where `mask` is all false."""
    weights = (mask / mask.sum(-1, keepdim=True).clamp(min=1)).to(values)
    return (values * weights[..., None]).sum(-2)


class _LstmCell(Function):
    @staticmethod
    def forward(ctx: Any, input_gates: Tensor, recurrent_gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        hidden, next_cell = cell.new_empty(cell.shape), cell.new_empty(cell.shape)
        launch_kernel(kernels.compute_lstm_cell, input_gates, recurrent_gates, cell, hidden, next_cell)
        ctx.save_for_backward(input_gates, recurrent_gates, cell)
        return hidden, next_cell

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor, d_next_cell: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        input_gates, _, cell = inputs = ctx.saved_tensors
        d_gates, d_cell = input_gates.new_empty(input_gates.shape), cell.new_empty(cell.shape)
        launch_kernel(kernels.compute_lstm_cell_gradients, *inputs, d_hidden, d_next_cell, d_gates, d_cell)
        return d_gates, d_gates, d_cell


def apply_lstm_cell(gates: Tensor, recurrent_gates: Tensor | None, cell: Tensor) -> tuple[Tensor, Tensor]:
    """One or two summands of the gates [R, 4H], in torch's order, and `cell` [R, H] -> the hidden state and cell."""
    if recurrent_gates is None:  # on a CPU, the backward pass retains only one row of zeros
        recurrent_gates = torch.zeros_like(gates) if cell.is_cuda else gates.new_zeros(gates.shape[1]).expand_as(gates)
    if cell.is_cuda:
        return torch.ops.aten._thnn_fused_lstm_cell(gates, recurrent_gates, cell)[:2]
    return _LstmCell.apply(gates, recurrent_gates, cell)


class _SelectRows(Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, source.shape
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if grad.is_cuda:
            return grad.new_zeros(ctx.shape, dtype=torch.float32).index_add_(0, ctx.index, grad.float()).to(grad), None
        total = grad.new_empty(ctx.shape)
        launch_kernel(kernels.sum_rows, grad.reshape(len(grad), -1), ctx.index, total.view(len(total), -1))
        return total, None


def select_rows(source: Tensor, index: Tensor) -> Tensor:
    """Return `source[index]`, with gradients summed in float32: bfloat16 would round away a frequent row's terms."""
    needs_gradient, flat_index = source.requires_grad and torch.is_grad_enabled(), index.reshape(-1)
    rows = _SelectRows.apply(source, flat_index) if needs_gradient else source.index_select(0, flat_index)
    return rows if index.dim() == 1 else rows.view(*index.shape, *source.shape[1:])


def map_unique(function: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    """Return `function(ids)`, which on the CPU is evaluated once for each distinct id."""
    if ids.is_cuda:
        return function(ids)
    unique_ids, inverse = ids.unique(return_inverse=True)
    return select_rows(function(unique_ids), inverse)


class _GatherLogProbs(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        log_normalizers, means = torch.empty(len(logits)), torch.empty(len(logits))
        launch_kernel(kernels.compute_log_normalizers, logits, log_normalizers, means)
        ctx.save_for_backward(logits, log_normalizers, rows, columns)
        return logits[rows, columns] - log_normalizers[rows], (means - log_normalizers)[rows]

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor, d_mean: Tensor) -> tuple[Tensor, None, None]:
        grad = ctx.saved_tensors[0].new_empty(ctx.saved_tensors[0].shape)
        launch_kernel(kernels.compute_log_prob_gradients, *ctx.saved_tensors, d_log_probs, d_mean, grad)
        return grad, None, None


def gather_log_probs(logits: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-softmax of `logits` [P, V] at K indices, and the mean of each index's row. Both are float32 [K].

    On a GPU no prefix is shared, so `rows` counts from 0 to P.
    """
    if logits.is_cuda:
        log_probs = logits.log_softmax(1, dtype=torch.float32)
        return log_probs.gather(1, columns[:, None])[:, 0], log_probs.mean(1)
    return _GatherLogProbs.apply(logits, rows, columns)


def compute_softmax(logits: Tensor) -> Tensor:
    """[R, V] -> float32 [R, V], without a gradient."""
    if logits.is_cuda:
        return logits.softmax(1, dtype=torch.float32)
    out = torch.empty(logits.shape)
    launch_kernel(kernels.compute_softmax, logits, out)
    return out


def sample_tokens(probabilities: Tensor, rows: Tensor | None, uniforms: Tensor) -> Tensor:
    """Sample a column for each of `rows` (or each row) by inverse transform. A negative uniform selects the mode."""
    if probabilities.is_cuda:
        cumulative, modes = probabilities.cumsum(1), probabilities.argmax(1)
        if rows is not None:
            cumulative, modes = cumulative[rows], modes[rows]
        sampled = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]
        return torch.where((uniforms < 0) | (sampled == cumulative.shape[1]), modes, sampled)
    out = torch.empty(len(uniforms), dtype=torch.int64)
    launch_kernel(kernels.sample_tokens, probabilities, torch.arange(len(out)) if rows is None else rows, uniforms, out)
    return out


def concatenate_transposed(parts: Sequence[Tensor], padding_row_count: int = 0) -> Tensor:
    """Return `torch.cat(parts).T` on the CPU, contiguous and followed by `padding_row_count` columns of zeros."""
    *offsets, row_count = accumulate(map(len, parts), initial=0)
    out = parts[0].new_empty(parts[0].shape[1], row_count + padding_row_count)
    out[:, row_count:] = 0
    for offset, part in zip(offsets, parts):
        launch_kernel(kernels.write_transposed, part, offset, out)
    return out


@cache
def _get_hash_factors(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-(2**63), 2**63, count)


def hash_rows(x: Tensor) -> np.ndarray:
    """[R, D] on the CPU -> int64 [R]. Two rows that differ in any bit collide with a probability below 2 ** -48."""
    bits, out = x.detach().contiguous().view(torch.int16), np.empty(len(x), np.int64)
    launch_kernel(kernels.hash_rows, bits, _get_hash_factors(bits.shape[1]), out)
    return out


class _Dropout(Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, seed: int, probability: float) -> Tensor:
        ctx.mask_arguments = seed, probability
        out = source.new_empty(source.shape)
        launch_kernel(kernels.apply_dropout, source.flatten(0, -2), seed, probability, out.flatten(0, -2))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, *ctx.mask_arguments), None, None


class Dropout(nn.Dropout):
    """On the CPU the mask is a hash of one seed, which is far faster than torch's generator."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda or not (self.training and self.p):
            return super().forward(input)
        return _Dropout.apply(input, int(torch.randint(2**32, ())), self.p)


class _DeferGradients(Function):
    @staticmethod
    def forward(ctx: Any, compute_gradients: Callable[[], tuple[Tensor | None, ...]], *tensors: Any) -> Tensor:
        ctx.compute_gradients = compute_gradients
        ctx.set_materialize_grads(False)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.compute_gradients()


def defer_gradients(compute_gradients: Callable[[], tuple[Tensor | None, ...]], *tensors: Tensor | None) -> Tensor:
    """Return an autograd placeholder for `tensors`, which every time step reads.

    Each step takes the placeholder as an input and records its gradient terms. Autograd reaches the placeholder
    after all steps, and `compute_gradients` then returns the gradient of each tensor in one call.
    """
    return _DeferGradients.apply(compute_gradients, *tensors)
