"""GLRA: global attention over the grid, and attention over regions combined with their neighbours."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..configs.schema import GeneratorSettings
from ..corpus.vocabulary import Vocabulary
from ..ops.additive_attention import AttentionCache
from ..ops.functional import MASKED_LOGIT, apply_lstm_cell, create_length_mask, select_rows
from ..ops.linear import Linear, PackedLinear
from ..ops.ragged import RaggedIndex, State
from .batch import ImageBatch
from .generator import Generator, StepOutput
from .guidance import Guidance
from .layers import AdditiveAttention, FeatureNormalizer, TokenEmbedding

GLOBAL_ATTENTION_DIM = 64  # the paper's C'


def compute_adjacency(boxes: Tensor, counts: Tensor, neighbour_count: int) -> Tensor:
    """Return bool [B, N, N]: each region's neighbours, ranked by IoU and then by the distance between centres."""
    a, b = boxes[:, :, None], boxes[:, None]
    sides = (torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0)
    intersection = sides[..., 0] * sides[..., 1]
    areas = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    iou = intersection / (areas[:, :, None] + areas[:, None] - intersection).clamp(min=1e-9)
    distance = (a[..., :2] + a[..., 2:] - b[..., :2] - b[..., 2:]).square().sum(-1)
    size = boxes.shape[1]
    mask = create_length_mask(counts, size)[:, None] & ~torch.eye(size, dtype=torch.bool, device=boxes.device)
    # Rounded, so that a grid's many ties break the same way on every device.
    rank = (iou * 1e5).round().long() * -(2**24) + (distance * 1e5).round().long()
    rank = torch.where(mask, rank * size + torch.arange(size, device=boxes.device), 2**62)
    return mask & (rank <= rank.topk(min(neighbour_count, size), largest=False).values[..., -1:])


def compute_relation_features(regions: Tensor, adjacency: Tensor) -> Tensor:
    """Eq. 3 and 4, [B, N, H]. Without the scale, the softmax would select a single neighbour."""
    scores = (regions @ regions.mT).float() * regions.shape[2] ** -0.5
    return (torch.where(adjacency, scores, MASKED_LOGIT).softmax(2) * adjacency).to(regions) @ regions


@dataclass
class GLRACache:
    context_gates: Tensor  # [B, 4H] the global feature's term of the global LSTM's gates
    attention: AttentionCache
    input_proj: PackedLinear
    global_lstm_proj: PackedLinear
    local_lstm_proj: PackedLinear


class GLRA(Generator):
    supports_cuda_graphs = True

    def __init__(self, settings: GeneratorSettings, feature_dim: int, vocabulary: Vocabulary) -> None:
        dim = settings.width
        super().__init__(settings, feature_dim, vocabulary, output_dim=2 * dim)
        self.embedding = TokenEmbedding(self.vocab_size, settings.embedding)
        self.grid_normalizer = FeatureNormalizer(feature_dim, "grid", settings.feature_dropout)
        self.pool_proj = Linear(feature_dim, GLOBAL_ATTENTION_DIM)  # W_q + W_k, since both apply to the same location
        self.pool_score_proj = Linear(GLOBAL_ATTENTION_DIM, 1, bias=False)
        self.pool_value_proj = Linear(2 * feature_dim, dim)
        self.context_proj = Linear(dim + (settings.guidance_width if settings.guidance else 0), 4 * dim)
        self.input_proj = Linear(settings.embedding, 8 * dim, bias=False)  # for both LSTMs
        self.global_lstm_proj = Linear(dim, 4 * dim, bias=False)
        self.attention = AdditiveAttention(dim, dim, settings.attention)
        self.local_lstm_proj = Linear(2 * dim, 4 * dim)
        self.output = Linear(2 * dim, self.column_count, bias=False)

    def build_cache(self, images: ImageBatch, pooled: Tensor, regions: Tensor, guidance: Guidance | None) -> GLRACache:
        grid = self.grid_normalizer(images.regions if images.grid is None else images.grid, pooled.dtype)
        scores = self.pool_score_proj(self.pool_proj(grid).relu()).mT  # Eq. 2
        if images.grid is None:
            scores = torch.where(create_length_mask(images.counts, grid.shape[1])[:, None], scores, MASKED_LOGIT)
        context = self.dropout(self.pool_value_proj(torch.cat([(scores.softmax(2) @ grid)[:, 0], pooled], 1)).relu())
        regions, adjacency = regions.relu(), compute_adjacency(images.boxes, images.counts, self.settings.neighbours)
        regions = regions + compute_relation_features(regions, adjacency)
        return GLRACache(
            self.context_proj(torch.cat([context, guidance.mean], 1) if guidance else context),
            self.attention.build_cache(self.dropout(regions), images.counts),
            self.input_proj.pack_for_decoding(),
            self.global_lstm_proj.pack_weight(),
            self.local_lstm_proj.pack_weight(),
        )

    def init_state(self, cache: GLRACache, rows: RaggedIndex) -> State:
        return (cache.context_gates.new_zeros(len(rows), self.settings.width),) * 4

    def embed_inputs(self, cache: GLRACache, token_ids: Tensor, image_indices: Tensor) -> Tensor:
        gates = self.embedding(token_ids, lambda x: cache.input_proj(self.dropout(x.relu())))
        gates[:, : cache.context_gates.shape[1]] += select_rows(cache.context_gates, image_indices)
        return gates

    def forward_step(self, cache: GLRACache, rows: RaggedIndex, inputs: Tensor, state: State) -> StepOutput:
        h1, c1, h2, c2 = state  # of the global LSTM and of the local LSTM
        global_gates, local_gates = inputs.chunk(2, 1)
        attended, weights = cache.attention(h2, rows)  # Eq. 5 and 6
        h1, c1 = apply_lstm_cell(global_gates, cache.global_lstm_proj(h1), c1)  # Eq. 7
        h2, c2 = apply_lstm_cell(local_gates, cache.local_lstm_proj(torch.cat([attended, h2], 1)), c2)
        return StepOutput(torch.cat([h1, h2], 1), (h1, c1, h2, c2), weights)

    def get_output_weight(self) -> Tensor:
        return self.output.weight
