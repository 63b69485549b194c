"""Encoding images to features. `prepare` and `caption` share this code, so training and inference inputs match."""

from collections.abc import Collection, Sequence
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...errors import UserError
from ..features import Features, compute_grid_boxes, pool_boxes
from .encoder_specs import EncoderSpec
from .pixel_encoder import PIXEL_ENCODER_NAME, ObjectDetector, create_pixel_backbone

BATCH_SIZES = {"cpu": 8, "cuda": 64}
DEFAULT_RESAMPLE = Image.Resampling.BICUBIC  # for a network without a `resample` attribute


class Network(Protocol):
    input_size: int

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Map uint8 [B, input_size, input_size, 3] to two tensors.

        A backbone returns feature maps [B, H, W, D] and pooled vectors [B, D].
        A detector returns zero-padded boxes [B, N, 4] and their counts [B].
        """


class Encoder:
    def __init__(self, backbone: Network, grid: int, detector: Network | None, views: Collection[str]) -> None:
        self.backbone, self.grid, self.detector, self.views = backbone, grid, detector, views
        self.networks = [backbone, detector] if detector else [backbone]
        self.batch_size = BATCH_SIZES["cuda" if torch.cuda.is_available() else "cpu"]

    def resize_image(self, image: Image.Image) -> list[np.ndarray]:
        """Return the input of each network. The image is not cropped, so box coordinates cover all of it."""
        return [
            np.asarray(image.resize((network.input_size,) * 2, getattr(network, "resample", DEFAULT_RESAMPLE)))
            for network in self.networks
        ]

    def list_format1_defects(self) -> list[str]:
        """Return one message per defect of the format-1 features. Call this after encoding an image."""
        return [
            f"The features of this corpus are incorrect: {defect}. Prepare it into a new --out to correct them."
            for network in self.networks
            for defect in sorted(getattr(network, "format1_defects", ()))
        ]

    @torch.no_grad()
    def encode_batch(self, resized: Sequence[list[np.ndarray]]) -> dict[str, Features]:
        inputs = [torch.from_numpy(np.stack(images)) for images in zip(*resized)]
        feature_maps, pooled = self.backbone(inputs[0])
        if self.grid > feature_maps.shape[1]:
            raise UserError(f"--grid {self.grid} exceeds this encoder's feature map size of {feature_maps.shape[1]}")

        def pool_features(boxes: Tensor, counts: Tensor) -> Features:
            regions = pool_boxes(feature_maps, boxes.to(feature_maps.device))
            return Features(pooled.half().cpu(), regions.half().cpu(), counts, boxes)

        cell_boxes = compute_grid_boxes(self.grid).repeat(len(resized), 1, 1)
        grid = pool_features(cell_boxes, torch.full((len(resized),), self.grid**2))
        regions = pool_features(*self.detector(inputs[1])) if self.detector else grid
        return {view: regions if view == "regions" else grid for view in self.views}


def load_encoder(spec: EncoderSpec, views: Collection[str]) -> Encoder:
    """Load the networks that `views` require, verifying their files against the hashes in `spec`."""
    if spec["name"] == PIXEL_ENCODER_NAME:
        backbone: Network = create_pixel_backbone(spec["grid"], spec.get("version", 1))
    else:
        from .pretrained import PretrainedBackbone

        backbone = PretrainedBackbone(spec)
    if "regions" not in views or "detector" not in spec:
        return Encoder(backbone, spec["grid"], None, views)
    if spec["detector"] == PIXEL_ENCODER_NAME:
        return Encoder(backbone, spec["grid"], ObjectDetector(spec["grid"], spec["boxes"]), views)
    from .pretrained import PretrainedDetector

    return Encoder(backbone, spec["grid"], PretrainedDetector(spec), views)
