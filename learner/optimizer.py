"""One model's update: the gradient's all-reduce, clipping and the non-finite guard, followed by AdamW's step."""

from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from ..ops.flat_parameters import FlatParameters
from .adamw import Bf16AdamW, FusedAdamW


class Optimizer:
    def __init__(self, parameters: FlatParameters, max_grad_norm: float, is_distributed: bool) -> None:
        """With `is_distributed`, every step sums the gradient over torch.distributed's default group."""
        self.parameters, self.max_grad_norm, self.is_distributed = parameters, max_grad_norm, is_distributed
        is_cpu_bf16 = parameters.flat.is_cpu and parameters.flat.dtype == torch.bfloat16
        self.adamw = Bf16AdamW(parameters) if is_cpu_bf16 else FusedAdamW(parameters)
        self.loss_totals = parameters.flat.new_zeros(2, dtype=torch.float32)  # the summed loss and its term count
        # An all-reduce and a CUDA graph each need the gradient in one persistent buffer.
        self.flat_gradient = torch.zeros_like(self.adamw.exp_avg) if is_distributed or not is_cpu_bf16 else None
        self.gradients: Sequence[Tensor] = []
        if self.flat_gradient is not None:
            self.gradients = list(parameters.split_views(self.flat_gradient).values())

    def reset_state(self) -> None:
        for tensor in (self.adamw.exp_avg, self.adamw.exp_avg_sq, self.adamw.step_count):
            tensor.zero_()

    def backward(self, loss_sum: Tensor, count: Tensor | int) -> None:
        gradients = torch.autograd.grad(loss_sum, list(self.parameters.parameters.values()), materialize_grads=True)
        if self.flat_gradient is None:
            self.gradients = gradients
        else:
            torch._foreach_copy_(list(self.gradients), list(gradients))
        self.loss_totals[0].copy_(loss_sum.detach())
        self.loss_totals[1].fill_(count)

    def step(self, learning_rate: float, weight_decay: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean loss, the gradient's norm, and 1 if the step was skipped, without synchronizing a GPU."""
        gradients = self.gradients if self.flat_gradient is None else [self.flat_gradient]
        for tensor in (self.loss_totals, *gradients) if self.is_distributed else ():
            distributed.all_reduce(tensor)
        count = self.loss_totals[1].clamp(min=1)
        loss, norm = self.loss_totals[0] / count, self.adamw.sum_squares(gradients).sqrt() / count
        is_skipped, grad_scale = (~(loss + norm).isfinite()).float(), count * (norm / self.max_grad_norm).clamp(min=1)
        self.adamw.step(gradients, grad_scale, is_skipped, learning_rate, weight_decay)
        if self.flat_gradient is None:
            self.gradients = []
        return loss, norm, is_skipped
