"""Captions for new images, from a run or an exported model. It needs no Ray, Redis or corpus."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..corpus.features import Features
from ..corpus.neighbours import find_nearest_neighbours, normalize_vectors
from ..corpus.vision.encoder_specs import relocate_encoder_spec
from ..corpus.vision.encoders import Encoder, load_encoder
from ..corpus.vision.image_io import read_image
from ..errors import UserError
from ..hardware import get_default_device
from ..models.batch import ImageBatch
from ..storage.saved_model import SavedModel
from .export import write_export
from .generation import generate_captions, select_batch_size

ImageSource = str | os.PathLike[str] | Image.Image


class Captioner:
    """`Captioner.load(path).caption(["photo.jpg"])`."""

    def __init__(self, model: SavedModel, device: torch.device, encoder_spec: dict[str, Any] | None) -> None:
        self.model, self.recipe = model, model.recipe
        self.models, self.encoder_spec = model.build_models(device), encoder_spec
        self.tokenizer = self.models.generator.tokenizer
        self.views = self.recipe.generator.select_views(model.metadata["features"]["views"])

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], checkpoint: str = "best", device: str | None = None,
        encoder: str | None = None, detector: str | None = None,
    ) -> Self:  # fmt: skip
        """`path` is an exported model or a run. For a run, `checkpoint` is "best", "last" or "mle".

        `encoder` and `detector` locate local copies of the networks that the model was trained with.
        """
        model = SavedModel(Path(path), checkpoint)
        encoder_spec = model.metadata["features"]["encoder"]
        encoder_spec = encoder_spec and relocate_encoder_spec(encoder_spec, encoder, detector)
        return cls(model, torch.device(device) if device else get_default_device(), encoder_spec)

    def export(self, folder: str | os.PathLike[str], include_training_captions: bool = False) -> None:
        """Write the weights and the vocabulary and, on request, the training captions that IDGAN retrieves."""
        write_export(self.model, self.retrieval_index if include_training_captions else {}, Path(folder))

    @cached_property
    def retrieval_index(self) -> dict[str, Tensor]:
        return self.model.load_retrieval_index()

    @property
    def takes_pictures(self) -> bool:
        """False for a model that was trained on imported features."""
        return self.model.metadata["features"]["encoder"] is not None

    def caption(self, images: Iterable[ImageSource], beam: int | None = None, rerank: bool = False) -> list[str]:
        """Return one caption for each path or Pillow image. `beam` 1 is greedy; the default is the recipe's."""
        if isinstance(images, str | os.PathLike | Image.Image):
            raise TypeError("caption() takes a list of images: write caption([image]).")
        return [
            caption
            for batch in batched(images, self.select_batch_size(beam))
            for caption in self.caption_features(self.encode_images(self._load_images(batch)), beam, rerank)
        ]

    def caption_features(
        self, features: Features | Mapping[str, Features], beam: int | None = None, rerank: bool = False
    ) -> list[str]:
        """Return captions for one batch of features of the kind that the model was trained on."""
        return [self.tokenizer.decode(row) for row in self.generate_tokens(features, beam, rerank)[1].tolist()]

    def select_batch_size(self, beam: int | None) -> int:
        return select_batch_size(self.models.device, beam or self.recipe.decoding.beam)

    @cached_property
    def encoder(self) -> Encoder:
        features = self.model.metadata["features"]
        if not self.encoder_spec:
            raise UserError(
                f"This model was trained on imported features ({features['origin']}), so it takes features of that "
                "kind, not images. Use `caption --features`, or train on a corpus prepared with --images."
            )
        return load_encoder(self.encoder_spec, self.views)

    def load_image(self, image: ImageSource) -> list[np.ndarray]:
        """Return `image` at the encoder's sizes, so that a batch of large photographs takes little memory."""
        return self.encoder.resize_image(read_image(image))

    def _load_images(self, images: Sequence[ImageSource]) -> list[list[np.ndarray]]:
        assert self.encoder  # loaded once, before the threads access it
        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            return list(executor.map(self.load_image, images))

    def encode_images(self, resized: list[list[np.ndarray]]) -> dict[str, Features]:
        parts = [self.encoder.encode_batch(batch) for batch in batched(resized, self.encoder.batch_size)]
        return {view: Features.concatenate([part[view] for part in parts]) for view in self.views}

    def generate_tokens(
        self, features: Features | Mapping[str, Features], beam: int | None, rerank: bool
    ) -> tuple[ImageBatch, Tensor]:
        """Return the generator's input and its captions."""
        views = dict.fromkeys(self.views, features) if isinstance(features, Features) else features
        settings, feature_dim = self.recipe.generator, self.model.metadata["features"]["width"]
        if (actual_dim := views[settings.view].regions.shape[2]) != feature_dim:
            raise UserError(f"These features have dimension {actual_dim}, and the model expects {feature_dim}.")
        if beam is not None and not 1 <= beam <= 64:
            raise UserError(f"beam must be from 1 to 64, not {beam}.")
        if rerank:
            self.model.require_selector()
        retrieved = self._retrieve_captions(
            views[settings.view], max(settings.guidance, self.recipe.judges.retrieved * rerank)
        )
        images = ImageBatch.from_views(views, settings.view, retrieved[:, : settings.guidance], self.models.device)
        candidates = retrieved[:, : self.recipe.judges.retrieved] if rerank else None
        return images, generate_captions(
            self.models, self.recipe, images, beam or self.recipe.decoding.beam, candidates
        )

    @cached_property
    def _retrieval_keys(self) -> np.ndarray:
        return normalize_vectors(self.retrieval_index["retrieval.pooled"])

    def _retrieve_captions(self, features: Features, count: int) -> np.ndarray:
        """Return [B, count, T] training captions, or [B, 0, T] for a model without an index."""
        if not (count and self.retrieval_index):
            return np.zeros((len(features.pooled), 0, self.recipe.max_length), np.int64)
        indices = find_nearest_neighbours(
            normalize_vectors(features.pooled), self._retrieval_keys, min(count, len(self._retrieval_keys) - 1)
        )
        return self.retrieval_index["retrieval.captions"].numpy()[indices].astype(np.int64)
