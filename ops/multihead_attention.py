"""Multi-head dot-product attention. Each row attends to its own image, or to its own caption's prefix."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from . import kernels
from .functional import MASKED_LOGIT, launch_kernel
from .kernels import HEAD_DIM
from .ragged import RaggedIndex


def _split_heads(x: Tensor) -> Tensor:
    """[G, T, W] -> [G, heads, T, HEAD_DIM]."""
    return x.unflatten(2, (-1, HEAD_DIM)).transpose(1, 2)


class KVCache:
    """`keys_values` is [G, N, 2W]: N keys, each followed by its value, for each of G groups of rows."""

    def __init__(self, keys_values: Tensor) -> None:
        self.keys_values = keys_values

    @cached_property
    def _heads(self) -> tuple[Tensor, ...]:
        return _split_heads(self.keys_values).contiguous().chunk(2, 1)

    def compute_attention(self, query: Tensor, rows: RaggedIndex, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`query` [R, W] and bool `mask` [R, N] -> the output [R, W] and the attention weights [R, heads, N]."""
        if query.is_cuda:
            return self.compute_attention_in_torch(query, rows, mask)
        return _MultiheadAttention.apply(query, self.keys_values, rows, mask)

    def compute_attention_in_torch(self, query: Tensor, rows: RaggedIndex, mask: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._heads
        scores = (_split_heads(rows.group_rows(query)) @ keys.mT).float() * HEAD_DIM**-0.5
        weights = torch.where(rows.group_rows(mask)[:, None], scores, MASKED_LOGIT).softmax(3)
        output = (weights.to(values) @ values).transpose(1, 2).flatten(2)
        return rows.ungroup_rows(output), rows.ungroup_rows(weights.detach().transpose(1, 2))

    def compute_unmasked_attention(self, query: Tensor) -> Tensor:
        """`query` [G, W] has one row for each group, which attends to all N keys."""
        if query.is_cuda:
            keys, values = _split_heads(self.keys_values).chunk(2, 1)
            return functional.scaled_dot_product_attention(_split_heads(query[:, None]), keys, values).flatten(1)
        mask = torch.ones(self.keys_values.shape[:2], dtype=torch.bool)
        return self.compute_attention(query, RaggedIndex(torch.arange(len(query)), len(query)), mask)[0]


class _MultiheadAttention(Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, keys_values: Tensor, rows: RaggedIndex, mask: Tensor) -> tuple[Tensor, Tensor]:
        query, keys_values, ctx.rows = query.contiguous(), keys_values.contiguous(), rows
        weights, out = torch.zeros(len(query), query.shape[1] // HEAD_DIM, mask.shape[1]), torch.empty_like(query)
        launch_kernel(kernels.compute_multihead_attention, query, rows.image_indices, keys_values, mask, weights, out)
        ctx.save_for_backward(query, keys_values, mask, weights)
        ctx.mark_non_differentiable(weights)
        ctx.set_materialize_grads(False)
        return out, weights

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor, Tensor, None, None]:
        d_query, d_keys_values = map(torch.empty_like, ctx.saved_tensors[:2])
        inputs = ctx.rows.offsets, *ctx.saved_tensors, d_out
        launch_kernel(kernels.compute_multihead_attention_gradients, *inputs, d_query, d_keys_values)
        return d_query, d_keys_values, None, None
