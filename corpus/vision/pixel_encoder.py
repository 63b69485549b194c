"""A parameter-free encoder for the synthetic scenes, which measures each cell's colors, outline and size."""

import math
from itertools import cycle

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from ...errors import UserError
from ..features import compute_grid_boxes

PIXEL_ENCODER_NAME = "pixels"
CELL_SIZE = 32
COLORS = {
    "red": (220, 40, 40),
    "green": (30, 150, 60),
    "blue": (40, 80, 220),
    "yellow": (245, 215, 20),
    "purple": (135, 50, 180),
    "orange": (250, 135, 20),
    "pink": (250, 125, 190),
    "brown": (125, 80, 40),
}
BACKGROUNDS = {"white": (255, 255, 255), "black": (15, 15, 15), "grey": (150, 150, 150), "beige": (225, 205, 165)}
OUTLINE_SIZE = 6
SIZE_BIN_COUNT = 8
RANK_COUNT = 3  # objects after the third share its block
OUTLINE_TEMPERATURE = 0.2


def compute_polygon_vertices(vertex_count: int, *radii: float) -> list[tuple[float, float]]:
    angles = [2 * math.pi * index / vertex_count for index in range(vertex_count)]
    return [(math.sin(angle) * radius, -math.cos(angle) * radius) for angle, radius in zip(angles, cycle(radii))]


CROSS_ARM = [(-0.3, -1.0), (0.3, -1.0), (0.3, -0.3)]
ROTATIONS = [(1, 0), (0, 1), (-1, 0), (0, -1)]
SHAPES = {
    "circle": compute_polygon_vertices(24, 1),
    "square": [(-0.9, -0.9), (0.9, -0.9), (0.9, 0.9), (-0.9, 0.9)],
    "triangle": [(0.0, -0.95), (1.0, 0.9), (-1.0, 0.9)],
    "diamond": compute_polygon_vertices(4, 1),
    "star": compute_polygon_vertices(10, 1.05, 0.42),
    "cross": [(x * cos - y * sin, x * sin + y * cos) for cos, sin in ROTATIONS for x, y in CROSS_ARM],
}


def compute_palette_weights(colors: Tensor, palette: dict[str, tuple[int, int, int]]) -> Tensor:
    distances = colors[:, None] - torch.tensor(list(palette.values()))
    return (distances.square().sum(-1) / -2000).softmax(-1)


class PixelBackbone:
    """Version 1. A cell of a 4x4 grid has 64 values: 4 backgrounds, 8 colors, a 6x6 outline, 8 sizes, 8 positions."""

    def __init__(self, grid: int) -> None:
        self.grid, self.input_size = grid, grid * CELL_SIZE

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        batch_size, grid = len(pixels), self.grid
        cells = pixels.view(batch_size, grid, CELL_SIZE, grid, CELL_SIZE, 3)
        cells = cells.permute(0, 1, 3, 5, 2, 4).reshape(-1, 3, CELL_SIZE, CELL_SIZE)
        background_colors = cells[:, :, :1, :1].float()
        masks = (cells - background_colors).abs_().sum(1) > 100
        has_object = masks.flatten(1).any(1)
        cells, masks = cells[has_object].float(), masks[has_object].float()

        color = compute_palette_weights((cells * masks[:, None]).sum((2, 3)) / masks.sum((1, 2))[:, None], COLORS)
        outline, extent = compute_outlines(masks)
        size = (-(((extent[:, None] - torch.linspace(0.3, 1, SIZE_BIN_COUNT)) / 0.15) ** 2)).exp()
        coordinates = torch.cartesian_prod(torch.arange(grid), torch.arange(grid)).view(-1, 2).repeat(batch_size, 1)
        position = functional.one_hot(coordinates[has_object], grid).flatten(1)
        descriptors = torch.cat([2 * color, outline, size / 2, position / 2], dim=1)

        objects = descriptors.new_zeros(len(has_object), descriptors.shape[1])
        objects[has_object] = descriptors
        backgrounds = compute_palette_weights(background_colors.flatten(1), BACKGROUNDS)
        feature_maps = torch.cat([backgrounds, objects], dim=1).view(batch_size, grid, grid, -1)
        # Objects are summed and backgrounds averaged, so that empty cells do not dominate the pooled vector.
        parts = backgrounds.view(batch_size, grid**2, -1).mean(1), objects.view(batch_size, grid**2, -1).sum(1)
        return feature_maps, torch.cat(parts, dim=1)


