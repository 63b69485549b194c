"""Additive attention over keys and values that all rows of an image share."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import kernels
from .functional import MASKED_LOGIT, create_length_mask, defer_gradients, launch_kernel
from .linear import PackedLinear
from .ragged import RaggedIndex


class AttentionCache:
    """The keys and values of a batch of images, computed once for all their captions and steps."""

    def __init__(self, query: PackedLinear, keys: Tensor, score_weight: Tensor, values: Tensor, counts: Tensor) -> None:
        self.query, self.counts = query, counts
        self.tensors = keys, score_weight, values
        self.gradients: list[Tensor] = []
        if keys.is_cuda:
            self.mask_bias = torch.where(create_length_mask(counts, keys.shape[1]), 0, MASKED_LOGIT).to(keys)[:, None]
        else:
            self.placeholder = defer_gradients(partial(_pop_gradients, self.gradients, keys.dtype), *self.tensors)

    def __call__(self, hidden: Tensor, rows: RaggedIndex) -> tuple[Tensor, Tensor]:
        """[R, H] -> the attended values [R, D] and the attention weights [R, N]."""
        query = self.query(hidden)
        if not query.is_cuda:
            return _AdditiveAttention.apply(query, self.placeholder, self, rows)
        keys, score_weight, values = self.tensors
        scores = (keys[:, None] + rows.group_rows(query)[:, :, None]).tanh_() @ score_weight
        weights = (scores + self.mask_bias).softmax(2)
        return rows.ungroup_rows(weights @ values), rows.ungroup_rows(weights.detach())


def _pop_gradients(gradients: list[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    d_keys, d_score_weight, d_values = gradients
    gradients.clear()
    return d_keys.to(dtype), d_score_weight.sum(0).to(dtype), d_values.to(dtype)


class _AdditiveAttention(Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, _: Tensor, cache: AttentionCache, rows: RaggedIndex) -> tuple[Tensor, Tensor]:
        values = cache.tensors[2]
        weights, out = torch.zeros(len(query), values.shape[1]), query.new_empty(len(query), values.shape[2])
        inputs = query, rows.image_indices, *cache.tensors, cache.counts
        launch_kernel(kernels.compute_additive_attention, *inputs, weights, out)
        ctx.cache, ctx.rows = cache, rows
        ctx.save_for_backward(query, weights)
        ctx.mark_non_differentiable(weights)
        return out, weights

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        query, weights = ctx.saved_tensors
        cache, d_query = ctx.cache, query.new_empty(query.shape)
        if not cache.gradients:
            keys, score_weight, values = cache.tensors
            cache.gradients += map(torch.zeros, (keys.shape, (len(keys), len(score_weight)), values.shape))
        inputs = query, ctx.rows.offsets, *cache.tensors, cache.counts, weights
        launch_kernel(kernels.accumulate_additive_attention_gradients, *inputs, d_out, d_query, *cache.gradients)
        return d_query, None, None, None
