"""Captioning batches of images with a trained generator, for validation, evaluation and users' files."""

import numpy as np
import torch
from torch import Tensor

from ..configs.schema import Recipe
from ..models.batch import BatchLoader, ImageBatch
from ..models.model_set import ModelSet
from ..ops.device import move_to_device
from ..ops.ragged import RaggedIndex

DECODER_ROW_COUNTS = {"cpu": 384, "cuda": 1536}


def select_batch_size(device: torch.device, beam_width: int) -> int:
    return max(1, DECODER_ROW_COUNTS[device.type] // max(beam_width, 3))


@torch.no_grad()
def generate_captions(
    models: ModelSet, recipe: Recipe, images: ImageBatch, beam_width: int, retrieved: np.ndarray | None = None
) -> Tensor:
    """Return [B, T]. With `retrieved` [B, K, T], the selector chooses among those, the beam's caption and samples."""
    generator, device, image_count = models.generator, models.device, len(images.pooled)
    models.modules["generator"].eval()
    context = generator.encode_images(images)
    best = generator.beam_search(context, beam_width, recipe.max_length, recipe.decoding.length_penalty)
    if retrieved is None:
        return best.cpu()
    # Every image gets the same uniforms, so that its caption does not depend on the rest of the batch.
    shape = recipe.rl.samples, recipe.max_length
    uniforms = move_to_device(np.random.default_rng(recipe.seed).random(shape, np.float32), device)
    rows = RaggedIndex.create_uniform(image_count, shape[0], device)
    sampled = generator.sample(context, rows, uniforms.repeat(image_count, 1))[0].view(-1, *shape)
    candidates = torch.cat([best[:, None], sampled, move_to_device(retrieved, device)], 1)
    selected = models.reward_models["selector"].eval()(images.pooled, candidates).argmax(1)
    return candidates.take_along_dim(selected[:, None, None], 1)[:, 0].cpu()


def generate_corpus_tokens(
    models: ModelSet, loader: BatchLoader, ids: np.ndarray, beam_width: int, rerank: bool = False
) -> np.ndarray:
    """Return one caption for each corpus image in `ids`, as [len(ids), T] policy ids."""
    batch_size, batches = select_batch_size(models.device, beam_width), []
    for batch in np.split(ids, range(batch_size, len(ids), batch_size)):
        retrieved = loader.retrieve_captions(batch, loader.recipe.judges.retrieved) if rerank else None
        batches.append(generate_captions(models, loader.recipe, loader.load_images(batch), beam_width, retrieved))
    return torch.cat(batches).numpy()
