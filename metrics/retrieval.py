"""Self-retrieval: the recall at k of each caption's own image among all scored images.

An image is represented by the mean embedding of its references, independently of every image encoder and reward.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import batched, chain
from typing import Any

import numpy as np

from ..errors import UserError
from .bootstrap import SufficientStatistics
from .ptb import detokenize

TEXT_ENCODER_NAME = "sentence-transformers/all-MiniLM-L6-v2"
RECALL_CUTOFFS = (1, 5, 10)
_BATCH_SIZE = 128
_MAX_LENGTH = 256  # word pieces, as in the encoder's own configuration
_TIE_TOLERANCE = 1e-6


@cache
def _load_text_encoder() -> tuple[Any, Any]:
    from transformers import AutoModel, AutoTokenizer, logging

    from ..hardware import get_default_device

    logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(TEXT_ENCODER_NAME)
        model = AutoModel.from_pretrained(TEXT_ENCODER_NAME, use_safetensors=True).eval()
    except OSError as error:
        raise UserError(f"Self-retrieval needs the model {TEXT_ENCODER_NAME}, which failed to load: {error}") from error
    return tokenizer, model.to(get_default_device())


def embed_texts(texts: Sequence[str]) -> np.ndarray:
    """Return unit vectors [len(texts), 384]: the last hidden state, mean-pooled over each text's word pieces."""
    import torch

    tokenizer, model = _load_text_encoder()
    embeddings = np.empty((len(texts), model.config.hidden_size), np.float32)
    for rows in batched(np.argsort([len(text) for text in texts], kind="stable"), _BATCH_SIZE):
        batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, max_length=_MAX_LENGTH)
        inputs = batch.convert_to_tensors("pt").to(model.device)
        with torch.inference_mode():
            sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            embeddings[list(rows)] = torch.nn.functional.normalize(sums, dim=1).cpu().numpy()
    return embeddings


def compute_ranks(caption_embeddings: np.ndarray, image_embeddings: np.ndarray) -> np.ndarray:
    """Return the one-based rank of image i by cosine similarity to caption i. A tie gets the worst rank."""
    image_embeddings = image_embeddings / np.linalg.norm(image_embeddings, axis=1, keepdims=True)
    ranks = []
    for start in range(0, len(caption_embeddings), _BATCH_SIZE):
        cosines = caption_embeddings[start : start + _BATCH_SIZE] @ image_embeddings.T
        ranks.append((cosines >= cosines.diagonal(start)[:, None] - _TIE_TOLERANCE).sum(1))
    return np.concatenate(ranks)


@lru_cache(maxsize=1)  # a comparison scores several systems on the same references
def _embed_references(references: tuple[tuple[str, ...], ...]) -> np.ndarray:
    return np.add.reduceat(embed_texts(list(chain(*references))), np.cumsum([0, *map(len, references[:-1])]))


def compute_retrieval_statistics(
    captions: Sequence[Sequence[str]], references: Sequence[Sequence[Sequence[str]]]
) -> dict[str, SufficientStatistics]:
    """Return the recall statistics of tokenized `captions` at each of RECALL_CUTOFFS."""
    image_embeddings = _embed_references(tuple(tuple(map(detokenize, group)) for group in references))
    ranks = compute_ranks(embed_texts(list(map(detokenize, captions))), image_embeddings)
    return {f"Retrieval_{k}": SufficientStatistics.from_image_scores(ranks <= k) for k in RECALL_CUTOFFS}
