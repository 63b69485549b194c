"""AdamW's state and step, in two forms. Both keep master weights in float32."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.optim.adamw import adamw

from ..ops.flat_parameters import FlatParameters
from ..ops.functional import launch_kernel
from ..ops.intrinsics import f32, hash_to_uniform, load_float32, round_to_storage
from ..ops.kernels import Array, inline_function, parallel_kernel

BETA1, BETA2, EPSILON = 0.9, 0.99, 1e-8
BLOCK_SIZE = 4096  # elements per parallel task


class FusedAdamW:
    """Torch's fused step, in its functional form, which does not import the compiler. The gradient is one tensor."""

    def __init__(self, parameters: FlatParameters) -> None:
        self.flat, self.master = parameters.flat, parameters.flat.float()
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(self.master), torch.zeros_like(self.master)
        self.step_count = self.master.new_zeros(())

    def get_master_weights(self) -> Tensor:
        return self.master

    def assign_weights(self, indices: slice, values: Tensor) -> None:
        self.flat[indices] = self.master[indices].copy_(values)

    def update_ema(self, ema: Tensor, weight: float) -> None:
        ema.lerp_(self.master, weight)

    def sum_squares(self, gradients: Sequence[Tensor]) -> Tensor:
        return gradients[0].dot(gradients[0])

    def step(
        self, gradients: Sequence[Tensor], grad_scale: Tensor, is_skipped: Tensor, lr: float, decay: float
    ) -> None:
        adamw(
            [self.master], list(gradients), [self.exp_avg], [self.exp_avg_sq], [], [self.step_count], fused=True,
            grad_scale=grad_scale, found_inf=is_skipped, lr=lr, beta1=BETA1, beta2=BETA2, weight_decay=decay,
            eps=EPSILON, amsgrad=False, maximize=False,
        )  # fmt: skip
        self.flat.copy_(self.master)
        torch.autograd.graph.increment_version(self.flat)  # in float32 they are one tensor, and `copy_` is a no-op


class Bf16AdamW:
    """For bfloat16 on a CPU: 8 bytes per weight instead of 14, in one pass.

    A working weight is the high half of its float32 master, and `low_bits` holds the other 16 bits. The moments are
    bfloat16. The gradient is one flat tensor, or one tensor for each parameter.
    """

    def __init__(self, parameters: FlatParameters) -> None:
        self.flat, self.offsets = parameters.flat, [indices.start for indices in parameters.slices.values()]
        self.low_bits, self.step_count = torch.zeros_like(self.flat, dtype=torch.int16), torch.zeros(())
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(self.flat), torch.zeros_like(self.flat)

    def get_master_weights(self) -> Tensor:
        master = torch.empty(len(self.flat))
        launch_kernel(_join_weights, self.flat, self.low_bits, master)
        return master

    def assign_weights(self, indices: slice, values: Tensor) -> None:
        launch_kernel(_split_weights, values.float(), self.flat[indices], self.low_bits[indices])
        torch.autograd.graph.increment_version(self.flat)

    def update_ema(self, ema: Tensor, weight: float) -> None:
        launch_kernel(_update_ema, self.flat, self.low_bits, f32(weight), ema)

    def sum_squares(self, gradients: Sequence[Tensor]) -> Tensor:
        sums = [np.empty(-(-gradient.numel() // BLOCK_SIZE), f32) for gradient in gradients]
        for gradient, out in zip(gradients, sums):
            launch_kernel(_sum_squares, gradient.flatten(), out)
        return torch.from_numpy(np.concatenate(sums)).sum()

    def step(
        self, gradients: Sequence[Tensor], grad_scale: Tensor, is_skipped: Tensor, lr: float, decay: float
    ) -> None:
        if is_skipped:
            return
        step = int(self.step_count.add_(1))
        factors = 1 / float(grad_scale), 1 - lr * decay, lr / (1 - BETA1**step), 1 / math.sqrt(1 - BETA2**step)
        for offset, gradient in zip(self.offsets, gradients):
            state = (part[offset:] for part in (self.flat, self.low_bits, self.exp_avg, self.exp_avg_sq))
            launch_kernel(_apply_step, gradient.flatten(), *state, step * 0x9E3779B9 + offset, *map(f32, factors))
        torch.autograd.graph.increment_version(self.flat)  # torch does not track a kernel's writes


@inline_function
def _join_bits(high_bits: np.int16, low_bits: np.int16) -> np.float32:
    return np.int32((np.int32(high_bits) << 16) + np.int32(low_bits)).view(f32)


@inline_function
def _split_bits(value: np.float32) -> tuple[np.int16, np.int16]:
    """Return the nearest bfloat16 and the signed remainder."""
    bits = f32(value).view(np.int32)
    return np.int16(np.int32(bits + 0x8000) >> 16), np.int16(bits)


@parallel_kernel
def _join_weights(high_bits: Array, low_bits: Array, out: Array) -> None:
    for j in prange(len(out)):
        out[j] = _join_bits(high_bits[j], low_bits[j])


@parallel_kernel
def _update_ema(high_bits: Array, low_bits: Array, weight: float, ema: Array) -> None:
    for j in prange(len(ema)):
        ema[j] += weight * (_join_bits(high_bits[j], low_bits[j]) - ema[j])


@parallel_kernel
def _split_weights(master: Array, high_bits: Array, low_bits: Array) -> None:
    for j in prange(len(master)):
        high_bits[j], low_bits[j] = _split_bits(master[j])


@parallel_kernel
def _sum_squares(gradient: Array, out: Array) -> None:
    for block in prange(len(out)):
        part, total = gradient[block * BLOCK_SIZE : (block + 1) * BLOCK_SIZE], f32(0)
        for j in range(len(part)):
            total += load_float32(part[j]) * load_float32(part[j])
        out[block] = total


@parallel_kernel
def _apply_step(
    gradient: Array, high_bits: Array, low_bits: Array, exp_avg: Array, exp_avg_sq: Array, seed: int,
    scale: float, decay_factor: float, step_size: float, bias_correction: float,
) -> None:  # fmt: skip
    for block in prange(-(-len(gradient) // BLOCK_SIZE)):
        start = block * BLOCK_SIZE
        part, high, low, m, v = (
            gradient[start : start + BLOCK_SIZE],
            high_bits[start:],
            low_bits[start:],
            exp_avg[start:],
            exp_avg_sq[start:],
        )
        counter = np.uint32(seed + np.int64(start))
        for j in range(len(part)):
            grad = load_float32(part[j]) * scale
            mean = f32(BETA1) * load_float32(m[j]) + f32(1 - BETA1) * grad
            square = f32(BETA2) * load_float32(v[j]) + f32(1 - BETA2) * grad * grad
            update = step_size * mean / (np.sqrt(square) * bias_correction + f32(EPSILON))
            high[j], low[j] = _split_bits(_join_bits(high[j], low[j]) * decay_factor - update)
            m[j] = round_to_storage(mean, m)
            # The second moment changes by less than bfloat16's resolution, so it is rounded stochastically.
            noise = np.int32(hash_to_uniform(np.uint32(counter + np.uint32(j))) * f32(0x10000))
            v[j] = np.int32(f32(square).view(np.int32) + noise) >> 16