def compute_outlines(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Map masks [M, H, W] to their resampled bounding-box contents [M, 36] and the boxes' longer sides [M]."""
    if not len(masks):
        return masks.new_zeros(0, OUTLINE_SIZE**2), masks.new_zeros(0)
    projections = torch.stack([masks.amax(1), masks.amax(2)], dim=1)  # [M, x or y, CELL_SIZE]
    low, high = projections.argmax(2) / CELL_SIZE, 1 - projections.flip(2).argmax(2) / CELL_SIZE
    transform = torch.cat([torch.diag_embed(high - low), (low + high - 1)[..., None]], dim=2)
    points = functional.affine_grid(transform, [len(masks), 1, 3 * OUTLINE_SIZE, 3 * OUTLINE_SIZE], align_corners=False)
    resampled = functional.grid_sample(masks[:, None], points, align_corners=False)
    return functional.avg_pool2d(resampled, 3).flatten(1) - 0.5, (high - low).amax(1)


class ObjectBackbone:
    """Version 2. Objects are ranked and pooled into separate blocks, which associates each color with its shape.

    A cell of a 4x4 grid has four blocks of 30 values: its descriptor, and a copy in the block of its rank.
    """

    def __init__(self, grid: int) -> None:
        self.cell_encoder, self.grid, self.input_size = PixelBackbone(grid), grid, grid * CELL_SIZE
        self.templates = compute_outlines(torch.stack([_draw_mask(vertices) for vertices in SHAPES.values()]))[0]

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        descriptors, order = self.compute_descriptors(pixels)
        ranks = functional.one_hot(order.argsort(1).clamp(max=RANK_COUNT - 1), RANK_COUNT)
        cells = torch.cat([descriptors, (ranks[..., None] * descriptors[:, :, None]).flatten(2)], 2)
        return cells.unflatten(1, (self.grid, self.grid)), cells.sum(1)

    def compute_descriptors(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each cell's descriptor [B, N, D], zero without an object, and the cell indices [B, N] by rank.

        Large objects rank before small ones, and those before empty cells; ties are ordered by column, then row.
        """
        block_sizes = [len(BACKGROUNDS), len(COLORS), OUTLINE_SIZE**2, SIZE_BIN_COUNT, 2 * self.grid]
        background, color, outline, size, position = self.cell_encoder(pixels)[0].flatten(1, 2).split(block_sizes, 2)
        has_object = color.any(2)
        shape = (torch.cdist(outline, self.templates).square() / -OUTLINE_TEMPERATURE).softmax(2)
        size = functional.normalize(size.unflatten(2, (2, -1)).sum(3) ** 4, p=1, dim=2)  # small, large
        coordinates = position.unflatten(2, (2, -1)) @ torch.linspace(-1, 1, self.grid)
        descriptors = torch.cat([background, shape, color / 2, size, position, coordinates], 2) * has_object[..., None]
        column_major_indices = torch.arange(self.grid**2).view(self.grid, -1).T.flatten()
        groups = torch.where(has_object, (size[..., 0] > 0.5).long(), 2)
        return descriptors, (groups * self.grid**2 + column_major_indices).argsort(1)


class ObjectDetector:
    """The regions are the cells that contain an object, by rank. An image with none has its first cell."""

    def __init__(self, grid: int, max_box_count: int) -> None:
        self.backbone, self.max_box_count, self.input_size = ObjectBackbone(grid), max_box_count, grid * CELL_SIZE

    def __call__(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        descriptors, order = self.backbone.compute_descriptors(pixels)
        counts = descriptors.any(2).sum(1).clamp(1, self.max_box_count)
        boxes = compute_grid_boxes(self.backbone.grid)[order[:, : counts.max()]]
        return boxes * (torch.arange(boxes.shape[1]) < counts[:, None])[..., None], counts


def _draw_mask(vertices: list[tuple[float, float]]) -> Tensor:
    mask = Image.new("F", (CELL_SIZE, CELL_SIZE))
    center, radius = CELL_SIZE / 2, CELL_SIZE / 3
    ImageDraw.Draw(mask).polygon([(center + radius * x, center + radius * y) for x, y in vertices], fill=1)
    return torch.from_numpy(np.array(mask))


def create_pixel_backbone(grid: int, version: int) -> PixelBackbone | ObjectBackbone:
    if version not in (1, 2):
        raise UserError(f"The encoder 'pixels' has versions 1 and 2, not version={version!r}. Upgrade duelcap.")
    return PixelBackbone(grid) if version == 1 else ObjectBackbone(grid)
