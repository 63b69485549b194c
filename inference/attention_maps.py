"""Attention maps: the regions that the generator attended to for each word, and the words that it copied."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from ..corpus.vocabulary import END, START
from ..models.batch import ImageBatch
from ..models.generator import Generator
from ..ops.ragged import RaggedIndex

PANEL_PIXELS = 224
COLUMN_COUNT = 6


@dataclass
class TokenAttention:
    token_id: int
    weights: np.ndarray  # [N] over regions
    copy_fraction: float  # of the token's probability
    caption_index: int  # of the guidance caption that contributed most to it


@torch.no_grad()
def trace_attention(generator: Generator, image: ImageBatch, tokens: Tensor) -> list[TokenAttention]:
    """Apply teacher forcing to one caption, [T], on a batch of one image."""
    context = generator.eval().encode_images(image)
    rows = RaggedIndex.create_uniform(1, 1, context.device)
    state, previous_id, trace = context.init_state(rows), START, []
    for token_id in tokens[tokens > END].tolist():
        probabilities, output = context.decode_step(rows, torch.tensor([previous_id], device=context.device), state)
        copy_fraction, caption_index = 0.0, 0
        if (copy := context.copy_context) and (matches := copy.guidance.token_ids[0] == token_id).any():
            copied = copy.compute_log_gates(output.hidden, rows)[1][0].exp() * matches
            copy_fraction = float(copied.sum() / probabilities[0, copy.columns[0, copied.argmax()]])
            caption_index = int(copy.guidance.caption_indices[0, copied.argmax()])
        trace.append(TokenAttention(token_id, output.attention[0].float().cpu().numpy(), copy_fraction, caption_index))
        state, previous_id = output.state, token_id
    return trace


def _compute_heatmap(attention: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Spread each region's weight as a Gaussian over its box, and scale the sum to a maximum of 1."""
    pixels = (np.arange(PANEL_PIXELS) + 0.5) / PANEL_PIXELS
    centres, stds = (boxes[:, :2] + boxes[:, 2:]) / 2, np.maximum(boxes[:, 2:] - boxes[:, :2], 0.05) / 2
    gaussians = np.exp(-0.5 * ((pixels - centres[..., None]) / stds[..., None]) ** 2)
    heatmap = np.einsum("n,ny,nx->yx", attention, gaussians[:, 1], gaussians[:, 0])
    return heatmap / heatmap.max()


def save_attention_map(path: Path, photo: Image.Image, generator: Generator, image: ImageBatch, tokens: Tensor) -> None:
    trace, vocabulary = trace_attention(generator, image, tokens), generator.tokenizer
    path.parent.mkdir(parents=True, exist_ok=True)
    guidance = [vocabulary.decode(row) for row in image.guidance[0].tolist()]
    rows, footer_height = math.ceil((len(trace) + 1) / COLUMN_COUNT), 0.18 * len(guidance) + 0.1
    aspect = min(max(photo.height / photo.width, 0.5), 1.5)
    panel_height, title_height = 1.7 * aspect, 0.45  # inches
    height = rows * (panel_height + title_height) + footer_height
    figure = Figure(figsize=(1.8 * COLUMN_COUNT, height))
    figure.subplots_adjust(
        0.005, footer_height / height, 0.995, 1 - title_height / height, 0.05, title_height / panel_height
    )
    pixels, boxes = np.asarray(photo.resize((PANEL_PIXELS, PANEL_PIXELS))) / 255, image.boxes[0].cpu().numpy()
    panels = [("", pixels)]
    for token in trace:
        origin = (
            f"\n{token.copy_fraction:.0%} copied from [{token.caption_index + 1}]" if token.copy_fraction >= 0.5 else ""
        )
        brightness = 0.3 + 0.7 * _compute_heatmap(token.weights, boxes)[..., None]
        panels.append((vocabulary.words[token.token_id] + origin, pixels * brightness))
    for index, (title, panel) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, COLUMN_COUNT, index)
        axes.imshow(panel, aspect=aspect)
        axes.set_title(title, fontsize=10, parse_math=False)
        axes.set_axis_off()
    legend = "\n".join(f"[{number}] {text}" for number, text in enumerate(guidance, 1))
    figure.text(0.01, 0.08 / height, legend, fontsize=9, va="bottom", parse_math=False)
    figure.savefig(path, dpi=90)
