"""A module's trainable parameters as views of one tensor, which one kernel updates and one copy broadcasts."""

import torch
from torch import Tensor, nn

ALIGNMENT = 64  # elements; matrix kernels are fastest on aligned tensors


class FlatParameters:
    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.module = module.to(device)
        self.parameters, self.slices, size = dict[str, nn.Parameter](), dict[str, slice](), 0
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                self.parameters[name], self.slices[name] = parameter, slice(size, size + parameter.numel())
                size += parameter.numel() + -parameter.numel() % ALIGNMENT
            else:
                parameter.data = parameter.data.to(dtype)
        self.flat = torch.zeros(size, device=device, dtype=dtype)
        for parameter, view in zip(self.parameters.values(), self.split_views(self.flat).values()):
            parameter.data = view.copy_(parameter.data)

    def split_views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return a view for each trainable parameter into `flat`, which has the layout of `self.flat`."""
        return {name: flat[indices].view(self.parameters[name].shape) for name, indices in self.slices.items()}

    def get_frozen_state(self) -> dict[str, Tensor]:
        """Return the module's buffers and frozen parameters."""
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        return {name: tensor.data for name, tensor in tensors if name not in self.parameters}
