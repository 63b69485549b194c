"""A pretrained network's own image preprocessing, applied to images that are already stretched to a square."""

import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor


def create_probe_image(side: int) -> Tensor:
    """Return seeded noise, uint8 [1, side, side, 3], on which a network is checked when it is loaded."""
    return torch.randint(256, (1, side, side, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


class Preprocessor:
    """Normalizes on the device if that reproduces `processor`, and otherwise calls `processor` for each batch.

    Format 1 always resampled bicubically and normalized by the mean and standard deviation.
    """

    def __init__(self, processor: Any, device: torch.device, is_format1: bool) -> None:
        self.processor, self.device = processor, device
        self.timm_config = getattr(processor, "data_config", None)
        resample: Any
        if self.timm_config:
            mean, std = self.timm_config["mean"], self.timm_config["std"]
            resample = Image.Resampling[self.timm_config["interpolation"].upper()]
        else:
            mean, std = getattr(processor, "image_mean", None) or 0.0, getattr(processor, "image_std", None) or 1.0
            resample = getattr(processor, "resample", None)
        self.resample = Image.Resampling.BICUBIC if is_format1 or resample is None else Image.Resampling(resample)
        self.mean, self.std = (torch.tensor(values, device=device) * 255 for values in (mean, std))
        self.is_affine = is_format1 or self.is_equivalent_to_processor()

    def __call__(self, pixels: Tensor) -> dict[str, Tensor]:
        """Map uint8 [B, side, side, 3] to the network's keyword arguments."""
        return {"pixel_values": self._normalize_pixels(pixels)} if self.is_affine else self._run_processor(pixels)

    def get_fixed_size(self) -> int | None:
        """Return the side of the square to which the processor resizes or crops, if it has one."""
        if self.timm_config:
            return int(self.timm_config["input_size"][-1])
        if patch_count := getattr(self.processor, "max_num_patches", None):  # SigLIP 2 NaFlex
            return math.isqrt(patch_count) * int(self.processor.patch_size)
        has_center_crop = getattr(self.processor, "do_center_crop", False)
        return self._get_size("crop_size" if has_center_crop else "size", "height")

    def get_native_size(self) -> int | None:
        """Return the side at which the processor passes a square image to the network."""
        return self.get_fixed_size() or self._get_size("size", "shortest_edge", "longest_edge")

    def _get_size(self, attribute: str, *keys: str) -> int | None:
        size = getattr(self.processor, attribute, None) or {}
        return next((side for key in keys if (side := size.get(key))), None)

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        return ((pixels.to(self.device) - self.mean) / self.std).permute(0, 3, 1, 2)

    def _run_processor(self, pixels: Tensor) -> dict[str, Tensor]:
        images = [Image.fromarray(image) for image in pixels.numpy()]
        inputs = self.processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")
        shape, side = inputs["pixel_values"].shape, pixels.shape[1]
        if "spatial_shapes" not in inputs and shape != (len(pixels), 3, side, side):
            raise ValueError(f"its processor pads or tiles a {side} x {side} image to shape {tuple(shape[1:])}")
        return {name: value.to(self.device) for name, value in inputs.items() if isinstance(value, Tensor)}

    def is_equivalent_to_processor(self) -> bool:
        """Return whether normalizing by the mean and standard deviation reproduces the processor."""
        if self.timm_config:
            return True
        pixels = create_probe_image(self.get_native_size() or 224)
        expected, actual = self._run_processor(pixels)["pixel_values"], self._normalize_pixels(pixels)
        return expected.shape == actual.shape and torch.allclose(actual, expected.float(), atol=1e-4)
